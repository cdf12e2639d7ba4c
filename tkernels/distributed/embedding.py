"""An embedding whose rows are sharded over the ranks."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.nn.modules.module import register_module_module_registration_hook

from tkernels.core.private import torch_internals
from tkernels.distributed import guards, optimizers, registry
from tkernels.distributed.lookup import look_up
from tkernels.distributed.reports import OrderError, Step
from tkernels.distributed.shards import as_whole, check_mesh, fingerprint_of, own_part, own_rows, ranks_of
from tkernels.ops.gathers.embedding import embedding

_SHARDED_TWICE = (
    "the weight of a ShardedEmbedding is this rank's own rows, and sharding it again would mix the ranks' rows. Keep it"
    " out of FSDP, with fully_shard(model, ignored_params={table.weight}) or"
    " FullyShardedDataParallel(model, ignored_states=[table])"
)


class ShardedEmbedding(torch.nn.Module):
    """`nn.Embedding(num_embeddings, embedding_dim, sparse=True)`, with its rows sharded over a 1-D mesh.

    A call is a collective, as one of `gather_rows` is. `weight` is this rank's rows, as a plain tensor whose sparse
    gradient is the sum over the ranks, so keep it outside DDP. `state_dict()["weight"]` is the whole table as a
    `DTensor`, and `load_state_dict` takes that or the whole table as a plain tensor.
    """

    _keys: tuple[str, ...] = ()  # As in `registry.Family`. They are kept here so that copies and pickles have them.
    _is_new = False  # True until its rows are loaded, or have been compared with the other ranks'.

    def __init__(
        self, num_embeddings: int, embedding_dim: int, mesh: DeviceMesh, *, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        check_mesh(mesh)
        if min(num_embeddings, embedding_dim) < 0:
            raise ValueError(f"a table cannot have the shape [{num_embeddings}, {embedding_dim}]")
        self.num_embeddings, self.embedding_dim, self.mesh = num_embeddings, embedding_dim, mesh
        shape = len(own_rows(num_embeddings, mesh)), embedding_dim
        device = "meta" if torch.get_default_device().type == "meta" else mesh.device_type
        self.weight = torch.nn.Parameter(torch.empty(shape, dtype=dtype, device=device))
        self._is_new = True
        self.reset_parameters()
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._register()

    def _register(self) -> None:
        ranks = ranks_of(self.mesh) if dist.is_initialized() else ()  # A pickle may be read without a process group.
        family = registry.Family(ranks, self.num_embeddings, self.embedding_dim, self._keys)
        registry.add(self, self.mesh, family)
        _install_hooks()

    # FSDP is refused as it takes the parameter. By the first call it would have gathered shards of unequal sizes.
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, DTensor):
            raise RuntimeError(_SHARDED_TWICE)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name == "weight" and torch_internals.is_inside_fsdp(self):
            raise RuntimeError(_SHARDED_TWICE)
        super().__delattr__(name)

    def reset_parameters(self) -> None:
        """Draw the rows from N(0, 1). Ranks that share a seed get different rows, and their generators stay in step."""
        if self.weight.is_meta:
            return
        seed = int(torch.randint(2**62, (), device="cpu")) + self.mesh.get_local_rank()
        self.weight.detach().normal_(generator=torch.Generator(self.weight.device).manual_seed(seed))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, ids: Tensor) -> Tensor:
        if isinstance(self.weight, DTensor) or torch_internals.is_flattened_by_fsdp(self.weight):
            raise RuntimeError(_SHARDED_TWICE)
        try:
            return self._look_up(ids)
        except OrderError:
            # All ranks are here. Their numbers may differ only by a table that some of them made and dropped.
            registry.renumber(registry.tables[self].family)
        return self._look_up(ids)

    def _look_up(self, ids: Tensor) -> Tensor:
        shard, entry = self.weight, registry.tables[self]
        entry.was_called = True
        rows, _ = look_up(
            shard,
            self.mesh,
            ids,
            legal_ids=range(self.num_embeddings),
            pick=lambda asked: embedding(asked, shard, sparse=True),
            step=Step.EMBEDDING,
            identity=entry.identity(),
            fingerprint=fingerprint_of(shard) if self._is_new else 0,
        )
        self._is_new = False
        return rows

    def as_dtensor(self, shard: Tensor) -> DTensor:
        """A tensor of the shape of `weight`, such as an optimizer's state, as this rank's part of a whole. No copy."""
        if isinstance(shard, DTensor) and shard.placements == (Shard(0),):  # As in an optimizer's state dict.
            shard = shard.to_local()
        if shard.shape != self.weight.shape:
            raise ValueError(f"shard must have the shape of weight, {list(self.weight.shape)}, not {list(shard.shape)}")
        return as_whole(shard, self.num_embeddings, self.mesh)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, ranks={self.mesh.size()}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.as_dtensor(self.weight if keep_vars else self.weight.detach())

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        key, shape = f"{prefix}weight", [self.num_embeddings, self.embedding_dim]
        if isinstance(table := state_dict.get(key), Tensor):
            if list(table.shape) != shape:
                raise RuntimeError(f"size mismatch for {key}: the whole table is {shape}, not {list(table.shape)}")
            state_dict[key] = own_part(table, self.mesh)
            self._is_new = False
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _note_key(parent: torch.nn.Module, key: str, child: torch.nn.Module | None) -> None:
    """Called whenever a module becomes the child of another. Each table inside it learns its path from the parent."""
    for path, table in child.named_modules(prefix=key) if child is not None else ():
        # After its first call a table keeps its identity, even if one rank alone puts it into another module.
        if isinstance(table, ShardedEmbedding) and not registry.tables[table].was_called and path not in table._keys:
            table._keys = tuple(sorted((*table._keys, path)))
            table._register()


@functools.cache
def _install_hooks() -> None:
    """Once, so that a process without a table is left as it is."""
    register_module_module_registration_hook(_note_key)
    optimizers.install()
    guards.install()
