"""Prints the public functions, classes and flags of the tkernels that it imports. Each release has a file of them."""

import dataclasses
import importlib
import inspect
import json

import typer

MODULES = (
    "",
    ".shapes",
    ".shapes.infermeta",
    ".paddle",
    ".onnx",
    ".popart",
    ".autotune",
    ".testing",
    ".language",
    ".distributed",
    ".triton",
)


def parameters_of(function):
    def describe(parameter):
        default = None if parameter.default is parameter.empty else repr(parameter.default)
        return [parameter.name, parameter.kind.name, default]

    return list(map(describe, inspect.signature(function).parameters.values()))


def public_api(modules=MODULES):
    from tkernels.cli import build_app

    api = {}
    for suffix in modules:
        module = importlib.import_module(f"tkernels{suffix}")
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        for name in getattr(module, "__all__", [name for name in own if name[0] != "_"]):
            value = getattr(getattr(module, name), "fn", getattr(module, name))  # Under `triton.jit`.
            has_parameters = callable(value) and not (isinstance(value, type) and issubclass(value, (Exception, str)))
            api[f"{module.__name__}.{name}"] = parameters_of(value) if has_parameters else []
            if isinstance(value, type):
                fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
                api |= {f"{module.__name__}.{name}.{each}": [] for each in (*fields, *vars(value)) if each[0] != "_"}
    for name, command in typer.main.get_command(build_app()).commands.items():
        api |= {f"tkernels {name} {flag}": [] for parameter in command.params for flag in parameter.opts}
    return api


if __name__ == "__main__":
    print(
        "{\n"
        + ",\n".join(
            f" {json.dumps(name)}: {json.dumps(value)}" for name, value in public_api((*MODULES, ".pyg")).items()
        )
        + "\n}"
    )
