"""The keys that are worth tuning: those that a call can have, within limits. People write and edit keys by hand."""

from contextlib import suppress

import torch

from tkernels.bridge.op import Op
from tkernels.core import keys
from tkernels.core.context import context_with
from tkernels.core.keys import Key

LARGEST_SIZE = 2**40
# These fields count tensors, each of which costs time and memory however small it is.
MOST_TENSORS = {"pieces": 2**16, "columns": 2**16}
# No power of two, so that it shows whether an op rounds a size.
_PROBE_SIZE = 37


def _check_limits(op: Op, key: Key) -> None:
    for name, value in key.items():
        limit = MOST_TENSORS.get(name, LARGEST_SIZE) if op.is_built_in else LARGEST_SIZE
        if type(value) is int and (value > limit or (op.is_built_in and value < 0)):
            raise ValueError(f"the key's {name} is {value}, but must lie between 0 and {limit:,}")


def _is_plainly_reachable(op: Op, key: Key) -> bool:
    examples = [example for example in op.examples if isinstance(example, dict)]
    if examples and all(example.keys() != key.keys() for example in examples):
        return False
    return all(
        value == keys.bucket(value) and not any(isinstance(example.get(name), str) for example in examples)
        if isinstance(value, int)
        else any(example.get(name) == value for example in examples)
        for name, value in key.items()
    )


def _key_of_inputs(op: Op, key: Key) -> Key:
    try:
        with context_with(is_nested=True), torch.random.fork_rng(devices=[]):
            return op.key(*op.inputs(key, torch.device("cpu"), 0))
    except KeyError as error:
        if error.args and error.args[0] not in key.values():
            raise ValueError(f"the key has no field {error}") from None
        raise


def _check_words(op: Op, key: Key, found: Key) -> None:
    # A size of 1 hides a layout, so a word that was not found gets a second chance with room in every size.
    roomy = found
    with suppress(Exception):
        roomy = _key_of_inputs(op, {name: 8 if type(value) is int else value for name, value in key.items()})
    for name, value in key.items():
        if isinstance(value, str) and value not in (found[name], roomy[name]):
            raise ValueError(f"no call has the {name} {value!r}; inputs made for this key have {found[name]!r}")


def reachable(op: Op, key: Key) -> Key:
    """`key` with its sizes rounded as calls round them, or a ValueError that names the field that no call can have.

    The op is asked: it makes small inputs for the key, and says which key those have.
    """
    keys.check_key(key)
    _check_limits(op, key)
    if _is_plainly_reachable(op, key):
        return key
    example = next((example for example in op.examples if isinstance(example, dict)), {})
    for name, value in key.items():
        if name in example and isinstance(value, str) != isinstance(example[name], str):
            raise ValueError(f"the key's {name} is {value!r}, but must be like {example[name]!r}")
    sizes = {name: value for name, value in key.items() if type(value) is int}
    small = key | {name: min(size, _PROBE_SIZE) for name, size in sizes.items()}
    try:
        found = _key_of_inputs(op, small)
    except Exception:
        if op.is_built_in or (example and example.keys() - key.keys()):
            raise
        return key  # A user's op may take no inputs this small.
    for name in key.keys() ^ found.keys():
        raise ValueError(f"the key has {'an unknown field' if name in key else 'no field'} {name!r}")
    if op.is_built_in:  # A user's `inputs` may ignore a layout that real calls do have.
        _check_words(op, key, found)
    rounded = [name for name in sizes if found[name] == keys.bucket(int(found[name]))]
    return key | {name: keys.bucket(sizes[name]) for name in rounded}
