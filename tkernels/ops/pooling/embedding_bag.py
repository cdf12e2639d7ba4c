"""`torch.nn.functional.embedding_bag`, on the bag kernel."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tkernels import bridge, shapes
from tkernels.bridge import Declined, LeftToTorch, check_flags, current_backend, integer, needs_gradient
from tkernels.bridge.gradients import Gradient, joined_to_graph
from tkernels.core.arguments import tensors_in
from tkernels.core.context import call_nested, current_context
from tkernels.core.dispatch import NOT_FOR_TORCH
from tkernels.core.inference import listed
from tkernels.core.keys import Key, dtype_named
from tkernels.core.private import torch_internals
from tkernels.core.routing import LAUNCH_BOUND, TRIVIAL_BYTES
from tkernels.core.space import Config
from tkernels.ops import sweeps
from tkernels.ops.pooling import bag_kernel, gradients, random_bags
from tkernels.ops.pooling import offsets as bag_offsets
from tkernels.ops.pooling.bag_kernel import Bags
from tkernels.ops.pooling.in_torch import MODES
from tkernels.ops.random_inputs import Draw
from tkernels.shapes import TensorMeta

_torchs_embedding_bag = torch.nn.functional.embedding_bag


class Lookup(NamedTuple):
    """The op's arguments. `index` and `offsets` are vectors of one dtype, and `padding` is a row."""

    table: Tensor
    index: Tensor  # type: ignore[assignment]
    offsets: Tensor
    mode: str
    weights: Tensor | None = None
    has_last_offset: bool = False
    padding: int | None = None

    @property
    def bags(self) -> int:
        return self.offsets.shape[0] - int(self.has_last_offset)

    def closed_offsets(self) -> Tensor:
        if self.has_last_offset:
            return self.offsets
        return torch.nn.functional.pad(self.offsets, (0, 1), value=self.index.shape[0])

    def bag_sizes(self) -> Tensor:
        """Padding does not count."""
        offsets = self.closed_offsets()
        if self.padding is not None:
            counted = torch.nn.functional.pad((self.index != self.padding).cumsum(0, dtype=offsets.dtype), (1, 0))
            offsets = call_nested(counted.index_select, 0, offsets)
        return offsets[1:] - offsets[:-1]


def _meta(*args: Any) -> Any:
    """The result, and for `max` the row that each element comes from, or -1."""
    table, index, offsets, mode, weights, has_last_offset, padding = args
    options = {"per_sample_weights": weights, "include_last_offset": has_last_offset, "padding_idx": padding}
    result = shapes.embedding_bag(index, table, offsets, mode=mode, **options)
    return (result, TensorMeta(result.shape, index.dtype)) if mode == "max" else result


def _made_safe(index: Tensor, offsets: Tensor, weights: Any, has_last_offset: bool) -> tuple[Tensor, Any, bool]:
    """The index, the weights and the flag to give torch, which trusts its offsets and wants every index in a bag.

    Indices that lie in no bag are cut off. If that would need a wait, the flag is dropped, and they get a spare bag.
    """
    used = bag_offsets.check(offsets, index.shape[0], error=RuntimeError)
    if offsets.shape[0] <= int(has_last_offset):
        used = slice(0)
    elif used is None or not has_last_offset or used.stop == index.shape[0]:
        return index, weights, has_last_offset and used is not None
    is_cut_alike = isinstance(weights, Tensor) and weights.shape == index.shape
    return index[: used.stop], weights[: used.stop] if is_cut_alike else weights, has_last_offset


def _reference(*args: Any) -> Any:
    table, index, offsets, mode, weights, has_last_offset, padding = lookup = Lookup(*args)
    index, weights, is_closed = _made_safe(index, offsets, weights, has_last_offset)
    result, _, _, rows = torch.embedding_bag(
        table, index, offsets, False, MODES[mode], False, weights, is_closed, padding
    )
    result = result if is_closed == has_last_offset else result[:-1].clone()
    return (result, torch.where(lookup.bag_sizes()[:, None] > 0, rows[: lookup.bags], -1)) if mode == "max" else result


