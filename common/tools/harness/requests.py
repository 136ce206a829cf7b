"""The ranks' side. A request and its answers are JSON, in ids, so this needs no harness."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from common.backend.inference import Inference
from common.backend.sampling import Sampler
from common.checkpoints.tokens import end_tokens, suppressed_tokens
from common.checkpoints.trained import Trained
from common.config.schema import Config
from common.data.tokenizer import Tokenizer
from common.step.backend import Backend, Setup

Request = dict[str, Any]
_TOKENS_AT_ONCE = 4096  # for each row of train.micro_batch_size


@dataclass(frozen=True)
class Subject:
    """What both sides know of the model."""

    tokenizer: Tokenizer
    vocab_size: int
    max_length: int
    ends: list[int]
    banned: list[int]

    @classmethod
    def of(cls, trained: Trained, config: Config, tokenizer: Tokenizer, max_length: int) -> "Subject":
        ends, banned = end_tokens(trained.stored, tokenizer), suppressed_tokens(trained.stored, tokenizer)
        return cls(tokenizer, config.model.vocab_size, max_length, ends, banned)


class Answerer:
    """Every rank calls it, with the same request."""

    def __init__(self, backend: Backend, setup: Setup, subject: Subject) -> None:
        tokens_at_once = _TOKENS_AT_ONCE * setup.config.train.micro_batch_size
        self._inference = Inference(backend, setup.layout, setup.peers, tokens_at_once)
        self._subject = subject
        self._generator = np.random.default_rng(setup.config.run.seed)

    def __call__(self, request: Request) -> list[Any]:
        return self._inference.log_likelihoods(request["pairs"]) if "pairs" in request else self._texts(**request)

    def _texts(
        self, prompts: list[list[int]], most: int, until: list[str], ends: list[int], sampling: dict[str, Any]
    ) -> list[str]:
        """Each goes on to the end of the token that completes one of `until`."""
        tokenizer = self._subject.tokenizer
        sampler = Sampler(self._generator, tokenizer.vocab_size, banned=self._subject.banned, **sampling)
        last = 1 + max((len(stop.encode()) for stop in until), default=0)  # tokens: each has a byte at least

        def is_over(_number: int, new: Sequence[int]) -> bool:
            recent = tokenizer.decode(new[-last:])
            return new[-1] in ends or any(stop in recent for stop in until)

        answers = self._inference.continuations(prompts, most, sampler, is_over)
        return [tokenizer.decode(new[:-1] if new[-1] in ends else new, specials=False) for new in answers]
