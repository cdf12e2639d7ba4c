"""The loaders' GPU path. With no GPU, the compiled kernels run on CPU tensors."""

import pytest
import torch
from pyg_cases import describe, make_data, make_loader, read
from torch.overrides import TorchFunctionMode

import tkernels as tk
from tkernels.ops.sampling import sample_typed
from tkernels.ops.sampling.reference import sampling_reference

pytestmark = pytest.mark.ecosystem

GRAPHS, CASES = read("graphs.jsonl"), read("batches.jsonl")


def only_on_kernels(monkeypatch):
    """The torch route repairs a call that the kernels give up on, which would hide their fault."""
    monkeypatch.setattr(sampling_reference, "_expand", None)


@pytest.mark.parametrize(
    "name",
    [
        "plain nodes: all neighbours",
        "plain links: triplet, edge times",
        "typed nodes: node times, last",
        "author__writes__paper links: binary",
    ],
)
def test_the_kernels_give_the_recorded_batches_on_the_datas_device(name, device, kernels, monkeypatch):
    only_on_kernels(monkeypatch)
    loader = make_loader(tk.pyg, make_data(GRAPHS[CASES[name]["graph"]]).to(device), CASES[name])
    with kernels():
        (batch,) = loader
    assert [describe(batch)] == CASES[name]["batches"]
    tensors = [value for store in batch.stores for value in store.values() if torch.is_tensor(value)]
    assert {tensor.device.type for tensor in tensors} == {device.type}


@pytest.mark.parametrize(("graph", "seeds"), [("plain", [0, 4, 0, 9]), ("typed", ("paper", [0, 4, 0, 9]))])
def test_a_seed_gives_the_same_batch_on_the_kernels(graph, seeds, device, kernels, monkeypatch):
    def batch_on(where):
        torch.manual_seed(0)
        (batch,) = tk.pyg.NeighborLoader(make_data(GRAPHS[graph]).to(where), [2, 2], seeds, batch_size=4)
        return describe(batch)

    expected = batch_on("cpu")
    only_on_kernels(monkeypatch)
    with kernels():
        assert batch_on(device) == expected


class HostReads(TorchFunctionMode):
    """Notes how many values each call brings to the host. On a GPU, each such call waits for the device."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("tolist", "item", "__int__", "__bool__", "__index__", "cpu", "numpy", "nonzero"):
            self.sizes.append(args[0].numel())
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("graph", "seed_type"), [("plain", None), ("typed", "paper")])
def test_only_sizes_come_back_from_the_device(graph, seed_type, device, kernels, monkeypatch):
    from torch_geometric.sampler import NodeSamplerInput

    only_on_kernels(monkeypatch)
    monkeypatch.setattr(sample_typed, "draw_random_seed", lambda: 0)  # That is drawn on the host,
    monkeypatch.setattr(sample_typed, "require_inside", lambda *_: None)  # and the seeds are checked there.
    data = make_data(GRAPHS[graph]).to(device)
    sampler = tk.pyg.NeighborSampler(data, [2, 2])
    loader = tk.pyg.NeighborLoader(data, [2, 2], seed_type, neighbor_sampler=sampler)
    inputs = NodeSamplerInput(torch.arange(12), torch.arange(12), None, seed_type)
    with kernels(), HostReads() as reads:
        loader.filter_fn(sampler.sample_from_nodes(inputs))
    assert len(reads.sizes) == 1, reads.sizes
    assert reads.sizes[0] < 32
