"""What each rank does in the tests of checkpoints, FSDP, the order of calls and the meta device."""

import copy
import io
import os
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from jobs import embeddings, sharded, step_on, world
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.utils import clip_grad_norm_

import tkernels as tk
from tkernels.distributed import ShardedEmbedding, gather_rows
from tkernels.testing import assert_same

OPTIMIZERS = {
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.1),
    "Nesterov": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, nesterov=True),
    "Adagrad": lambda parameters: torch.optim.Adagrad(parameters, lr=0.1),
    "SparseAdam": lambda parameters: torch.optim.SparseAdam(parameters, lr=0.1),
    "our Adagrad": lambda parameters: tk.optim.Adagrad(parameters, lr=0.1),
    "our SparseAdam": lambda parameters: tk.optim.SparseAdam(parameters, lr=0.1),
}


class TwoTables(torch.nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second, self.layer = first, second, torch.nn.Linear(4, 4)

    def forward(self, ids):
        return self.layer(self.first(ids) * self.second(ids))


def trained(optimizer_name, rows):
    table = embeddings(rows)[1]
    optimizer = OPTIMIZERS[optimizer_name](table.parameters())
    for seed in (0, 1):
        step_on(table, optimizer, seed, [dist.get_rank()])
    return table, optimizer


def fresh(optimizer_name, rows):
    table = ShardedEmbedding(rows, 3, world(), dtype=torch.float64)
    return table, OPTIMIZERS[optimizer_name](table.parameters())


def assert_resumes(table, optimizer, optimizer_name, saved_by):
    """A third step gives what one process gets from all three."""
    step_on(table, optimizer, 2, [dist.get_rank()])
    whole = embeddings(table.num_embeddings)[0]
    reference = OPTIMIZERS[optimizer_name.removeprefix("our ")](whole.parameters())
    for seed, ranks in enumerate((saved_by, saved_by, dist.get_world_size())):
        step_on(whole, reference, seed, range(ranks))
    torch.testing.assert_close(table.state_dict()["weight"].full_tensor(), whole.weight.detach())


def from_the_guide(name):
    defined = {}
    page = (Path(__file__).parents[2] / "docs" / "guides" / "sharded-tables.md").read_text()
    exec(re.search(r"```python\n(import torch.distributed.checkpoint.*?)```", page, re.DOTALL)[1], defined)
    return defined[name]


def save_with_dcp(optimizer_name, rows, folder):
    from_the_guide("save")(*trained(optimizer_name, rows), folder)


def resume_with_dcp(optimizer_name, rows, folder, saved_by):
    table, optimizer = fresh(optimizer_name, rows)
    from_the_guide("load")(table, optimizer, folder)
    assert_resumes(table, optimizer, optimizer_name, saved_by)


def pickled(value, by_rank_0=False):
    file = io.BytesIO()
    torch.save(value, file)
    files = [file.getvalue()]
    if by_rank_0:
        dist.broadcast_object_list(files)
    return torch.load(io.BytesIO(files[0]), weights_only=not isinstance(value, torch.nn.Module))


def resume_from_files(optimizer_name, kind):
    saved, saved_optimizer = trained(optimizer_name, 11)
    table, optimizer = fresh(optimizer_name, 11)
    if kind == "whole":
        options = StateDictOptions(full_state_dict=True)
        states = pickled(get_state_dict(saved, saved_optimizer, options=options), by_rank_0=True)
        set_state_dict(table, optimizer, model_state_dict=states[0], optim_state_dict=states[1], options=options)
    else:
        state = saved_optimizer.state_dict()
        if kind == "plain shards":
            state["state"] = {0: saved_optimizer.state[saved.weight]}
        table.load_state_dict(pickled(saved.state_dict()))
        optimizer.load_state_dict(pickled(state))
    assert_resumes(table, optimizer, optimizer_name, dist.get_world_size())


def copied(state):
    return {key: value.detach().clone() for key, value in state.items()}


def refuse_the_file_of_rank_0(rows):
    table, optimizer = trained("Adagrad", rows)
    ids = torch.arange(rows)
    before = table(ids)
    for use in (
        lambda: table.load_state_dict(pickled(table.state_dict(), by_rank_0=True)),
        lambda: optimizer.load_state_dict(pickled(optimizer.state_dict(), by_rank_0=True)),
        lambda: table.load_state_dict(pickled(copied(table.state_dict()), by_rank_0=True)),
        lambda: pickled(table, by_rank_0=True)(ids),
        lambda: gather_rows(pickled(table.state_dict(), by_rank_0=True)["weight"], ids),
    ):
        with pytest.raises(RuntimeError, match="on rank 1 of the mesh was saved by another rank"):
            use()
    assert_same([table(ids), pickled(table)(ids)], [before, before])


def save_a_table_on_a_submesh(folder):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "within"))["within"]
    torch.save(ShardedEmbedding(7, 2, mesh), folder / f"{dist.get_rank()}.pt")


