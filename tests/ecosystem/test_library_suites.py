"""FlagGems' and torchao's own tests, and persistent matmuls with descriptors, unchanged under `run --execute`."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

pytestmark = pytest.mark.ecosystem

HERE = Path(__file__).parent
# The Makefile installs each library into a folder here, which is named after its pin.
LIBRARIES = Path(sys.prefix) / "libraries"


@dataclass(frozen=True)
class Suite:
    """The tests in `path` that pytest's `-k` selects. A relative path is in the library's folder."""

    pin: str
    path: str | Path
    selection: str

    @property
    def folder(self):
        folder = LIBRARIES / self.pin
        assert folder.is_dir(), f"{folder} is missing: run `make test-ecosystem`"
        return folder

    def run(self, scratch, folder=None):
        """Return the exit code, and all that was printed."""
        folder = folder or self.folder
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(folder), str(HERE), os.environ["PYTHONPATH"]]),
            # FlagGems would otherwise ask nvidia-smi for the vendor, and keep its tuning results in the home folder.
            "GEMS_VENDOR": "nvidia",
            "FLAGGEMS_CACHE_DIR": str(scratch / "flag_gems"),
        }
        path = folder / self.path
        # The suite gets the library's own conftest.py, and neither this project's nor its settings.
        isolated = ["-c", os.devnull, "--rootdir", folder, "--confcutdir", folder if folder in path.parents else HERE]
        options = ["-q", "--tb=line", "-W", "ignore", "-p", "no:cacheprovider", "-p", "seeding_plugin", *isolated]
        tests = [sys.executable, "-m", "pytest", *options, path, "-k", self.selection]
        command = [sys.executable, "-m", "tkernels", "run", "--execute", "--", *tests]
        finished = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        return finished.returncode, finished.stdout + finished.stderr


FLAG_GEMS = Suite("flag-gems==4.2.0", "flag_gems/experimental_ops/exp_tests", "accuracy and (shape0 or shape4)")
BLOCKWISE_TESTS = "test/prototype/blockwise_fp8_training/test_blockwise_kernels.py"
TORCHAO = Suite("torchao==0.18.0", BLOCKWISE_TESTS, "test_triton_quantize_fp8 and 128 and not 16384")
OVERRIDES_AND_MATMULS = Suite("flag-gems==5.0.2", HERE / "suite_of_flag_gems.py", "")


@pytest.mark.parametrize(
    ("suite", "tests", "kernels"),
    [(FLAG_GEMS, 18, 2), (TORCHAO, 5, 5), (OVERRIDES_AND_MATMULS, 6, 6)],
    ids=["flag_gems", "torchao", "overrides_and_matmuls"],
)
def test_every_test_passes_and_launches_a_kernel(suite, tests, kernels, tmp_path):
    exit_code, printed = suite.run(tmp_path)
    assert exit_code == 0, printed
    assert re.search(rf"(?m)^{tests} passed", printed)
    assert re.search(rf"(?m)executed for sm_90: launches: \d+; kernels: {kernels}$", printed)
    assert f"tests that launched no kernel: 0 of {tests}; skipped: 0" in printed
    # Some configs of each matmul need more shared memory than there is.
    assert "ran 7 of 7 configs" not in printed


@pytest.mark.parametrize(
    ("suite", "module", "right", "wrong", "finding"),
    [
        pytest.param(
            FLAG_GEMS,
            "flag_gems/experimental_ops/relu.py",
            # The results stay right, so FlagGems' own asserts would pass.
            "tl.load(input_ptr + offsets, mask=mask, other=0)",
            "tl.load(input_ptr + offsets)",
            r"relu_kernel, relu.py:\d+, .* load out of bounds",
            id="flag_gems",
        ),
        pytest.param(
            replace(TORCHAO, selection="act_quant_lhs and 128"),
            "torchao/prototype/blockwise_fp8_training/kernels.py",
            # All the blocks of a row store their scales to one place.
            "scale_offs = m_offs[:, None] * s_stride_dim_0 + pid_k * s_stride_dim_1",
            "scale_offs = m_offs[:, None] * s_stride_dim_0",
            r"triton_fp8_blockwise_act_quant_lhs_kernel, .* race",
            id="torchao",
        ),
        pytest.param(
            replace(OVERRIDES_AND_MATMULS, selection="on_the_host"),
            "flag_gems/ops/group_gemm.py",
            # A short tile, stored whole through the descriptor, covers rows of the next group.
            "if offs_am + BLOCK_M <= group_end:\n                    c_desc.store",
            "if offs_am < group_end:\n                    c_desc.store",
            r"grouped_mm_tma_kernel, group_gemm.py:\d+, .* race",
            id="matmul",
        ),
    ],
)
def test_a_fault_planted_in_a_copy_fails_the_run(suite, module, right, wrong, finding, tmp_path):
    copy = shutil.copytree(suite.folder, tmp_path / "copy")
    source = (copy / module).read_text()
    assert source.count(right) == 1
    (copy / module).write_text(source.replace(right, wrong))

    exit_code, printed = suite.run(tmp_path, copy)
    assert re.search(f"tkernels: FAILED: {finding}", printed), printed
    assert exit_code == 1


def test_a_compiled_optimizer_with_tensor_subclasses_leaves_nothing_out(tmp_path):
    suite = Suite(TORCHAO.pin, "test/test_low_bit_optim.py", "smoke and Adam8bit_float32_device_cuda")
    exit_code, printed = suite.run(tmp_path)
    assert exit_code == 0, printed
    assert "tests that launched no kernel: 0 of 1; skipped: 0" in printed


def test_the_overruns_that_torchao_shipped_are_found(tmp_path):
    """These matmuls load a scale for each row of a tile without a mask, and here the matrix has two rows."""
    exit_code, printed = Suite(TORCHAO.pin, BLOCKWISE_TESTS, "2-512-128 and not 1280").run(tmp_path)
    overrunning = re.findall(r"tkernels: FAILED: (\w+), .* load out of bounds", printed)
    assert sorted(overrunning) == ["triton_fp8_gemm_1x128_128x128_kernel", "triton_fp8_gemm_1x128_128x1_kernel"], (
        printed
    )
    assert exit_code == 1
