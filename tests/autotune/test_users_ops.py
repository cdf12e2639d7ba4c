"""Tuning or estimating never turns a right op into a wrong one."""

import pytest
import torch
from sized_ops import row_sums

import tkernels as tk
from tkernels.autotune.measuring import compilers
from tkernels.autotune.measuring.bucket_ends import BucketEnds
from tkernels.autotune.measuring.workers import Failure
from tkernels.bridge.registry import registry, reload_tables
from tkernels.core import keys
from tkernels.core.measuring import agreement
from tkernels.core.parameters import Parameters
from tkernels.core.tables import call_facts, lookup, table_files
from tkernels.core.tables.borrowing import Borrowing
from tkernels.testing import execute

pytestmark = [pytest.mark.usefixtures("tuning_dir"), pytest.mark.filterwarnings("error::RuntimeWarning")]

MODEL, DEFAULT = "stand-in sm_90", 8192


@pytest.fixture(autouse=True)
def declared(monkeypatch):
    monkeypatch.setitem(registry, row_sums.name, row_sums)
    monkeypatch.setattr(row_sums.kernels, "_borrowing", Borrowing(row_sums))


def rows(width, count=4):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(width))


def blocks_of_a_call(x, doubles=False):
    """Those that were launched, of which the last gave the result."""
    with execute(races=False) as run:
        torch.testing.assert_close(row_sums(x, doubles), x.sum(1) * (1 + doubles))
    return [launch.arguments["BLOCK"] for launch in run.launches]


def trusting(width):
    return [call_facts.facts_of(row_sums.parameters, (rows(width), False))]


def store(block, **fields):
    usual = {"op": row_sums.name, "key": row_sums.key(rows(100), False), "device": MODEL, "kind": "measured"}
    usual |= {"config": {"BLOCK": block}, "triton": lookup.triton_version(), "kernel_hash": row_sums.kernel_hash}
    table_files.merge_into(
        table_files.table_path(table_files.user_folder(), MODEL), [table_files.Entry(**usual | fields)]
    )
    reload_tables()


def test_an_estimated_winner_must_be_right_at_both_ends_of_its_bucket(monkeypatch):
    monkeypatch.setattr(compilers, "usable_cores", lambda: 1)
    (study,) = tk.autotune.tune([(row_sums, row_sums.example_key(row_sums.examples[0]))], budget=3, target="sm_90")
    failures = {trial.config["BLOCK"]: trial.failure for trial in study.trials}
    assert failures[128].startswith("at an end of its bucket, with sizes of 181, 2896: a wrong result")
    assert blocks_of_a_call(rows(160, count=1500)) == [256]
    with pytest.warns(RuntimeWarning, match="BLOCK=256 does not give the default config's result.* doubles=True"):
        assert blocks_of_a_call(rows(160, count=1500), doubles=True)[-1] == DEFAULT


def test_an_entry_serves_other_buckets_only_if_the_op_declares_fits(monkeypatch):
    store(128, trusted=trusting(100))
    assert [blocks_of_a_call(rows(width)) for width in (100, 40, 500)] == [[128], [DEFAULT], [DEFAULT]]
    monkeypatch.setattr(row_sums, "fits", lambda config, key: config["BLOCK"] >= key["x.1"])
    reload_tables()
    assert [blocks_of_a_call(rows(width))[-1] for width in (40, 500)] == [128, DEFAULT]
    with pytest.warns(RuntimeWarning, match="so the default serves"):  # `fits` has overlooked that keys are rounded.
        assert blocks_of_a_call(rows(150))[-1] == DEFAULT


@pytest.mark.parametrize(("width", "fields"), [(None, {}), (99, {}), (100, {"triton": "2.0.0"})])
def test_a_call_that_the_entry_does_not_vouch_for_is_checked_once(width, fields):
    store(128, trusted=trusting(width) if width else [], **fields)
    with execute():
        assert "first checked against the default" in tk.explain(row_sums, rows(100)).reason
    assert [blocks_of_a_call(rows(100)) for _ in range(2)] == [[DEFAULT, 128, 128], [128]]
    with pytest.warns(RuntimeWarning, match="so the default serves"):
        assert [blocks_of_a_call(rows(160)) for _ in range(2)] == [[DEFAULT, 128, DEFAULT], [DEFAULT]]


