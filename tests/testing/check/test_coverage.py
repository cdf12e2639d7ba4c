"""`check` says "ok" only for every config, and looks beyond the sizes and layouts of the example."""

import os

import pytest
import torch
import triton
import triton.language as tl
from typer.testing import CliRunner
from users_kernels import declared

import tkernels as tk
from tkernels.bridge.registry import registry, reload_tables
from tkernels.cli import build_app
from tkernels.core.processes.forking import in_processes
from tkernels.core.tables import lookup, table_files
from tkernels.testing.check import checking, config_coverage, variants
from tkernels.testing.check.config_coverage import MOST_CONFIGS, Coverage, candidate_of

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU has no bounds to check, and cannot fork")


def outcome_of(op, **options):
    (outcome,) = checking.check(op, **options)
    return outcome


def normal(*shape):
    return [lambda device: torch.randn(shape, device=device)]


@triton.jit(do_not_specialize=["columns", "stride"])
def _row_max_kernel(out_ptr, x_ptr, columns, stride, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 1)
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    tl.store(out_ptr + row, tl.max(tl.load(x_ptr + row * stride + at, at < columns, -float("inf"))))


def row_max(space, is_wrong=lambda config, x: False, kernel=_row_max_kernel, columns=63, **fields):
    """Its configs share one compiled kernel."""

    def row_max(config, out, x):
        block = {"BLOCK": 64} if kernel is _row_max_kernel else {}
        kernel[(len(x),)](out, x, 1 if is_wrong(config, x) else x.shape[1], x.shape[1], **block)

    return declared(row_max, **{"reference": lambda x: x.amax(1), "examples": normal(9, columns)} | fields, space=space)


def tuned(*blocks):
    return triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], key=[])(_row_max_kernel)


FEW, MANY = tk.Space(A=range(4), B=range(2)), tk.Space(A=range(4), B=range(5))


def test_ok_means_that_every_config_ran_at_every_size():
    outcome = outcome_of(row_max(FEW, columns=64))
    # The sizes are the example's, 63 columns, 41 columns and 6 rows. The last two run with each sign too.
    assert (outcome.verdict, outcome.configs, outcome.calls) == ("ok", 8, 2 + 4 * 8 + 2 * 2)
    outcome = outcome_of(row_max(FEW, lambda config, x: config == {"A": 2, "B": 1} and x.shape[1] % 2, columns=64))
    assert "at [9, 63], with A=2 B=1: the result differs" in outcome.failure


def test_every_config_runs_unless_a_limit_is_given():
    assert MOST_CONFIGS >= 256
    op = row_max(MANY, columns=7)
    assert outcome_of(op, configs=7).unchecked == {"some configs": "7 of 20 ran; --configs all runs the rest"}
    outcomes = [outcome_of(op, configs=1), outcome_of(op)]
    assert [(each.configs, each.verdict) for each in outcomes] == [(1, "ok in part"), (20, "ok")]


@pytest.mark.parametrize("seed", range(5))
def test_a_sample_has_every_value_and_every_winner(seed):
    space = tk.Space(lambda config: config["A"] <= config["B"], A=range(5), B=range(5), C=range(3))
    first, winner, *_ = legal = [candidate_of(config) for config in space]
    coverage = Coverage(set(legal), {first})
    chosen = [pick for _, (pick,) in config_coverage.plan(coverage, [coverage], {winner}, 8, seed)]
    assert winner in chosen
    assert len({value for each in (first, *chosen) for value in each.values}) == 13
    assert len(chosen) == 7


def test_a_stored_winner_is_run(tuning_dir):
    sampled = outcome_of(row_max(MANY), configs=3).coverage.ran
    worst = next(config for config in MANY if candidate_of(config) not in sampled)
    op = row_max(MANY, lambda config, x: config == worst)
    assert outcome_of(op, configs=3).verdict == "ok in part"
    entry = table_files.Entry(
        op=op.name,
        key={"another": 1},
        device="Another GPU",
        kind="measured",
        config=worst,
        triton=lookup.triton_version(),
        kernel_hash=op.kernel_hash,
    )
    table_files.merge_into(table_files.table_path(tuning_dir, entry.device), [entry])
    reload_tables()
    assert f"with {candidate_of(worst)}: the result differs" in outcome_of(op, configs=3).failure


def test_so_is_one_that_was_stored_for_a_kernel_of_tritons_autotuner(tuning_dir):
    config, fields = triton.Config({"BLOCK": 16}).all_kwargs(), {"triton": "3.6.0", "kernel_hash": "", "key": {}}
    entry = table_files.Entry(
        op="library.norms._row_max_kernel", device="A GPU", kind="measured", config=config, **fields
    )
    table_files.merge_into(table_files.table_path(tuning_dir, entry.device), [entry])
    reload_tables()
    op = row_max([{"A": 0}], kernel=tuned(64, 128, 256, 512, 1024, 16))
    (outcome,) = checking.check(op, configs=2)
    assert "BLOCK=16 " in outcome.failure