def load_other_placements():
    whole, table = torch.arange(15.0).view(5, 3), ShardedEmbedding(5, 3, world())
    for placement in (Replicate(), Shard(1)):
        table.reset_parameters()
        table.load_state_dict({"weight": distribute_tensor(whole, world(), [placement])})
        assert_same(table(torch.arange(5)).detach(), whole)


def keep_the_state_of_other_parameters():
    table, layer = ShardedEmbedding(8, 3, world()), torch.nn.Linear(3, 4)
    optimizer = torch.optim.Adagrad([layer.weight, table.weight])
    state = optimizer.state_dict()["state"]
    assert state[0]["sum"] is optimizer.state[layer.weight]["sum"]
    assert type(optimizer.state[table.weight]["sum"]) is torch.Tensor
    assert state[1]["sum"].shape == table.as_dtensor(state[1]["sum"]).shape == (8, 3)


def wrap_in_fsdp(version, rows, trainable):
    def model_and_rows():
        whole, table = embeddings(rows)
        model = torch.nn.Sequential(table, torch.nn.PReLU(init=1.0, dtype=torch.float64))
        return model.requires_grad_(trainable), whole.weight.detach()

    def wrap(model, ignored):
        if version == 2:
            return fully_shard(model, mesh=world(), ignored_params=set(ignored))
        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), ignored_states=ignored or None)

    with pytest.raises(RuntimeError, match="Keep it out of FSDP"):
        wrap(model_and_rows()[0], ignored=[])
    if version == 1 and rows % dist.get_world_size() == 0:
        # With this setting FSDP goes around the module's attribute methods.
        with mock.patch.dict(os.environ, FSDP_USE_UNSAFE_SETATTR="1"), pytest.raises(RuntimeError, match="of FSDP"):
            wrap(model_and_rows()[0], ignored=[])(torch.arange(rows))

    model, expected = model_and_rows()
    shard = model[0].weight
    result = wrap(model, ignored=[shard])(torch.arange(rows))
    assert_same(result.detach(), expected)
    if trainable:
        result.sum().backward()
        assert_same(shard.grad.to_dense(), torch.full_like(shard, dist.get_world_size()))


def filled(value):
    table = ShardedEmbedding(8, 1, world())
    table.weight.detach().fill_(value)
    return table


def refuse_calls_out_of_order():
    ids, is_odd_one = torch.arange(8), dist.get_rank() == 1
    first, second = filled(1), filled(2)
    for other in (second, copy.deepcopy(first)):
        with pytest.raises(RuntimeError, match="call its tables in the same order"):
            (other if is_odd_one else first)(ids)

    losses = [first(ids).sum(), second(ids).sum()]
    with pytest.raises(RuntimeError, match="backward passes of its lookups in the same order"):
        losses[is_odd_one].backward()
    loss = first(ids).sum()
    with pytest.raises(RuntimeError, match="out of step"):
        loss.backward() if is_odd_one else first(ids)

    tables = [sharded(torch.full((8, 1), value)) for value in (1.0, 2.0)]
    for table in tables:
        gather_rows(table, ids)
        with pytest.raises(RuntimeError, match="gather from its tables in the same order"):
            gather_rows(tables[is_odd_one], ids)
    assert gather_rows(pickled(tables[1]), ids).unique().item() == 2
    assert [each(ids).unique().item() for each in (first, second)] == [1, 2]


def allow_harmless_differences_in_creation():
    if dist.get_rank() == 0:
        filled(0)
    sizes = sorted((8, 13), reverse=dist.get_rank() == 1)
    tables = {rows: ShardedEmbedding(rows, 1, world()) for rows in sizes}
    for rows in sorted(tables):
        assert_same(tables[rows](torch.arange(rows)).detach(), tables[rows].state_dict()["weight"].full_tensor())


def tell_tables_apart_by_their_keys():
    """Each rank builds its model in another order, as from a set of feature names."""
    ids, values = torch.arange(8), {"item": 1, "user": 2}
    model = torch.nn.ModuleDict({key: filled(values[key]) for key in sorted(values, reverse=dist.get_rank() == 1)})
    for each in (model, copy.deepcopy(model), pickled(model)):
        with pytest.raises(RuntimeError, match="call its tables in the same order"):
            next(iter(each.values()))(ids)
        assert {key: each[key](ids).unique().item() for key in values} == values
    if dist.get_rank() == 0:
        torch.nn.Sequential(model["user"])
    assert model["user"](ids).unique().item() == 2


