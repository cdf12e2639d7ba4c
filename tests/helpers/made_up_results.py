"""Invented runs, for tests alone."""

import random
from dataclasses import replace

from tkernels.autotune.storing.summary import StudySummary, TrialSummary
from tkernels.perf.results import Bound, Results, Row, Timing
from tkernels.testing import KernelFacts

GPU = "Imaginary GPU 80GB"
FACTS = KernelFacts("_gather", "sm_90", 4, 32, 0, 0, 96, {128: 4, 64: 1}, {128: 4}, 0, 0)
BOUND = Bound(target="sm_90", ratio=1.7, lenient_ratio=1.4, limit="L1")


def timing(us, spread=0.0, wall=None, rounds=30):
    return Timing(device_us=us, device_spread_us=spread, wall_us=wall or us, wall_spread_us=spread, rounds=rounds)


def row(name, auto, torch, op="cat", spread=0.0, **fields):
    timings = {"auto": timing(auto, spread), "torch": timing(torch, spread)}
    timings |= {peer: timing(us, spread) for peer, us in fields.pop("others", {}).items()}
    return Row(name=name, op=op, timings=timings, **{"route": "triton", "bytes_moved": 10**8, **fields})


def study(kind="measured", op="cat", costs=(400.0, None, 250.0, 300.0, 200.0), key=None):
    trials = [
        TrialSummary(config={"BLOCK": 64 << at % 7, "num_warps": 4}, cost=cost, failure=None if cost else "it spills")
        for at, cost in enumerate(costs)
    ]
    best = min((trial for trial in trials if trial.cost), key=lambda trial: trial.cost)
    return StudySummary(
        op=op,
        key=key or {"dtype": "float32", "rows": 4096},
        device=GPU if kind == "measured" else "sm_90",
        kind=kind,
        trials=trials,
        default_config=trials[0].config,
        best_config=best.config,
        default_cost=costs[0],
        best_cost=best.cost,
        torch_cost=600.0 if kind == "measured" else None,
    )


def library_studies(kernels, sizes, wrong=()):
    """Larger blocks win at larger sizes. The config `BLOCK=128` of the kernels in `wrong` gives wrong results."""
    studies = []
    for kernel in range(kernels):
        for size in range(sizes):
            best = 0 if size < sizes // 2 else 4
            costs = [10.0 * 2**size * (1 + abs(at - best) * (1 + kernel % 7) / 10) for at in range(7)]
            found = study(op=f"library.ops.kernel_{kernel}", costs=costs, key={"x": "float16", "N": 256 << size})
            if kernel in wrong:
                found.trials[1] = replace(found.trials[1], cost=None, failure="a wrong result: out differs")
            studies.append(replace(found, torch_cost=None, seconds=1.5))
    return studies


def run(rows=(), device=GPU, day=1, **fields):
    defaults = {"is_gpu": device == GPU, "versions": {"torch": "2.11.0", "triton": "3.6.0"}, "commit": f"c0ffee{day}"}
    return Results(device=device, date=f"2020-01-{day:02}T10:00:00+00:00", rows=list(rows), **defaults | fields)


def full_run(day=1):
    """A GPU run that fills every section, with wins, ties, losses and a failure."""
    draw, rows = random.Random(day), []
    for op, gains in {"index_select": (1.6, 4.2, 1.0, 0.8), "cat": (3.1, 1.0, 0.9), "reindex": (6.5, 9.0)}.items():
        for at, gain in enumerate(gains):
            us = draw.uniform(50, 900)
            others = {"default": us * draw.uniform(1, 1.4), "tuned": us, "torch.compile": us * 1.3}
            fields = {"bytes_moved": int(us * draw.uniform(1e6, 2.8e6)), "shapes": "[65536, 128] f32", "target": 1.5}
            fields |= {"default_config": {"BLOCK": 64}, "tuned_config": {"BLOCK": 256}, "streams": at % 2 == 0}
            fields["bound"] = BOUND
            rows.append(row(f"{op} case {at}", us, us * gain, op, us / 100, others=others, facts=[FACTS], **fields))
        for size in (4**power for power in range(8, 15)):
            kernel, torch = 6 + size / 2.5e6, 3 + size / 1e6
            fields = {"group": "sweep", "bytes_moved": size, "others": {"default": kernel}}
            rows.append(row(f"{op} at {size}", min(kernel, torch), torch, op, **fields))
    rows.append(Row(name="too big", op="cat", failure="out of memory"))
    rows.append(Row(name="host cat", op="cat", group="host", timings={"auto": timing(14.0), "bare": timing(9.0)}))
    return run(rows, day=day, copy_gb_per_s=3000.0, studies=[study(), study(op="reindex")], notes=["A note."])


def steady_runs(count):
    """Full runs, a day apart, whose times are all the same."""
    return [replace(full_run(), date=run(day=day).date, commit=f"c0ffee{day}") for day in range(1, count + 1)]


def runs_with(times, **fields):
    """A run for each time of the workload b, or for each time and spread. The workload a is steady."""
    pairs = [each if isinstance(each, tuple) else (each, 0.0) for each in times]
    rows = [[row("a", 50, 100), row("b", us, 400, "gather", spread)] for us, spread in pairs]
    return [run(each, day=day, **fields) for day, each in enumerate(rows, start=1)]


def peer_run(day, **fields):
    timings = {"auto": timing(100), "pyg-lib": timing(320)}
    return run([Row(name="Sampling", op="sample_neighbors", route="cpu", timings=timings)], day=day, **fields)


def slowed(results, name, factor):
    (found,) = [each for each in results.rows if each.name == name]
    found.timings["auto"] = timing(factor * found.timings["auto"].device_us)
    return results


def demo_run(day):
    rows = [row(f"cora: step {step}", 10, 5, op) for step, op in enumerate(("reindex", "index_select", "cat"))]
    return run(rows, day=day, kind="demo")


def with_markup_everywhere(results, markup):
    """`results` with `markup` in every string that a user's file can choose."""

    def marked(mapping):
        return {name + markup: markup for name in mapping or {}}

    results.device, results.commit, results.notes = markup, markup, [markup]
    results.versions = marked(results.versions)
    for each in results.rows:
        each.name, each.op, each.shapes = each.name + markup, each.op + markup, markup
        each.failure, each.tuned_config = each.failure and markup, marked(each.tuned_config)
        each.timings[markup] = timing(50.0)
        each.bound = each.bound and replace(each.bound, target=markup)
        each.facts = [replace(facts, name=markup, target=markup) for facts in each.facts]
    for at, each in enumerate(results.studies):
        trials = [replace(trial, config=marked(trial.config), failure=markup) for trial in each.trials]
        configs = {name: marked(getattr(each, name)) for name in ("key", "default_config", "best_config")}
        results.studies[at] = replace(each, op=markup, device=markup, trials=trials, failure=markup, **configs)
    return results
