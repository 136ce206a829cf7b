"""Remembers what follows from a model's config, for which the planner asks thousands of times."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar

from common.plugins import Plugin, loaded_plugins

T = TypeVar("T")


def cached_by_plugins(function: Callable[..., T]) -> Callable[..., T]:
    """Plugins change the model too, so the loaded ones are part of the key."""

    @lru_cache(maxsize=256)
    def cached(_plugins: tuple[Plugin, ...], *arguments: Any) -> T:
        return function(*arguments)

    return wraps(function)(lambda *arguments: cached(tuple(loaded_plugins()), *arguments))
