"""Imports a framework: its objects stay for good, so the garbage collector need never walk them."""

import gc
import importlib
import sys
from types import ModuleType

from common.errors import InputError


def import_for_good(module: str) -> ModuleType:
    """Call it before there are tensors: what is garbage now is never collected. A fork then copies fewer pages, too."""
    if sys.modules.get(module):
        return importlib.import_module(module)
    thresholds = gc.get_threshold()
    gc.set_threshold(0)  # `gc.disable` is the watchdog's to use, from its own thread
    try:
        return importlib.import_module(module)
    finally:
        gc.freeze()
        gc.set_threshold(*thresholds)


def require(module: str, extra: str) -> ModuleType:
    try:
        return import_for_good(module)
    except ModuleNotFoundError as error:
        raise InputError(
            f"{error.name} is not installed; in Twinring's checkout run: pip install '.[{extra}]'"
        ) from None
