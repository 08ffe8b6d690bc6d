"""Programs depend on every line of `fixtures/public_names.txt`.

After adding a name or an argument, run this file as a script to rewrite the list. Its diff must
show only additions: a name, argument or default that is lost or changed is a broken promise.
"""

import importlib
import inspect
from pathlib import Path

import typer

from flatout.cli import app

LIST = Path(__file__).parent / "fixtures" / "public_names.txt"
MODULES = [
    "flatout",
    "flatout.bench",
    "flatout.compat.decomposition",
    "flatout.compat.fista",
    "flatout.compat.fista.utils",
    "flatout.compat.heavyball",
    "flatout.compat.tt_embeddings_ops",
    "flatout.embedding",
    "flatout.ops",
    "flatout.optim",
    "flatout.optim.rules",
    "flatout.padding",
    "flatout.sparse_coding",
]
LAZY = {"flatout.sparse_coding": ["DictionaryLearning", "SparseCoder"]}


def signature(function):
    """Names, kinds and defaults. Annotations print differently in each version of Python."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if inspect.isfunction(default):
            default = default.__name__
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def is_ours(owner):
    return owner.__module__.startswith("flatout")


def describe(name, value):
    if inspect.isroutine(value):
        yield name + signature(value)
    elif not inspect.isclass(value):
        yield name
    else:
        defines_init = any("__init__" in vars(base) for base in value.__mro__ if is_ours(base))
        yield name + (signature(value) if defines_init else "")
        members = {member for base in value.__mro__ if is_ours(base) for member in vars(base)}
        for member in sorted(members):
            # scikit-learn adds `set_*_request` methods, which vary with its version.
            if not member.startswith("_") and not member.endswith("_request"):
                yield from describe(f"{name}.{member}", getattr(value, member, None))


def commands(path, command):
    for parameter in command.params:
        yield f"{path} {' '.join(parameter.opts)}"
    for name, child in getattr(command, "commands", {}).items():
        yield f"{path} {name}"
        yield from commands(f"{path} {name}", child)


def public_names():
    for path in MODULES:
        module = importlib.import_module(path)
        for name in sorted([*module.__all__, *LAZY.get(path, [])]):
            yield from describe(f"{path}.{name}", getattr(module, name))
    yield from commands("$ flatout", typer.main.get_command(app))


def test_public_names_and_signatures_are_as_listed():
    assert list(public_names()) == LIST.read_text().splitlines()


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in public_names()))
