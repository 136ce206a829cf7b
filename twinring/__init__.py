"""Twinring's Python interface; see docs/python.md. It imports neither framework."""

# ruff: noqa: E402
import _twinring

_twinring.claim_common()

from common.config.schema import Config
from common.errors import Fault, InputError
from common.model.layers import LayerKind
from common.model.parameters import Parameter, gain, matrix
from twinring._config import load_config
from twinring._models import Evaluation, evaluate, generate
from twinring._ring import positions
from twinring._tools import Option, export, plan, prepare, report
from twinring._training import Result, train

__all__ = [
    "Config",
    "Evaluation",
    "Fault",
    "InputError",
    "LayerKind",
    "Option",
    "Parameter",
    "Result",
    "evaluate",
    "export",
    "gain",
    "generate",
    "load_config",
    "matrix",
    "plan",
    "positions",
    "prepare",
    "report",
    "train",
]
