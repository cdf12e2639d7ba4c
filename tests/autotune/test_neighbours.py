"""The config for an untuned size, on a made-up model of a matmul: waves of tiles on 108 processors, with noise."""

import itertools
from statistics import geometric_mean

import numpy as np
import pytest
from test_studying import Kernel

from tkernels.core.space import listed_space
from tkernels.core.tables import lookup, table_files

TILES = np.array(list(itertools.product((32, 64, 128, 256), (32, 64, 128, 256), (32, 64))))
CONFIGS = [dict(zip("MNK", tile, strict=True)) for tile in TILES.tolist()]
KERNEL = Kernel(listed_space(CONFIGS))


def times_of(size, random):
    m, n, k = TILES.T
    tiles_m, tiles_n, steps = np.ceil(size / TILES).T
    step = m * n * k / 1.2e6 + (m + n) * k / 5e4 + 0.05
    return (5 + np.ceil(tiles_m * tiles_n / 108) * (steps + 3) * step) * random.lognormal(0, 0.05, len(TILES))


def key_of(size):
    return dict(zip("mnk", size.tolist(), strict=True))


def entry(size, times):
    timings = [table_files.TimedConfig(CONFIGS[at], float(times[at])) for at in times.argsort()[:8]]
    about = {"op": KERNEL.name, "kernel_hash": KERNEL.kernel_hash, "triton": lookup.triton_version()}
    return table_files.Entry(
        key=key_of(size), device="GPU", kind="measured", config=timings[0].config, timings=timings, **about
    )


@pytest.mark.parametrize("tuned", [20, 80])
def test_several_neighbours_beat_the_nearest_winner_and_one_config_for_all(tuning_dir, tuned):
    random = np.random.default_rng(0)
    sizes = 2 ** random.permutation(list(itertools.product(range(6, 14), repeat=3)))
    times = np.array([times_of(size, random) for size in sizes])
    table_files.merge_into(table_files.table_path(tuning_dir, "GPU"), map(entry, sizes[:tuned], times))
    lookup.forget()
    nearest = [lookup.nearest_choices(lookup.all_entries(), KERNEL.space, key_of(size)) for size in sizes[tuned:]]
    chosen = {
        "several": [CONFIGS.index(next(choices).config) for choices in nearest],
        "nearest": [times[abs(np.log2(sizes[:tuned] / size)).sum(axis=1).argmin()].argmin() for size in sizes[tuned:]],
        "one": [np.log(times[:tuned]).sum(axis=0).argmin()] * len(sizes[tuned:]),
    }
    slowdown = {
        way: geometric_mean(row[at] / row.min() for row, at in zip(times[tuned:], picks, strict=True))
        for way, picks in chosen.items()
    }
    print(slowdown)
    assert slowdown["several"] < min(slowdown["nearest"], slowdown["one"])