def _key(*args: Any) -> Key:
    lookup = Lookup(*args)
    return random_bags.key_of([lookup.table], lookup.index.shape[0], lookup.bags, lookup.mode, lookup.weights)


def _inputs(key: Key, device: torch.device, seed: int) -> Lookup:
    table, index, offsets, mode, weights = random_bags.bags_for(key, Draw(device, seed), dtype_named(key["dtype"]))
    return Lookup(table, index, offsets[:-1], mode, weights)


def _bytes_moved(*args: Any) -> int:
    table, index, offsets, mode, weights, *_ = lookup = Lookup(*args)
    written = lookup.bags * table.shape[1] * (table.itemsize + index.itemsize * (mode == "max"))
    return random_bags.bytes_read(table, index, offsets, weights) + written


def _launch(
    config: Config,
    out: Any,
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    mode: str,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: int | None,
) -> None:
    out, winners = out if mode == "max" else (out, None)
    bags, reduce = [Bags(table, index, offsets)], "first_max" if mode == "max" else mode
    bag_kernel.launch_bags(
        config, out, bags, reduce, weights=weights, winners=winners, padding=padding, starts_at_zero=True
    )


def _padding_row(padding_idx: int | None, table: Tensor) -> int | None:
    return None if padding_idx is None else padding_idx + table.shape[0] * (padding_idx < 0)


