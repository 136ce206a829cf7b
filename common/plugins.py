"""`run.plugins`: a researcher's own files, which change the model or the loss. See docs/extending.md.

A plugin defines functions with the names in `HOOKS`. Each is given what Twinring would use, and returns what to use
in its place. Plugins are imported only when the user names them: never on a checkpoint's word.
"""

import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from common.errors import InputError
from common.files import user_path
from common.patches import is_ours, patched_names

T = TypeVar("T")

MODEL_HOOKS = ("layer_kinds", "block_parameters", "torch_block", "jax_block")
HOOKS = (*MODEL_HOOKS, "torch_loss_terms", "jax_loss_terms")


@dataclass(frozen=True)
class Plugin:
    """What a checkpoint records of one."""

    name: str
    sha256: str
    only_loss: bool  # the weights then mean the same without it


_plugins: list[Plugin] = []
_hooks: dict[str, list[Callable[..., Any]]] = {name: [] for name in HOOKS}


def load_plugins(sources: Sequence[str], backend: str | None = None) -> None:
    """From now on these apply, in this order, and no others."""
    _plugins.clear()
    for functions in _hooks.values():
        functions.clear()
    for source in sources:
        if any(plugin.name == plugin_name(source) for plugin in _plugins):
            raise InputError(f"run.plugins has two plugins named {plugin_name(source)}; drop or rename one")
        module = _import(source)
        found = _hooks_in(module, source, backend)
        for name, function in found.items():
            _hooks[name].append(function)
        code = Path(module.__file__).read_bytes() if module.__file__ else b""
        only_loss = bool(found) and not found.keys() & set(MODEL_HOOKS) and not patched_names()
        _plugins.append(Plugin(plugin_name(source), hashlib.sha256(code).hexdigest(), only_loss))


def loaded_plugins() -> list[Plugin]:
    return list(_plugins)


def through_plugins(hook: str, value: T, *context: Any) -> T:
    for function in _hooks[hook]:
        value = function(value, *context)
        if value is None:
            raise InputError(f"the plugin's {hook} returned nothing; return what it was given, with your changes")
    return value


def with_plugin_terms(backend: str, terms: dict[str, T], logits: Any, targets: Any) -> dict[str, T]:
    """Each term becomes a column of metrics.csv, and is weighted by token."""
    changed: dict[str, Any] = through_plugins(f"{backend}_loss_terms", terms, logits, targets)
    if "loss" not in changed:
        raise InputError(f"the plugin's {backend}_loss_terms dropped `loss`; return `terms | {{...}}`")
    for name, term in changed.items():
        if not name.endswith("loss") or term.shape != targets.shape:
            raise InputError(f"the loss term {name} must have a name that ends in `loss`, and one value for each token")
    return changed


def with_term(terms: dict[str, T], name: str, term: T) -> dict[str, T]:
    if name in terms:
        raise InputError(f"a plugin and the config both add {name}; rename the plugin's term, or drop its weight")
    return terms | {name: term}


def is_file(source: str) -> bool:
    return source.endswith(".py") or "/" in source


def plugin_name(source: str) -> str:
    """The same for a file wherever it lies, and for the module that it is."""
    return Path(source).stem if is_file(source) else source.rpartition(".")[2]


def _import(source: str) -> ModuleType:
    path = user_path(source).resolve()
    if is_file(source) and not (path.is_file() and path.suffix == ".py"):
        raise InputError(f"run.plugins={source} is no Python file; check the path. A list is a JSON array")
    # Last, so that a plugin finds its neighbours, and they hide nothing.
    if (folder := str(path.parent if is_file(source) else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        return _import_file(path) if is_file(source) else importlib.import_module(source)
    except Exception as error:
        theirs = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" in {theirs[0].filename}, line {theirs[0].lineno}" if theirs else ""
        raise InputError(f"run.plugins={source} fails{place}: {type(error).__name__}: {error}; fix that") from None


def _import_file(path: Path) -> ModuleType:
    name = f"twinring_plugin_{path.stem}".replace(".", "_")
    if name not in sys.modules or sys.modules[name].__file__ != str(path):
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _hooks_in(module: ModuleType, source: str, backend: str | None) -> dict[str, Callable[..., Any]]:
    """A hook that would silently never run is refused."""
    functions = {name: value for name, value in vars(module).items() if callable(value) and not is_ours(value)}
    for name, function in functions.items():
        framework, _, job = name.partition("_")
        if framework not in ("torch", "jax") or not job:
            continue
        if name not in HOOKS and getattr(function, "__module__", None) == module.__name__:
            raise InputError(f"{source} defines {name}, which is no hook; rename it, or use {', '.join(HOOKS)}")
        if name in HOOKS and backend and f"{backend}_{job}" not in functions:
            raise InputError(f"{source} defines {name} but not {backend}_{job}; add that, or use the other backend")
    return {name: functions[name] for name in HOOKS if name in functions}
