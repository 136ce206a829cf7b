"""A run, a checkpoint or a Hugging Face model, for lm-evaluation-harness. See docs/evaluation.md."""

import weakref
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any, Self

if not find_spec("lm_eval"):
    raise ImportError("lm-evaluation-harness is not installed; in Twinring's checkout run: pip install '.[lm-eval]'")

from common.backend.choice import backend_named
from common.tools.harness.model import HarnessModel
from common.tools.harness.server import parse_serving
from twinring._process import Place, Server, as_flags, as_word

__all__ = ["TwinringLM"]


class TwinringLM(HarnessModel):
    """Keeps the model on the ranks that `overrides` ask for. Use it in a `with` block, which ends them.

    `overrides` are the keys of `twinring evaluate`. A longer text than `data.seq_len` loses its beginning; by default
    that is the model's own length.
    """

    def __init__(
        self,
        source: Place,
        overrides: Mapping[str, Any] | None = None,
        backend: str | None = None,
        *,
        tokenizer: Place | None = None,
        allow_changed_plugins: bool = False,
        quiet: bool = False,
    ) -> None:
        flags = as_flags(overrides, tokenizer=tokenizer, allow_changed_plugins=allow_changed_plugins)
        arguments = [as_word(source), *flags]
        _, _, subject = parse_serving(arguments)
        server = Server("twinring._server", [backend_named(backend), *arguments], quiet)
        self._end_ranks = weakref.finalize(self, server.close)
        super().__init__(subject, server.ask)

    def close(self) -> None:
        self._end_ranks()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