def _aten_lookup(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> Lookup:
    if indices.ndim != 1 or indices.dtype != offsets.dtype:
        raise Declined("the indices are not a vector of the offsets' dtype")
    padding = None if padding_idx < 0 else padding_idx
    return Lookup(weight, indices, offsets, list(MODES)[mode], per_sample_weights, include_last_offset, padding)


def _as_aten(function: Any, *args: Any) -> Any:
    table, index, offsets, mode, weights, has_last_offset, _ = args
    return function(table, index, offsets, False, MODES[mode], False, weights, has_last_offset)[0]


def _takes_torchs_fast_sum(lookup: Lookup) -> bool:
    """Whether torch's CPU kernel would add these rows up without working out the bag of each index."""
    table, weights = lookup.table, lookup.weights
    is_dense = table.stride(1) == 1 and (weights is None or weights.stride(0) == 1)
    return lookup.mode == "sum" and lookup.padding is None and table.dtype != torch.float64 and is_dense


def _aten_outputs(lookup: Lookup, *, for_training: bool) -> tuple[Tensor, ...]:
    """The result, each index's bag, each bag's size and the rows of the maxima, as torch's kernel gives them.

    Its kernels for a CPU and a GPU differ in what they leave empty or zero.
    """
    result, *winners = listed(embedding_bag_op.serve(*lookup))
    index, offsets, is_cpu = lookup.index, lookup.offsets, lookup.table.is_cpu
    if is_cpu and _takes_torchs_fast_sum(lookup):
        bags = index.new_empty(0)
    else:
        places = torch.arange(index.shape[0], dtype=index.dtype, device=index.device)
        is_narrow = index.dtype == torch.int32
        bags = call_nested(
            lambda: torch.searchsorted(offsets[1:].contiguous(), places, right=True, out_int32=is_narrow)
        )
    if is_cpu and lookup.mode == "sum":
        sizes = offsets.new_zeros(lookup.bags if for_training else offsets.shape[0])
    elif not is_cpu and lookup.has_last_offset:
        sizes = torch.nn.functional.pad(lookup.bag_sizes(), (0, 1))
    else:
        sizes = lookup.bag_sizes()
    if is_cpu:
        return result, bags, sizes, winners[0].clamp(min=0) if winners else sizes.clone()
    return result, bags, sizes, winners[0] if winners else sizes.new_empty(0)


def _aten_embedding_bag(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    lookup = _aten_lookup(*args, **kwargs)
    if current_backend() == "auto" and _bytes_moved(*lookup) < TRIVIAL_BYTES:
        embedding_bag_op.kernels.decline(lookup, LAUNCH_BOUND)
    return _aten_outputs(lookup, for_training=False)


def _aten_embedding_bag_for_training(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    lookup = _aten_lookup(*args, **kwargs)
    if current_backend() != "triton":
        embedding_bag_op.kernels.decline(
            lookup, "what torch's backward needs would take more launches than torch's one"
        )
    if torch_internals.has_saved_tensor_hooks():
        raise Declined("a checkpoint may recompute the call with torch's kernel, whose saved outputs differ")
    outputs = _aten_outputs(lookup, for_training=True)
    is_whole = lookup.closed_offsets()[-1] == len(lookup.index)
    try:  # torch's backward would give a gradient to the indices past it.
        torch_internals.assert_on_device(is_whole, "the last offset must be the number of indices")
    except RuntimeError as error:
        error.add_note(NOT_FOR_TORCH)
        raise
    return outputs


def _save(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    table, index, offsets, ctx.mode, weights, *ctx.ends, winners, ctx.scale_grad_by_freq, ctx.sparse = inputs
    ctx.rows = table.shape[0]
    ctx.save_for_backward(table if ctx.needs_input_grad[4] else None, index, offsets, weights, winners)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    table, index, offsets, weights, winners = ctx.saved_tensors
    lookup = Lookup(table, index, offsets, ctx.mode, weights, *ctx.ends)
    places = gradients.places_of(index, lookup.closed_offsets(), lookup.padding)
    of_table = of_weights = None
    if ctx.needs_input_grad[0] and (ctx.sparse or ctx.scale_grad_by_freq):
        options = (ctx.rows, ctx.scale_grad_by_freq, MODES[ctx.mode], ctx.sparse, weights, lookup.padding)
        bags = places.bags.to(index.dtype)
        of_table = torch_internals.bag_backward(grad, index, offsets, bags, lookup.bag_sizes(), *options)
    elif ctx.needs_input_grad[0] and winners is not None:
        of_table = gradients.of_maxima(grad, winners, ctx.rows)
    elif ctx.needs_input_grad[0]:
        shares = gradients.mean_weights(places, lookup.bag_sizes(), grad.dtype) if ctx.mode == "mean" else weights
        of_table = gradients.of_sums(grad, places, ctx.rows, shares)
    if ctx.needs_input_grad[4]:
        of_weights = gradients.of_weights(grad, table, places, offsets)
    return of_table, None, None, None, of_weights


_GRADIENT = Gradient(_backward, _save)


class _Call(NamedTuple):
    """The arguments of `embedding_bag`."""

    input: Tensor
    weight: Tensor
    offsets: Tensor | None = None
    max_norm: float | None = None
    norm_type: float = 2
    scale_grad_by_freq: bool = False
    mode: str = "mean"
    sparse: bool = False
    per_sample_weights: Tensor | None = None
    include_last_offset: bool = False
    padding_idx: int | None = None

    def checked(self) -> Lookup:
        check_flags(self.scale_grad_by_freq, self.sparse)
        check_flags(self.include_last_offset)
        index, offsets, weights, has_last_offset = self.input, self.offsets, self.per_sample_weights, False
        if any(tensor.is_nested or tensor.layout is not torch.strided for tensor in tensors_in(self)):
            raise Declined("a tensor is sparse or nested")
        padding_idx = None if self.padding_idx is None else integer(self.padding_idx)
        shapes.embedding_bag(*self._replace(padding_idx=padding_idx))
        if offsets is None:
            offsets = torch.arange(0, index.numel(), index.shape[1], dtype=index.dtype, device=index.device)
            index, weights = index.reshape(-1), None if weights is None else weights.reshape(-1)
        else:
            has_last_offset = self.include_last_offset
        if index.dtype != offsets.dtype:
            index, offsets = index.long(), offsets.long()
        padding = _padding_row(padding_idx, self.weight)
        return Lookup(self.weight, index, offsets, self.mode, weights, has_last_offset, padding)

    def run(self, lookup: Lookup, route: Callable[..., Any]) -> Tensor:
        """The result from the kernels or from the reference, with one autograd node for both."""
        if self.max_norm is not None and not current_context().explains:
            rows = lookup.index.contiguous()
            call_nested(torch.embedding_renorm_, self.weight.detach(), rows, self.max_norm, self.norm_type)
        with torch.no_grad():
            outputs: list[Tensor] = [*listed(route(*lookup))]
        winners = outputs[1] if self.mode == "max" else None
        return joined_to_graph(outputs[0], _GRADIENT, (*lookup, winners, self.scale_grad_by_freq, self.sparse))

    def is_torchs_alone(self) -> bool:
        """Whether the call gets torch's autograd node on every route."""
        is_plain = all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in tensors_in(self))
        has_bags = self.offsets is None or self.offsets.shape[0] > int(self.include_last_offset)
        return not (is_plain and has_bags and self.input.numel() and self.weight.numel())


def _checked_by_torch(*args: Any, **kwargs: Any) -> Tensor:
    """torch's own function, which may read and write out of bounds by its offsets unless they are made safe."""
    call = _Call(*args, **kwargs)
    index, offsets, has_last_offset = call.input, call.offsets, call.include_last_offset
    if not (isinstance(offsets, Tensor) and isinstance(index, Tensor) and offsets.ndim == index.ndim == 1):
        return _torchs_embedding_bag(*call)
    index, weights, is_closed = _made_safe(index, offsets, call.per_sample_weights, has_last_offset)
    result = _torchs_embedding_bag(index, *call[1:8], weights, is_closed, call.padding_idx)
    return result if is_closed == has_last_offset else result[:-1].clone()


def _with_our_node(*args: Any, **kwargs: Any) -> Tensor:
    lookup = None
    with suppress(Exception):  # torch will say what is wrong.
        call = _Call(*args, **kwargs)
        lookup = call.checked() if needs_gradient(call) and not call.is_torchs_alone() else None
    return _checked_by_torch(*args, **kwargs) if lookup is None else call.run(lookup, embedding_bag_op.run_reference)


def _on_torch(*args: Any, **kwargs: Any) -> Tensor:
    # What torch's node saves depends on its kernel, and a checkpoint may recompute this call on ours.
    is_checkpointed = torch_internals.has_saved_tensor_hooks() and not torch_internals.is_under_func_or_forward_ad()
    is_ours = is_checkpointed or gradients.is_ours(args[1] if len(args) > 1 else kwargs.get("weight"))
    return (_with_our_node if is_ours else _checked_by_torch)(*args, **kwargs)


@bridge.drop_in(_on_torch)
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """As `torch.nn.functional.embedding_bag`."""
    call = _Call(**locals())
    lookup = call.checked()
    if not (lookup.bags and input.numel() and weight.numel()):
        raise LeftToTorch("there is nothing to gather")
    # Rescaling twice can round differently, so a call that may yet go to torch must not begin with it.
    if max_norm is not None and current_backend() != "triton":
        embedding_bag_op.kernels.decline(lookup, "with max_norm, torch's rescaling of the rows is most of the work")
    return call.run(lookup, embedding_bag_op.serve)


def _swept(n: int, draw: Draw) -> tuple[Tensor, ...]:
    index, offsets = random_bags.bags(draw, n, 10, n)
    return index, random_bags.whole_numbers(draw, (n, 32), torch.float32), offsets[:-1]


embedding_bag_op = bridge.declare_built_in(
    _launch,
    bridge.Declaration(
        name="embedding_bag",
        fusable=True,
        meta=_meta,
        reference=_reference,
        space=bag_kernel.SPACE,
        default=bag_kernel.default_config,
        key=_key,
        inputs=_inputs,
        bytes_moved=_bytes_moved,
        rtol=random_bags.RTOL,
        examples=[random_bags.example("bfloat16", "sum", rows=2**18, bags=2**15, picks=2**18, width=128)],
        sweep=sweeps.by_size(embedding_bag, "means of 1..10 rows of 32 float32", 128, _swept),
    ),
)
embedding_bag_op.serves(
    _aten_embedding_bag,
    aten=["_embedding_bag_forward_only"],
    checked_as=_as_aten,
)
embedding_bag_op.serves(
    _aten_embedding_bag_for_training,
    aten=["_embedding_bag"],
    checked_as=_as_aten,
)
embedding_bag_op.serves(
    embedding_bag,
    when_compiling=_checked_by_torch,
    checked_as=lambda function, table, index, offsets, mode, *_: function(index, table, offsets, mode=mode),
)
