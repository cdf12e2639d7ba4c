"""The definition in `draws`, followed word for word in Python's own integers, and small graphs to try it on."""

import mmap

import torch

import tkernels as tk

MODES = {
    "plain": {},
    "replace": {"replace": True},
    "disjoint": {"disjoint": True},
    "edge time": {"times": "edge_time"},
    "edge time, last": {"times": "edge_time", "temporal_strategy": "last"},
    "node time": {"times": "node_time"},
    "node time, last, replace": {"times": "node_time", "temporal_strategy": "last", "replace": True},
}


def step(state, index):
    z = (state + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB % 2**64
    return z ^ (z >> 31)


def offsets(random_seed, hop, position, degree, fanout, replace=False):
    state = step(step(step(random_seed, 0), hop), position)
    if fanout == -1 or (degree <= fanout and not replace) or degree == 0:
        return list(range(degree))
    if replace:
        return [step(state, j) * degree >> 64 for j in range(fanout)]
    taken = {}
    for j in range(fanout):
        drawn = step(state, j) * (degree - fanout + j + 1) >> 64
        taken[degree - fanout + j if drawn in taken else drawn] = None
    return list(taken)


def sample(edge_index, times, seeds, fanouts, random_seed, seed_time=None, **options):
    """The fields of `tk.Sample`, in lists. `times` holds the time arguments of `tk.Graph`."""
    source, target = edge_index.tolist()
    time = times["node_time"][edge_index[0]] if "node_time" in times else times.get("edge_time", edge_index[0] * 0)
    time, disjoint = time.tolist(), options.get("disjoint") or bool(times)
    columns = {}
    for edge in sorted(range(len(source)), key=time.__getitem__):
        columns.setdefault(target[edge], []).append(edge)
    limits = seed_time if seed_time is not None else times["node_time"][seeds] if times else seeds * 0
    found = [(at if disjoint else 0, seed) for at, seed in enumerate(seeds.tolist())]
    positions = {node: at for at, node in reversed(list(enumerate(found)))}
    src, dst, edges, nodes_per_hop, edges_per_hop = [], [], [], [len(found)], []
    for hop, fanout in enumerate(fanouts):
        known = len(found)
        for position in range(known - nodes_per_hop[-1], known):
            tree, node = found[position]
            limit = int(limits[tree])
            window = [edge for edge in columns.get(node, []) if time[edge] <= limit]
            if options.get("temporal_strategy") == "last" and fanout >= 0:
                window = window[max(len(window) - fanout, 0) :]
            for offset in offsets(random_seed, hop, position, len(window), fanout, options.get("replace")):
                neighbor = (tree, source[window[offset]])
                if positions.setdefault(neighbor, len(found)) == len(found):
                    found.append(neighbor)
                src.append(positions[neighbor])
                dst.append(position)
                edges.append(window[offset])
        nodes_per_hop.append(len(found) - known)
        edges_per_hop.append(len(edges) - sum(edges_per_hop))
    trees = [tree for tree, _ in found] if disjoint else None
    return [[node for _, node in found], src, dst, edges, nodes_per_hop, edges_per_hop, trees]


def untouched_zeros(size):
    """Memory that costs nothing until it is written."""
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))


def as_lists(result):
    return [field.tolist() if isinstance(field, torch.Tensor) else field for field in result]


class Job:
    """A random graph with hubs, loops, parallel edges and tied times; and seeds, some of them repeated."""

    def __init__(self, mode, nodes=60, edges=500, seeds=9, seed=0):
        generator = torch.Generator().manual_seed(seed)
        self.edge_index = (torch.rand(2, edges, generator=generator) ** 3 * nodes).long()
        self.seeds = (torch.rand(seeds, generator=generator) ** 2 * nodes).long()
        self.options, self.times = dict(MODES[mode]), {}
        if kind := self.options.pop("times", None):
            self.times[kind] = torch.randint(-20, 20, (edges if kind == "edge_time" else nodes,), generator=generator)
        if kind == "edge_time":
            self.options["seed_time"] = torch.randint(-22, 22, (seeds,), generator=generator)
        self.graph = tk.Graph(self.edge_index, nodes, **self.times)

    def expected(self, fanouts, random_seed=7):
        return sample(self.edge_index, self.times, self.seeds, fanouts, random_seed, **self.options)

    def run(self, fanouts, random_seed=7, device="cpu"):
        options = {name: value.to(device) if name == "seed_time" else value for name, value in self.options.items()}
        graph, seeds = self.graph.to(device), self.seeds.to(device)
        return as_lists(tk.sample_neighbors(graph, seeds, fanouts, random_seed=random_seed, **options))
