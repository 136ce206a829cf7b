"""`run.plugins`: a researcher's own files, which change the model or the loss. See docs/extending.md.

A plugin defines functions with the names in `HOOKS`. Each is given what Twinring would use, and returns what to use
in its place. Plugins are imported only when the user names them: never on a checkpoint's word.
"""

import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from common.errors import InputError
from common.files import user_path

T = TypeVar("T")

MODEL_HOOKS = (
    *("layer_kinds", "block_parameters", "rope_angles"),
    *("torch_block", "jax_block", "torch_logits", "jax_logits"),
)
HOOKS = (*MODEL_HOOKS, "torch_loss_terms", "jax_loss_terms")
_INNER_IMPORT = re.compile(rb"(from|import) +(common|torch_impl|jax_impl)\b")  # with which it could patch the model
_SEE_ALL_TOKENS = ("__call__", "forward", "attention")


@dataclass(frozen=True)
class Plugin:
    """What a checkpoint records of one."""

    name: str
    sha256: str
    only_loss: bool  # the weights then mean the same without it
    replaces_loss: bool | None = field(default=None, compare=False)  # known once a loss has been computed


@dataclass
class _Hook:
    plugin: str
    function: Callable[..., Any]
    has_seen_loss: bool = False
    replaces_loss: bool = False

    def apply(self, name: str, value: T, *context: Any) -> T:
        changed = self.function(value, *context)
        if changed is None:
            raise InputError(f"the plugin's {name} returned nothing; return what it was given, with your changes")
        return changed


_plugins: list[Plugin] = []
_hooks: dict[str, list[_Hook]] = {name: [] for name in HOOKS}


def load_plugins(sources: Sequence[str], backend: str | None = None) -> None:
    """From now on these apply, in this order, and no others."""
    _plugins.clear()
    for hooks in _hooks.values():
        hooks.clear()
    for source in sources:
        if any(plugin.name == plugin_name(source) for plugin in _plugins):
            raise InputError(f"run.plugins has two plugins named {plugin_name(source)}; drop or rename one")
        module = _import(source)
        found = _hooks_in(module, source, backend)
        for name, function in found.items():
            _hooks[name].append(_Hook(plugin_name(source), function))
        code = Path(module.__file__).read_bytes() if module.__file__ else b""
        only_loss = bool(found) and not found.keys() & set(MODEL_HOOKS) and not _INNER_IMPORT.search(code)
        _plugins.append(Plugin(plugin_name(source), hashlib.sha256(code).hexdigest(), only_loss))


def loaded_plugins() -> list[Plugin]:
    tried = [hook for hooks in _hooks.values() for hook in hooks if hook.has_seen_loss]
    replaces_loss = {hook.plugin: hook.replaces_loss for hook in tried}
    return [replace(plugin, replaces_loss=replaces_loss.get(plugin.name)) for plugin in _plugins]


def changed_plugins(before: Sequence[Plugin]) -> list[str]:
    """The names of the loaded plugins that are new since then, or have been edited."""
    digests = {plugin.name: plugin.sha256 for plugin in before}
    return [plugin.name for plugin in _plugins if plugin.sha256 != digests.get(plugin.name)]


def through_plugins(name: str, value: T, *context: Any, apply: bool = True) -> T:
    for hook in _hooks[name] if apply else ():
        value = hook.apply(name, value, *context)
    return value


def array_through_plugins(name: str, array: Any, *context: Any, apply: bool = True) -> Any:
    """For a hook that must keep the shape. Broadcasting would hide many a slip."""
    changed = through_plugins(name, array, *context, apply=apply)
    if (shape := tuple(getattr(changed, "shape", ()))) != tuple(array.shape):
        raise InputError(f"the plugin's {name} was given the shape {tuple(array.shape)}, and returned {shape}; keep it")
    return changed


def has_hook(*names: str) -> bool:
    return any(_hooks[name] for name in names)


def may_mix_tokens(block: type, stock: type) -> bool:
    """Whether a plugin's block has overridden more than what takes each token alone."""
    return any(getattr(block, name, None) is not getattr(stock, name, None) for name in _SEE_ALL_TOKENS)


def plugins_read_logits() -> bool:
    return has_hook("torch_loss_terms", "jax_loss_terms", "torch_logits", "jax_logits")


def with_plugin_terms(backend: str, terms: dict[str, T], logits: Callable[[], Any], targets: Any) -> dict[str, T]:
    """`logits` is called only if a plugin wants them."""
    changed: dict[str, Any] = terms
    for hook in _hooks[f"{backend}_loss_terms"]:
        loss, edits = changed["loss"], _edits(changed["loss"])
        changed = hook.apply(f"{backend}_loss_terms", changed, logits(), targets)
        if "loss" not in changed:
            raise InputError(f"the plugin's {backend}_loss_terms dropped `loss`; return `terms | {{...}}`")
        hook.has_seen_loss = True
        if changed["loss"] is not loss or _edits(loss) != edits:
            hook.replaces_loss = True
    for name, term in changed.items():
        if not name.endswith("loss") or term.shape != targets.shape:
            raise InputError(f"the loss term {name} must have a name that ends in `loss`, and one value for each token")
    return changed


def _edits(array: Any) -> int:
    """PyTorch's count of changes in place, such as `*=`. Validation can read it; a compiled gradient cannot."""
    return 0 if getattr(array, "requires_grad", True) else array._version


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


def _is_ours(function: Any) -> bool:
    """A wrapper may copy the module's name from what it wraps, but it keeps its own globals."""
    module = function.__globals__["__name__"] if inspect.isfunction(function) else getattr(function, "__module__", "")
    return str(module).partition(".")[0] in ("common", "torch_impl", "jax_impl")


def _hooks_in(module: ModuleType, source: str, backend: str | None) -> dict[str, Callable[..., Any]]:
    """A hook that would silently never run is refused."""
    functions = {name: value for name, value in vars(module).items() if callable(value) and not _is_ours(value)}
    for name, function in functions.items():
        framework, _, job = name.partition("_")
        if framework not in ("torch", "jax") or not job:
            continue
        if name not in HOOKS and getattr(function, "__module__", None) == module.__name__:
            raise InputError(f"{source} defines {name}, which is no hook; rename it, or use {', '.join(HOOKS)}")
        if name in HOOKS and backend and f"{backend}_{job}" not in functions:
            raise InputError(f"{source} defines {name} but not {backend}_{job}; add that, or use the other backend")
    return {name: functions[name] for name in HOOKS if name in functions}
