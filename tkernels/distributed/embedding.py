"""`ShardedEmbedding`, an embedding whose rows are sharded over the ranks.

Its weight is a plain tensor, because its gradient is sparse and a `DTensor` cannot be. But torch takes a plain
parameter to be equal on all ranks. So the first table of a process installs the hooks of `optimizers.py` and
`guards.py`, which correct that.
"""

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

    A call is a collective, like a call of `gather_rows`. `weight` holds this rank's rows as a plain tensor. Its sparse
    gradient is already the sum over the ranks, so keep the module outside DDP.

    `state_dict()["weight"]` is the whole table as a `DTensor`. `load_state_dict` takes that, or the whole table as a
    plain tensor.
    """

    # The paths under which other modules hold this one. They are kept here, and not only in the registry, so that
    # copies and pickles have them.
    _keys: tuple[str, ...] = ()
    # True until the rows are loaded, or until a lookup has checked that they differ from the other ranks' rows.
    _is_new = False

    def __init__(
        self, num_embeddings: int, embedding_dim: int, mesh: DeviceMesh, *, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        check_mesh(mesh)
        if min(num_embeddings, embedding_dim) < 0:
            raise ValueError(f"a table cannot have the shape [{num_embeddings}, {embedding_dim}]")
        self.num_embeddings = num_embeddings
        self.embedding_dim = embedding_dim
        self.mesh = mesh

        shard_shape = (len(own_rows(num_embeddings, mesh)), embedding_dim)
        device = "meta" if torch.get_default_device().type == "meta" else mesh.device_type
        self.weight = torch.nn.Parameter(torch.empty(shard_shape, dtype=dtype, device=device))
        self._is_new = True
        self.reset_parameters()
        self._register()

    def reset_parameters(self) -> None:
        """Draw the rows from N(0, 1). Ranks that share a seed get different rows, and their generators stay in step."""
        if self.weight.is_meta:
            return
        # Each rank takes just one number from the global generator, whatever the size of its shard.
        seed = int(torch.randint(2**62, (), device="cpu")) + self.mesh.get_local_rank()
        generator = torch.Generator(self.weight.device).manual_seed(seed)
        self.weight.detach().normal_(generator=generator)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, ranks={self.mesh.size()}"

    # The lookup

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, ids: Tensor) -> Tensor:
        if isinstance(self.weight, DTensor) or torch_internals.is_flattened_by_fsdp(self.weight):
            raise RuntimeError(_SHARDED_TWICE)
        try:
            return self._look_up(ids)
        except OrderError:
            # The ranks may be at the same table after all, but number it differently because only some of them once
            # made and dropped another. Every rank gets this error, so all of them renumber and try again together.
            registry.renumber(registry.tables[self].family)
        return self._look_up(ids)

    def _look_up(self, ids: Tensor) -> Tensor:
        shard = self.weight
        registration = registry.tables[self]
        registration.was_called = True
        rows, _ = look_up(
            shard,
            self.mesh,
            ids,
            legal_ids=range(self.num_embeddings),
            pick=lambda own_ids: embedding(own_ids, shard, sparse=True),
            step=Step.EMBEDDING,
            identity=registration.identity(),
            fingerprint=fingerprint_of(shard) if self._is_new else 0,
        )
        self._is_new = False
        return rows

    # Checkpoints

    def as_dtensor(self, shard: Tensor) -> DTensor:
        """Wrap a tensor that is sharded as `weight` is, such as an optimizer's state, in a `DTensor`. No copy."""
        if isinstance(shard, DTensor) and shard.placements == (Shard(0),):  # An optimizer's state dict holds these.
            shard = shard.to_local()
        if shard.shape != self.weight.shape:
            raise ValueError(f"shard must have the shape of weight, {list(self.weight.shape)}, not {list(shard.shape)}")
        return as_whole(shard, self.num_embeddings, self.mesh)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        shard = self.weight if keep_vars else self.weight.detach()
        destination[f"{prefix}weight"] = self.as_dtensor(shard)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        key = f"{prefix}weight"
        table = state_dict.get(key)
        if isinstance(table, Tensor):
            shape = [self.num_embeddings, self.embedding_dim]
            if list(table.shape) != shape:
                raise RuntimeError(f"size mismatch for {key}: the whole table is {shape}, not {list(table.shape)}")
            state_dict[key] = own_part(table, self.mesh)
            self._is_new = False
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    # The registry

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy or an unpickled module never runs `__init__`, so it is registered here."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._register()

    def _register(self) -> None:
        ranks = ranks_of(self.mesh) if dist.is_initialized() else ()  # A pickle may be read without a process group.
        family = registry.Family(ranks, rows=self.num_embeddings, width=self.embedding_dim, keys=self._keys)
        registry.add(self, self.mesh, family)
        _install_hooks()

    # FSDP is refused at the moment when it replaces or removes the weight. The first call would be too late, because
    # FSDP would by then have gathered shards of unequal sizes.

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, DTensor):
            raise RuntimeError(_SHARDED_TWICE)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name == "weight" and torch_internals.is_inside_fsdp(self):
            raise RuntimeError(_SHARDED_TWICE)
        super().__delattr__(name)


@functools.cache
def _install_hooks() -> None:
    """The first table does this, and not the import, so that a process without a table is left as it is."""
    register_module_module_registration_hook(_note_paths)
    optimizers.install()
    guards.install()


def _note_paths(parent: torch.nn.Module, key: str, child: torch.nn.Module | None) -> None:
    """torch calls this whenever a module becomes a child. Each table inside `child` learns its path from `parent`."""
    if child is None:
        return
    for path, module in child.named_modules(prefix=key):
        if not isinstance(module, ShardedEmbedding):
            continue
        # After its first call a table keeps its identity, even if only one rank then puts it into another module.
        if not registry.tables[module].was_called and path not in module._keys:
            module._keys = tuple(sorted((*module._keys, path)))
            module._register()
