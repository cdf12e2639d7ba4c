"""Sharded tables on one rank, which is all of NCCL that one GPU can run. With no GPU the backend is gloo."""

import pytest
import torch
import torch.distributed as dist

from tkernels.testing import assert_same

pytestmark = pytest.mark.ecosystem


@pytest.fixture
def mesh(device, monkeypatch):
    for backend in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{backend}_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh(device.type, (1,))
    dist.destroy_process_group()


def test_rows_their_gradient_and_a_bad_id(mesh, device, kernels):
    from torch.distributed.tensor import DTensor, Shard

    from tkernels.distributed import gather_rows

    whole, ids = torch.arange(44.0).view(11, 4).requires_grad_(), torch.tensor([[10, 0, -1], [3, 3, 0]])
    whole[ids].square().sum().backward()
    table = DTensor.from_local(whole.detach().to(device), mesh, [Shard(0)]).requires_grad_()
    with kernels() as launched:
        rows = gather_rows(table, ids.to(device))
        rows.square().sum().backward()
        with pytest.raises(IndexError, match="the id 11 on rank 0"):
            gather_rows(table, torch.tensor([11], device=device))
    assert "_gather_kernel" in launched
    assert_same([rows.cpu(), table.grad.to_local().cpu()], [whole[ids], whole.grad])


def test_a_training_step_on_a_sharded_embedding(mesh, device, kernels):
    from tkernels.distributed import ShardedEmbedding

    layer, ids = ShardedEmbedding(11, 4, mesh), torch.tensor([10, 3, 3])
    (shard,) = layer.parameters()
    before = shard.detach().cpu().clone()
    with kernels():
        layer(ids.to(device)).sum().backward()
    torch.optim.SGD([shard], lr=1).step()
    assert shard.device.type == device.type
    torch.testing.assert_close(shard.detach().cpu(), before - ids.bincount()[:, None])