def test_a_warm_up_on_zeros_settles_nothing():
    store(128)
    with execute():
        for _ in range(2):
            assert not row_sums(torch.zeros(4, 160)).any()
        with pytest.warns(RuntimeWarning, match="so the default serves"):
            torch.testing.assert_close(row_sums(rows(160)), rows(160).sum(1))


def test_with_no_check_to_be_had_the_default_serves(monkeypatch):
    store(128)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        assert blocks_of_a_call(rows(100)) == [DEFAULT]
    monkeypatch.setattr(agreement, "MOST_CHECKS", 1)
    assert blocks_of_a_call(rows(100))[-1] == 128
    with pytest.warns(RuntimeWarning, match="after 1 checks .* declare fits="):
        assert blocks_of_a_call(rows(101)) == [DEFAULT]
    monkeypatch.setattr(row_sums, "fits", lambda config, key: True)
    assert [blocks_of_a_call(rows(width)) for width in (100, 102)] == [[128], [128]]


def test_an_entry_goes_stale_when_its_op_is_edited():
    store(128, trusted=trusting(100), kernel_hash="0")
    with pytest.warns(lookup.TableWarning, match="the kernel of row_sums has changed"):
        assert blocks_of_a_call(rows(100)) == [DEFAULT]


@pytest.mark.parametrize("bucket", [4, 8, 128, 256, 2**20])
def test_the_ends_of_a_bucket_are_its_last_sizes(bucket):
    least, greatest = keys.bucket_ends(bucket)
    assert [keys.bucket(size) == bucket for size in (least - 1, least, greatest, greatest + 1)] == [0, 1, 1, 0]


def trusted_facts(is_right, key, config="tuned"):
    def compare(config, sizes):
        call = {name: sizes.get(bucket, bucket) for name, bucket in key.items()}
        if not is_right(config["name"], **call):
            raise Failure("a wrong result")
        return {name: str(size) for name, size in call.items()}

    return BucketEnds(key, {"name": "default"}, compare).trusted_facts({"name": config})


def test_a_size_that_the_op_takes_at_neither_end_is_vouched_for_only_as_it_was_tuned():
    key, length = {"length": 1024, "head": 64}, "725 to 1448 by 1"
    assert trusted_facts(lambda name, length, head: True, key) == [{"length": length, "head": "47 to 90 by 1"}]
    assert trusted_facts(lambda name, length, head: head == 64, key) == [{"length": length, "head": "64"}]
    with pytest.raises(Failure, match="with sizes of 1448"):
        trusted_facts(lambda name, length, head: head == 64 and (name == "default" or length <= 1024), key)


@pytest.mark.parametrize(
    ("is_right", "sizes"), [(lambda m, n: n % 2 == 0, "91, 183"), (lambda m, n: 3 * m >= n, "91, 362")]
)
def test_a_config_that_needs_an_even_size_or_a_proportion_is_found(is_right, sizes):
    with pytest.raises(Failure, match=f"with sizes of {sizes}:"):
        trusted_facts(lambda name, m, n: name == "default" or is_right(m, n), {"m": 128, "n": 256})


def test_the_default_is_vouched_for_nowhere_as_the_op_may_get_another():
    assert trusted_facts(lambda name, n: True, {"n": 128}, config="default") == []


def facts(x, scale=1.0, k=50):
    return call_facts.facts_of(Parameters(lambda config, out, x, scale, k: None), (x, scale, k))


@pytest.mark.parametrize(
    ("call", "is_covered"),
    [
        (facts(torch.empty(96, 96)), True),
        (facts(torch.empty(160, 160)), False),
        (facts(torch.empty(80, 80)), False),
        (facts(torch.empty(64, 128)), False),
        (facts(torch.empty(96, 96).t()), False),
        (facts(torch.empty(96 * 96 + 1)[1:].view(96, 96)), False),
        (facts(torch.empty(96, 96).half()), False),
        (facts(torch.empty(96, 96, 1)), False),
        (facts(torch.empty(96, 96), scale=100.0), False),
        (facts(torch.empty(96, 96), k=51), False),
    ],
)
def test_compared_calls_vouch_only_for_those_between_them(call, is_covered):
    spanned = call_facts.spanned_by([facts(torch.empty(size, size)) for size in (96, 64, 128)])
    assert call_facts.covers(spanned, call) == is_covered
