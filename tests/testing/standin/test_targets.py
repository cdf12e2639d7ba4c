"""What libraries hear when they ask about the GPU inside `execute`, `simulate` and `standin`."""

from functools import partial

import pytest
import torch
import triton
import triton.language as tl

from tkernels.testing import execute, simulate, standin

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the true answers must be those of no GPU")

BLOCKS = [
    (partial(execute, "sm_80"), "A100", 8, 108, 166_912),
    (execute, "H100", 9, 132, 232_448),
    (simulate, "H100", 9, 132, 232_448),
    (partial(standin, "sm_100"), "B200", 10, 148, 232_448),
]


@pytest.mark.parametrize(("block", "name", "major", "processors", "shared_bytes"), BLOCKS)
def test_the_answers_are_the_targets(block, name, major, processors, shared_bytes):
    with block():
        driver, properties = triton.runtime.driver.active, torch.cuda.get_device_properties(torch.cuda.current_device())
        assert (driver.get_current_target().backend, driver.get_current_target().arch) == ("cuda", 10 * major)
        assert driver.utils.get_device_properties(0)["max_shared_mem"] == shared_bytes
        assert name in torch.cuda.get_device_name(0)
        assert torch.cuda.get_device_capability() == (properties.major, properties.minor) == (major, 0)
        assert properties.multi_processor_count == processors
        assert properties.shared_memory_per_block_optin == shared_bytes
        assert torch.cuda.mem_get_info()[1] == properties.total_memory
        assert torch.cuda.device_count() == 1
    assert torch.cuda.device_count() == 0
    assert "device" not in vars(torch.Tensor)


def test_an_amd_target_is_answered_for():
    with standin("gfx942"):
        assert torch.cuda.get_device_capability() == (9, 4)
        assert torch.cuda.get_device_properties(0).gcnArchName == "gfx942"


def has_gpu():
    return torch.cuda.is_available()


def partial_sums(x):
    """As Liger's norms size their grids."""
    programs = 1
    if x.device.type == "cuda" and has_gpu():
        programs = torch.cuda.get_device_properties(x.device).multi_processor_count
    return torch.zeros(programs, device=x.device)


@pytest.mark.parametrize("block", [execute, simulate])
def test_only_a_function_that_counts_processors_hears_that_tensors_are_on_a_gpu(block):
    x = torch.ones(1)
    with block():
        sums = partial_sums(x)
        assert (len(sums), sums.device, has_gpu()) == (132, torch.device("cpu"), False)
        assert triton.runtime.driver.active.get_active_torch_device() == torch.device("cpu")
    assert len(partial_sums(x)) == 1


def test_torch_itself_hears_of_no_gpu():
    x = torch.ones(1)
    with execute(), torch.random.fork_rng(), torch.cuda.device(x.device):
        torch.cuda.synchronize()
        assert torch.rand(1).is_cpu


@triton.jit
def fill_kernel(out_ptr, value, BLOCK: tl.constexpr):
    tl.store(out_ptr + tl.arange(0, BLOCK), value)


def test_a_compiled_kernel_may_be_called_without_its_last_constexprs_where_triton_allows_it():
    out = torch.zeros(32)
    with execute() as run:
        launch = fill_kernel[(1,)](out, 2.0, 32)[(1, 1, 1)]
        with pytest.raises(TypeError, match="takes 3 arguments"):
            launch(out)
        if triton.__version__.startswith("3.6."):
            return
        launch(out, 3.0)
    assert out.tolist() == [3] * 32
    assert run.launches[-1].arguments["BLOCK"] == 32
