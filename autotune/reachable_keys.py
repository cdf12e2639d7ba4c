"""Checks that a key is one that a call can have, before time is spent on tuning it.

People write and edit keys by hand. An entry under a key with a typo, or with a size that is not rounded, is never used.
"""

from contextlib import suppress

import torch

from tkernels.bridge.op import Op
from tkernels.core import keys
from tkernels.core.context import context_with
from tkernels.core.keys import Key

LARGEST_SIZE = 2**40
# These fields count tensors, each of which costs time and memory however small it is.
MOST_TENSORS = {"pieces": 2**16, "columns": 2**16}
# This is no power of two, so it shows whether an op rounds a size.
_PROBE_SIZE = 37
# Inputs with this size everywhere are large enough to have any layout.
_ROOMY_SIZE = 8


def reachable(op: Op, key: Key) -> Key:
    """Return `key` with its sizes rounded as calls round them. If no call can have it, raise and name the field.

    Only the op knows its keys. So it is asked to make small inputs for the key, and then to give the key of those.
    """
    keys.check_key(key)
    _check_limits(op, key)
    examples = [example for example in op.examples if isinstance(example, dict)]
    if _resembles_examples(key, examples):
        return key

    example = examples[0] if examples else {}
    _check_types(key, example)

    sizes = {name: value for name, value in key.items() if type(value) is int}
    small_sizes = {name: min(size, _PROBE_SIZE) for name, size in sizes.items()}
    try:
        probed = _key_of_inputs(op, key | small_sizes)
    except Exception:
        lacks_a_field = any(name not in key for name in example)
        if op.is_built_in or lacks_a_field:
            raise
        return key  # A user's op may be unable to take inputs this small.

    _check_fields(key, probed)
    if op.is_built_in:  # A user's `inputs` may ignore a layout that real calls do have.
        _check_strings(op, key, probed)

    rounded = dict(key)
    for name, size in sizes.items():
        op_rounds_it = probed[name] == keys.bucket(int(probed[name]))
        if op_rounds_it:
            rounded[name] = keys.bucket(size)
    return rounded


def _check_limits(op: Op, key: Key) -> None:
    for name, value in key.items():
        if type(value) is not int:
            continue
        limit = MOST_TENSORS.get(name, LARGEST_SIZE) if op.is_built_in else LARGEST_SIZE
        if value > limit or (op.is_built_in and value < 0):
            raise ValueError(f"the key's {name} is {value}, but must lie between 0 and {limit:,}")


def _resembles_examples(key: Key, examples: list[Key]) -> bool:
    """A quick test that needs no inputs: the key has an example's fields, rounded sizes, and the examples' strings."""
    if examples and all(example.keys() != key.keys() for example in examples):
        return False

    for name, value in key.items():
        example_values = [example.get(name) for example in examples]
        if isinstance(value, int):
            if value != keys.bucket(value) or any(isinstance(each, str) for each in example_values):
                return False
        elif value not in example_values:
            return False
    return True


def _check_types(key: Key, example: Key) -> None:
    for name, value in key.items():
        if name in example and isinstance(value, str) != isinstance(example[name], str):
            raise ValueError(f"the key's {name} is {value!r}, but must be like {example[name]!r}")


def _key_of_inputs(op: Op, key: Key) -> Key:
    try:
        with context_with(is_nested=True), torch.random.fork_rng(devices=[]):
            return op.key(*op.inputs(key, torch.device("cpu"), 0))
    except KeyError as error:
        # An op may also look up one of the key's values, and a KeyError for that is no missing field.
        if error.args and error.args[0] not in key.values():
            raise ValueError(f"the key has no field {error}") from None
        raise


def _check_fields(key: Key, probed: Key) -> None:
    for name in key:
        if name not in probed:
            raise ValueError(f"the key has an unknown field {name!r}")
    for name in probed:
        if name not in key:
            raise ValueError(f"the key has no field {name!r}")


def _check_strings(op: Op, key: Key, probed: Key) -> None:
    # A size of 1 can hide a layout. So a string that the probe did not give back gets a second try with larger sizes.
    roomy_sizes = {name: _ROOMY_SIZE for name, value in key.items() if type(value) is int}
    probed_again = probed
    with suppress(Exception):
        probed_again = _key_of_inputs(op, key | roomy_sizes)

    for name, value in key.items():
        if isinstance(value, str) and value not in (probed[name], probed_again[name]):
            raise ValueError(f"no call has the {name} {value!r}; inputs made for this key have {probed[name]!r}")
