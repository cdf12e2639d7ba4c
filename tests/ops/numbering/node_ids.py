"""Awkward ids, and what numbering them must give."""

import torch

KINDS = ["duplicates", "distinct", "high bits", "extremes", "dense"]


def by_dictionary(x, neighbors, count):
    """The definition, in plain Python."""
    numbers = {}
    for node in [*x, *neighbors]:
        numbers.setdefault(node, len(numbers))
    dst = [numbers[x[entry % len(x)]] for entry, edges in enumerate(count) for _ in range(edges)]
    return [numbers[node] for node in neighbors], dst, list(numbers)


def draw_ids(awkward, kind, count, dtype):
    limits = torch.iinfo(dtype)
    if kind == "distinct":
        return torch.tensor(awkward.sample(range(-(2**30), 2**30), count), dtype=dtype)
    pool = {
        "duplicates": [7, 8, 9],
        "high bits": [step << (limits.bits - 8) for step in range(-128, 128)],
        "extremes": [limits.min, limits.min + 1, -2, -1, 0, 1, limits.max - 1, limits.max],
        "dense": range(count + 1),
    }[kind]
    return torch.tensor(awkward.choices(pool, k=count), dtype=dtype)
