// A libcuda.so.1 that does nothing, so that Triton's real C launcher can run with no GPU. It keeps the last launch.
#include <stdint.h>
#include <string.h>

// The first fields of CUlaunchConfig.
typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    uint64_t stream;
} launch_config;

launch_config last_config;
// A launch does not say how many arguments it has, or how wide they are. So a test sets this count beforehand, and the
// low 32 bits of that many arguments are kept.
unsigned arguments_to_keep;
uint32_t last_arguments[1024];

int cuLaunchKernelEx(const launch_config *config, void *function, void **arguments, void **extra) {
    last_config = *config;
    for (unsigned at = 0; at < arguments_to_keep; at++) memcpy(&last_arguments[at], arguments[at], sizeof(uint32_t));
    arguments_to_keep = 0;
    return 0;
}

// Other libraries, numba among them, find this one too and ask it for a GPU.
int cuInit(unsigned flags) { return 100; /* CUDA_ERROR_NO_DEVICE */ }

int cuCtxGetCurrent(void **context) { *context = &last_config; return 0; }
int cuPointerGetAttribute(uint64_t *on_device, int attribute, uint64_t pointer) { *on_device = pointer; return 0; }
int cuGetErrorString(int error, const char **text) { *text = "fake libcuda"; return 0; }

// Triton's driver module links against these, but a launch never needs them.
#define SUCCEEDS(name) int name(void) { return 0; }
SUCCEEDS(cuCtxGetDevice) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuDeviceGet) SUCCEEDS(cuDeviceGetAttribute) SUCCEEDS(cuDevicePrimaryCtxRetain) SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuFuncGetAttribute) SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuModuleGetFunction)
SUCCEEDS(cuModuleLoadData) SUCCEEDS(cuModuleUnload) SUCCEEDS(cuPointerGetAttributes) SUCCEEDS(cuStreamIsCapturing)