@pytest.mark.parametrize("blocks", [(64, 16), (16, 64)])
def test_a_wrong_config_of_tritons_autotuner_is_named(blocks):
    failure = outcome_of(row_max([{"A": 0}], kernel=tuned(*blocks))).failure
    assert "with A=0 and BLOCK=16 " in failure
    assert "in _row_max_kernel: the result differs" in failure


def test_a_config_that_triton_drops_is_not_counted_as_run():
    assert outcome_of(row_max([{"A": 0}], kernel=tuned(64))).verdict == "ok"
    outcome = outcome_of(row_max([{"A": 0}], kernel=tuned(1, 64)))
    assert outcome.verdict == "ok in part"
    assert outcome.unchecked["some configs"].startswith("2 of 3 ran; BLOCK=1 ")


def test_the_autotuned_kernels_of_a_backward_are_run_too():
    kernel = tuned(64, 16)

    def backward(ctx, grad):
        x, largest = ctx.saved_tensors[0].contiguous(), grad.new_empty(len(grad))
        kernel[(len(x),)](largest, x, x.shape[1], x.shape[1])
        return grad[:, None] * (x == largest[:, None])

    op = row_max([{"A": 0}], backward=backward, setup_context=lambda ctx, inputs, _: ctx.save_for_backward(*inputs))
    outcome = outcome_of(op)
    assert "in training and BLOCK=16 " in outcome.failure
    assert list(outcome.refused) == ["training on a CPU"]


@triton.jit
def _descriptor_kernel(out_ptr, x_ptr, BLOCK: tl.constexpr):
    rows = tl.make_tensor_descriptor(x_ptr, [9, 63], [64, 1], [1, BLOCK]).load([tl.program_id(0), 0])
    tl.store(out_ptr + tl.program_id(0), tl.max(tl.where(tl.arange(0, BLOCK) < 63, rows, -float("inf"))))


def test_the_simulator_runs_each_config_of_what_the_executor_lacks(monkeypatch):
    monkeypatch.setattr("tkernels.testing.private.driver_internals.special_launch_needs", lambda compiled: "a feature")

    def checked(*blocks):
        kernel = triton.autotune([triton.Config({"BLOCK": block}) for block in blocks], key=[])(_descriptor_kernel)

        def row_max(config, out, x):
            kernel[(len(x),)](out, torch.nn.functional.pad(x, (0, 1)))

        fields = {"space": [{"A": 0}], "unsupported": lambda x: None if x.shape == (9, 63) else "it takes one shape"}
        return outcome_of(declared(row_max, reference=lambda x: x.amax(1), examples=normal(9, 63), **fields))

    assert list(checked(64).unchecked) == ["the compiled code"]
    assert "BLOCK=32 " in checked(64, 32).failure


@triton.jit
def _unmasked_kernel(out_ptr, x_ptr):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out_ptr + at, 2 * tl.load(x_ptr + at))


def unmasked(programs, **fields):
    def double(config, out, x):
        _unmasked_kernel[(programs(x.numel()),)](out, x)

    return declared(double, reference=lambda x: 2 * x, space=[{"A": 0}], examples=normal(4096), **fields)


