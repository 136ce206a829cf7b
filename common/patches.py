"""Finds changes that a script has made to the model in its own process, which new processes would not see."""

import ast
import inspect
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from common.errors import InputError

_PACKAGES = ("common", "torch_impl", "jax_impl")
_WATCHED = (
    *(f"{backend}_impl.{name}" for backend in ("torch", "jax") for name in ("model", "loss", "optimizer")),
    "common.model.parameters",
    "common.model.rope",
)


def is_ours(value: Any) -> bool:
    """A wrapper may copy the module's name from what it wraps, but it keeps its own globals."""
    module = value.__globals__["__name__"] if inspect.isfunction(value) else getattr(value, "__module__", "")
    return str(module).partition(".")[0] in _PACKAGES


def patched_names() -> list[str]:
    """The functions, classes, methods and constants of the model and the loss that are not what their source says."""
    modules = [module for name in _WATCHED if (module := sys.modules.get(name))]
    trees = [ast.parse(Path(str(module.__file__)).read_bytes()) for module in modules]
    return [name for module, tree in zip(modules, trees, strict=True) for name in _patched(module, tree.body)]


def refuse_patches(plugins: Sequence[str]) -> None:
    """Call it before starting ranks that do not run this script. With plugins, the changes are taken for theirs."""
    if not plugins and (names := patched_names()):
        raise InputError(
            f"this script has changed {names[0]}, but the ranks are new processes and would run the stock model; "
            "move the change into a file, and name that in run.plugins"
        )


def _patched(owner: Any, body: list[ast.stmt]) -> Iterator[str]:
    for node in body:
        if isinstance(node, ast.ClassDef) or (isinstance(node, ast.FunctionDef) and not node.decorator_list):
            value = getattr(owner, node.name, None)
            if not is_ours(value):
                yield f"{owner.__name__}.{node.name}"
            elif isinstance(node, ast.ClassDef):
                yield from _patched(value, node.body)
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
            name = ast.unparse(node.targets[0])
            if getattr(owner, name, None) != node.value.value:
                yield f"{owner.__name__}.{name}"