def tell_nested_tables_apart_by_their_paths():
    order = sorted(("item", "user"), reverse=dist.get_rank() == 1)
    model = torch.nn.ModuleDict({key: torch.nn.Sequential(filled(1)) for key in order})
    with pytest.raises(RuntimeError, match="call its tables in the same order"):
        model[order[0]](torch.arange(8))


def refuse_wrappers_that_copy_shards():
    whole, table = embeddings(8)
    with pytest.raises(RuntimeError, match="keep a ShardedEmbedding outside"):
        torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(table))
    with pytest.raises(RuntimeError, match="an ordinary optimizer"):
        ZeroRedundancyOptimizer(table.parameters(), torch.optim.Adagrad).step()
    assert_same(table(torch.arange(8)), whole.weight)


def refuse_shards_drawn_with_one_seed():
    table, ids = ShardedEmbedding(101, 3, world()), torch.arange(101)
    torch.nn.init.normal_(table.weight, std=0.01, generator=torch.Generator().manual_seed(0))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="the same rows"):
            table(ids)
    repeating = torch.arange(303.0).view(101, 3) % 153
    table.load_state_dict({"weight": repeating})
    assert_same(table(ids).detach(), repeating)


def clip_by_the_norm_of_the_whole(norm_type, ids):
    whole, table = embeddings(8)
    layer = torch.nn.Parameter(torch.ones(2, dtype=torch.float64))
    layer.grad = torch.ones_like(layer)
    table(torch.tensor(ids)).square().sum().backward()
    gradient = torch.autograd.grad(whole(torch.tensor(ids * 2)).square().sum(), whole.weight)[0].to_dense()
    expected = torch.linalg.vector_norm(torch.cat([gradient.flatten(), layer.grad]), norm_type)
    torch.testing.assert_close(clip_grad_norm_([table.weight, layer], 0.5, norm_type), expected)
    own = gradient.chunk(2)[dist.get_rank()]
    torch.testing.assert_close(table.weight.grad.to_dense(), own * 0.5 / expected, rtol=1e-5, atol=0)


def skip_a_step_that_overflows_on_one_rank():
    table, scaler = filled(1), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer, factors = torch.optim.SGD(table.parameters(), lr=1.0), torch.tensor([[torch.inf], [1.0]])
    scaler.scale((table(torch.tensor([0, 7])) * factors).sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert (scaler.get_scale(), table.weight.unique().item()) == (2.0, 1.0)


def resume_a_model(version, options, folder):
    """Two equal tables beside a layer that FSDP shards, with an optimizer for each."""

    def build(seed):
        torch.manual_seed(seed)
        tables = [ShardedEmbedding(7, 4, world()) for _ in range(2)]
        model = TwoTables(*tables)
        if version == 2:
            model = fully_shard(model, mesh=world(), ignored_params={table.weight for table in tables})
        else:
            model = FullyShardedDataParallel(
                model, device_id=torch.device("cpu"), ignored_states=tables, use_orig_params=True
            )
        optimizers = [
            OPTIMIZERS["Adagrad"]([tables[0].weight, *model.layer.parameters()]),
            OPTIMIZERS["SparseAdam"]([tables[1].weight]),
        ]
        return model, optimizers

    def step(model, optimizers):
        loss = model(torch.arange(7)).sin().sum()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    options, saved, resumed = StateDictOptions(**options), build(0), build(1)
    step(*saved)
    state = dict(zip(("model", "optimizer"), get_state_dict(*saved, options=options), strict=True))
    if options.full_state_dict:
        state = copy.deepcopy(state)
    else:
        dcp.save(state, checkpoint_id=folder)
        state = dict(zip(state, get_state_dict(*resumed, options=options), strict=True))
        dcp.load(state, checkpoint_id=folder)
    set_state_dict(*resumed, model_state_dict=state["model"], optim_state_dict=state["optimizer"], options=options)
    assert [step(*resumed) for _ in range(3)] == [step(*saved) for _ in range(3)]


def create_on_the_meta_device():
    mesh = world()
    torch.manual_seed(0)
    expected = ShardedEmbedding(11, 3, mesh)
    torch.manual_seed(0)
    with torch.device("meta"):
        huge, table, assigned = (ShardedEmbedding(rows, 3, mesh) for rows in (2**40, 11, 11))
    assert huge.weight.is_meta
    assert huge.state_dict()["weight"].shape == (2**40, 3)
    table.to_empty(device="cpu").reset_parameters()
    assigned.load_state_dict(expected.state_dict(), assign=True)
    for each in (table, assigned):
        assert_same(each(torch.arange(11)), expected(torch.arange(11)))
        assert torch.optim.Adagrad(each.parameters()).state_dict()["state"][0]["sum"].shape == (11, 3)