@pytest.mark.parametrize(
    ("programs", "cause"), [(lambda size: -(-size // 1024), "out of bounds"), (lambda size: size // 1024, "no program")]
)
def test_an_even_example_does_not_hide_a_missing_mask(programs, cause):
    failure = outcome_of(unmasked(programs)).failure
    assert failure.startswith("at [4095]")
    assert cause in failure


def test_a_refused_size_is_a_note():
    def whole_blocks(size):
        assert size % 1024 == 0, "whole blocks only"
        return size // 1024

    def not_implemented(size):
        if size % 1024:
            raise NotImplementedError("whole blocks only")
        return size // 1024

    for op in (
        unmasked(whole_blocks),
        unmasked(not_implemented),
        unmasked(lambda size: size // 1024, unsupported=lambda x: "whole blocks only" if len(x) % 1024 else None),
    ):
        outcome = outcome_of(op)
        assert (outcome.verdict, list(outcome.refused)) == ("ok", ["the size 4095 in place of 4096"])
        assert "whole blocks only" in outcome.refused["the size 4095 in place of 4096"]


@triton.jit
def _column_sum_kernel(out_ptr, x_ptr):
    row, column = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, 64)
    tl.atomic_add(out_ptr + column, tl.sum(tl.load(x_ptr + row[:, None] * 64 + column[None, :]), 0))


def column_sum(**fields):
    def column_sum(config, out, x):
        _column_sum_kernel[(len(x) // 32,)](out.zero_(), x)

    fields |= {"space": [{"A": 0}], "examples": normal(20000, 64)}
    return declared(column_sum, reference=lambda x: x.float().sum(0), **fields)


def test_a_sum_is_judged_in_float64_though_its_reference_casts():
    op = column_sum(unsupported=lambda x: "whole tiles only" if len(x) % 32 or x.shape[1] != 64 else None)
    assert outcome_of(op).verdict == "ok"


def test_an_op_for_fixed_sizes_fails_unless_it_refuses_the_others():
    assert outcome_of(column_sum()).failure.startswith("at [19999, 64]")


@pytest.mark.parametrize(
    ("prepare", "strides"),
    [
        (lambda x: x, "[1, 9]"),
        (lambda x: x if x.stride(1) == 1 else x.contiguous(), "[79, 1]"),
        (torch.Tensor.contiguous, None),
    ],
)
def test_an_op_with_meta_gets_strided_inputs(prepare, strides):
    def row_max(config, out, x):
        _row_max_kernel[(len(x),)](out, prepare(x), x.shape[1], x.shape[1], 64)

    def meta(x):
        return tk.shapes.TensorMeta(x.shape[:1], x.dtype)

    outcome = outcome_of(
        declared(row_max, reference=lambda x: x.amax(1), meta=meta, strided=True, examples=normal(9, 63))
    )
    assert outcome.failure.startswith(f"at [9, 63] of strides {strides}") if strides else outcome.verdict == "ok"


def test_a_cut_keeps_layouts_and_what_the_arguments_say_of_each_other():
    x, offsets = torch.randn(8, 64).t().requires_grad_(), torch.tensor([0, 5, 30, 64])
    assert variants.changeable_lengths((x, offsets, 64)) == [64, 8]
    cut, cut_offsets, length, shape = variants.with_lengths((x, offsets, 64, (64, 8)), {64: 63})
    assert torch.equal(cut, x[:63])
    assert (cut.stride(), cut.requires_grad, cut.is_leaf) == ((1, 63), True, True)
    assert (cut_offsets.tolist(), length, shape) == ([0, 5, 30, 63], 63, (63, 8))


def test_forked_processes_find_what_one_does():
    ops = [row_max(FEW, lambda config, x: config["A"] == 3), row_max(MANY, columns=64)]
    assert list(checking.check(ops, configs=8, processes=4)) == list(checking.check(ops, configs=8))
    with in_processes([os.getpid] * 2, 2) as ids:
        assert os.getpid() not in list(ids)


def test_beside_a_gpu_other_processes_fill_tritons_cache(tmp_path, monkeypatch):
    op, steps = row_max([{"A": 0}], kernel=tuned(2, 4)), []
    options = checking._CheckOptions(target=None, seed=0, config_limit=MOST_CONFIGS, processes=2, progress=steps.append)
    job = checking._ExampleCheck(op, op.examples[0], options)
    size = checking._Accepted(None, lambda seed: (torch.empty(9, 63),), Coverage())
    picks = [candidate_of(triton.Config({"BLOCK": block}).all_kwargs(), "_row_max_kernel") for block in (2, 4)]
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    job._compile_ahead([checking._ConfigRun(size, None, [pick]) for pick in picks], "sm_80")
    assert (len(list(tmp_path.glob("*/*.cubin"))), steps[-1]) == (2, "row_max: 2 of 2 compiled")


def test_the_command_counts_configs_and_shows_progress(own_ops):
    registry["row_max"] = row_max(MANY)
    result = CliRunner().invoke(build_app(), ["check", "--op", "row_max", "--configs", "3"])
    assert result.exit_code == 3, result.output
    for said in ("checking row_max", "[1/1] row_max: ok in part", "3 of 20 ran; --configs all runs the rest"):
        assert said in result.output
    assert "--configs must be" in str(CliRunner().invoke(build_app(), ["check", "--configs", "0"]).exception)


@pytest.mark.parametrize(
    ("is_wrong", "options", "code"),
    [
        (False, [], 0),
        (False, ["--configs=1"], 3),
        (False, ["--configs=1", "--allow-partial"], 0),
        (True, [], 1),
        (True, ["--allow-partial"], 1),
    ],
)
def test_the_exit_code_says_whether_all_ran_and_passed(own_ops, monkeypatch, is_wrong, options, code):
    monkeypatch.setattr("tkernels.cli.check.usable_processes", lambda: 1)
    registry["row_max"] = row_max(tk.Space(A=range(18)), lambda config, x: is_wrong and config["A"] == 11, columns=7)
    result = CliRunner().invoke(build_app(), ["check", "--op", "row_max", *options])
    assert result.exit_code == code, result.output
    assert ("Offsets past 2^31 were not tried for row_max" in result.output) == (not is_wrong)
