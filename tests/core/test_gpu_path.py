"""The code that a GPU call runs, on the stand-in driver."""

import random
import re
import weakref

import pytest
import torch

import tkernels as tk
from tkernels import ops
from tkernels.bridge.registry import built_in_ops, reload_tables
from tkernels.core import keys
from tkernels.core.arguments import map_tensors
from tkernels.core.devices import Gpu, cpu_tensors_on
from tkernels.core.dispatch import MAX_PLANS
from tkernels.core.tables import lookup, table_files
from tkernels.language.launching import ADDRESS_BIAS
from tkernels.testing import standin
from tkernels.testing.comparing import copy_of
from tkernels.testing.standin import fake_libcuda

BUILT_IN = built_in_ops()
CPU = torch.device("cpu")
MIB = 2**20


def rows_call(result_mib, width=16):
    return torch.empty(1000, width), 0, torch.empty(int(result_mib * MIB) // (4 * width), dtype=torch.int64)


@pytest.mark.parametrize(
    ("function", "args", "route", "reason"),
    [
        (tk.index_select, rows_call(0.1), "torch", "launch-bound"),
        (tk.index_select, rows_call(2), "torch", "launch-bound"),
        (tk.index_select, rows_call(64), "triton", "rule"),
        (tk.index_select, rows_call(64, width=1024), "torch", "wide aligned"),
        (tk.index_select, rows_call(64, width=1023), "triton", "rule"),
        (tk.cat, ([torch.empty(2**16, 256)] * 2, 1), "torch", "wide aligned"),
        (tk.cat, ([torch.empty(2**16, 255)] * 2, 1), "triton", "rule"),
        (tk.cat, ([torch.empty(2**16, 256)[:, :128]] * 2, 1), "triton", "rule"),
        (tk.reindex, (torch.arange(2), torch.arange(2), torch.ones(2, dtype=torch.int32)), "triton", "rule"),
    ],
)
def test_auto_follows_the_rule(function, args, route, reason):
    with standin() as gpu:
        decision = tk.explain(function, *args)
        assert not gpu.launches
        if route == "triton":
            function(*args)
            assert gpu.launches
    assert decision.route == route
    assert reason in decision.reason


@pytest.mark.parametrize(("result_mib", "winner"), [(2, "triton"), (64, "torch")])
def test_a_measurement_overrules_the_rule(result_mib, winner, tuning_dir):
    args, config = rows_call(result_mib), {"BLOCK": 256, "num_warps": 2}
    entry = table_files.Entry(
        op="index_select",
        key=ops.index_select.key(*args, False),
        device="Some GPU",
        kind="measured",
        config=config,
        winner=winner,
        triton=lookup.triton_version(),
        kernel_hash=ops.index_select.kernel_hash,
    )
    table_files.merge_into(table_files.table_path(tuning_dir, "Some GPU"), [entry])
    reload_tables()
    with standin(model="Some GPU") as gpu:
        assert tk.explain(tk.index_select, *args).route == winner
        with tk.backend("triton"):
            tk.index_select(*args)
    assert gpu.launches[-1].arguments["BLOCK"] == 256
    with standin(model="Another GPU"):
        assert tk.explain(tk.index_select, *args).route != winner


def test_auto_leaves_an_old_gpu_to_torch():
    with standin() as gpu, cpu_tensors_on(Gpu(0, "Tesla T4", "sm_75", gpu.runtime)):
        decision = tk.explain(tk.index_select, *rows_call(64))
    assert (decision.route, decision.reason) == ("torch", "the kernels are untested before sm_80")


def test_launches_go_to_the_tensors_gpu_and_its_current_stream():
    args = rows_call(0.01)
    with standin(index=1) as gpu, tk.backend("triton"):
        for stream in (11, 12, 13, 14):  # Through Triton, recorded, then replayed.
            gpu.streams = {0: 99, 1: stream}
            tk.index_select(*args)
            assert (gpu.launches[-1].gpu, gpu.launches[-1].stream, gpu.current) == (1, stream, 0)


def as_numbers(value):
    """A launch argument with each tensor and each encoded address as a plain address."""
    if isinstance(value, tuple):
        return tuple(as_numbers(item) for item in value)
    if isinstance(value, torch.Tensor):
        value = value.data_ptr()
    elif isinstance(value, int) and value > 2**61:
        value = (value - ADDRESS_BIAS) // 2
    return value


# These two sort with torch, which cannot be replayed.
SORTING = (ops.gather_backward, ops.sparse_update)


@pytest.mark.parametrize("op", [op for op in BUILT_IN if op not in SORTING], ids=lambda op: op.name)
def test_a_replay_launches_just_what_the_launcher_would(op, monkeypatch):
    args = op.inputs(keys.shrink(op.examples[0], 2**20), CPU, 0)
    memory = {}

    def same_memory_each_call(size, *, dtype, **_):
        # With the same addresses for outputs and scratch, the two calls' arguments must be equal outright.
        return memory.setdefault((len(allocated), tuple(size), dtype), allocated.append(0) or empty(size, dtype=dtype))

    with standin() as gpu, tk.backend("triton"):
        for _ in range(2):
            op.kernels.run(*args)
        others, empty, calls = copy_of(args), torch.empty, []
        monkeypatch.setattr(torch, "empty", same_memory_each_call)
        for is_replay in (True, False):
            allocated = []
            gpu.launches.clear()
            with monkeypatch.context() as patch:
                if is_replay:
                    patch.setattr(op, "launcher", None)
                else:
                    reload_tables()
                op.kernels.run(*others)
            calls.append([(each.compiled, each.grid, as_numbers(each.args)) for each in gpu.launches])
    assert calls[0] == calls[1] != []


def test_a_replay_does_not_confuse_tensors_that_were_once_the_same():
    first, second = torch.empty(4, 8), torch.empty(4, 8)
    with standin() as gpu, tk.backend("triton"):
        for _ in range(3):
            tk.cat([first, first], 1)
        tk.cat([first, second], 1)
    addresses = as_numbers(gpu.launches[-1].arguments["addresses"])
    assert addresses == (first.data_ptr(), second.data_ptr() - 8 * 4)


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_the_cached_kernel_is_always_the_one_that_triton_would_pick(target):
    """Calls that differ in alignment, in sizes of 1 and 16, in dtype and in magnitude, in a random order."""
    storage, huge = torch.empty(4096), torch.empty(2**31 + 64, dtype=torch.int8)
    indices = [
        torch.zeros(40, dtype=dtype)[start:][:n]
        for dtype in (torch.int32, torch.int64)
        for start, n in [(0, 16), (1, 17)]
    ]
    sources = [storage[:64].view(4, 16), storage[1:65].view(4, 16), storage[:4].view(4, 1), huge.view(-1, 16)]
    calls = [(tk.index_select, source, 0, index) for source in sources for index in indices[1:3]]
    calls += [(tk.bucketize, huge[:n], edges) for n in (1, 16) for edges in (huge[:1], huge[1:17], huge)]

    def run(call):
        call[0](*call[1:])
        return gpu.launches[-1].compiled

    with standin(target) as gpu, tk.backend("triton"):
        picked = []
        for call in calls:
            reload_tables()
            gpu.compiled.clear()
            gpu.shortcuts.clear()
            picked.append(run(call))
        assert len(set(picked)) > 4
        for at in random.Random(0).choices(range(len(calls)), k=150):
            assert run(calls[at]) is picked[at]
            reload_tables()  # As for a new length, which no replay serves.
            assert run(calls[at]) is picked[at]


@pytest.mark.parametrize("function", [lambda x, at: tk.index_select(x, 0, at), lambda x, at: tk.bucketize(at, x)])
def test_a_new_length_gets_tritons_pick_where_only_the_leading_arguments_differ(function):
    """Each group shares a geometry, and differs in a dtype, an alignment, or a count that needs 64 bits."""
    source, zeros = torch.empty(8, dtype=torch.int8), torch.zeros(40, dtype=torch.int64)
    small = [zeros[:32], zeros[1:32], zeros.int()[:32], zeros.int()[1:18]]
    large = [zeros[:1].expand(length) for length in (2**31 - 1, 2**31)]

    def compiled_for(index):
        function(source, index)
        return gpu.launches[-1].compiled

    with standin() as gpu, tk.backend("triton"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(gpu, "empty", lambda meta, where: torch.empty(1, dtype=meta.dtype).expand(meta.shape))
        cached = [compiled_for(index) for index in small + large]
        assert len(set(cached)) == len(gpu.shortcuts) == 4
        for index, kernel in zip(small + large, cached, strict=True):
            reload_tables()
            gpu.compiled.clear()
            gpu.shortcuts.clear()
            assert compiled_for(index) is kernel


def test_the_shortcuts_are_bounded(monkeypatch):
    monkeypatch.setattr("tkernels.language.launching.MAX_SHORTCUTS", 4)
    with standin() as gpu, tk.backend("triton"):
        for rows in range(2, 20):
            tk.index_select(torch.empty(rows, 4), 0, torch.zeros(5, dtype=torch.int64))
            assert 0 < len(gpu.shortcuts) <= 4


def test_the_caches_are_bounded():
    table, index = torch.empty(10, 4), torch.empty(3 * MAX_PLANS, dtype=torch.int64)
    with standin() as gpu, tk.backend("triton"):
        for length in range(1, len(index)):
            tk.index_select(table, 0, index[:length])
            assert len(ops.index_select.kernels._plans) <= MAX_PLANS
    assert sum(len(variants) for _, variants in gpu.compiled.values()) <= 2


def test_a_plan_keeps_no_tensor_alive():
    args = map_tensors(torch.clone, rows_call(0.01))
    with standin(records=False), tk.backend("triton"):
        references = [weakref.ref(tk.index_select(*args)) for _ in range(3)] + [weakref.ref(args[0].untyped_storage())]
    del args
    assert [reference() for reference in references] == [None] * 4


def low_bits(value):
    if isinstance(value, tuple):
        return [bits for item in value for bits in low_bits(item)]
    return [(value.data_ptr() if isinstance(value, torch.Tensor) else value) % 2**32]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the fake libcuda cannot be loaded beside a real one")
@pytest.mark.parametrize("op", [ops.index_select, ops.gather_cat, ops.cat, ops.bucketize_columns, ops.reindex], ids=str)
def test_every_argument_gets_through_tritons_real_launcher(op):
    args, expected = op.inputs(keys.shrink(op.examples[-1], 2**20), CPU, 0), []

    def check_previous_launch():
        if expected:
            assert fake_libcuda.last_launch(len(expected[-1]["arguments"])) == expected[-1]

    class Watched(list):
        """Told of each launch just before Triton's launcher is."""

        def append(self, launch):
            check_previous_launch()
            given = zip(launch.compiled.src.fn.params, launch.args, strict=True)
            arguments = low_bits(tuple(value for parameter, value in given if not parameter.is_constexpr))
            # Triton adds two pointers of its own.
            assert len(set(re.findall(rf"{launch.name}_param_\d+", launch.compiled.asm["ptx"]))) == len(arguments) + 2
            fake_libcuda.keep_arguments(len(arguments))
            threads = 32 * launch.arguments["num_warps"]
            expected.append({"grid": launch.grid, "threads": threads, "stream": gpu.streams[0], "arguments": arguments})

    with standin(real_launcher=True) as gpu, tk.backend("triton"):
        gpu.launches = Watched()
        for stream in (5, 6, 7):  # Through Triton, recorded, then replayed.
            gpu.streams[0] = stream
            op.kernels.run(*args)
        check_previous_launch()
    assert len(expected) >= 3
