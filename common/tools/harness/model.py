"""The harness's side. It splits, cuts and joins texts as the harness's own model for `transformers` does."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from common.checkpoints.manifest import json_digest
from common.data.chat.sandbox import Message, Unrenderable
from common.data.chat_template import ChatTemplate
from common.errors import InputError
from common.tools.harness.requests import Request, Subject
from common.wording import count_of

Pair = tuple[list[int], list[int]]
_LOG = logging.getLogger("twinring")
_USUAL_NEW_TOKENS = 256  # the harness's
_REQUEST_TOKENS = 2**18
_REQUEST_PROMPTS = 64
_MOST_TOKENS = 2**22  # as JSON, about half of what the ranks can tell each other at once
_WITHOUT_EFFECT = {"num_beams": 1, "repetition_penalty": 1, "min_p": 0}


class HarnessModel(TemplateLM):
    def __init__(
        self,
        subject: Subject,
        ask: Callable[[Request], list[Any]],
        warn: Callable[[str], None] = _LOG.warning,
    ) -> None:
        super().__init__()
        self.max_length = subject.max_length
        self._subject, self._ask, self._warn = subject, ask, warn
        self._tokenizer = subject.tokenizer
        self._ends = list(subject.ends)

    @property
    def eot_token_id(self) -> int:
        if self._tokenizer.eod_id is None:
            raise InputError("the tokenizer names no end token, which a text without a context follows; give another")
        return self._tokenizer.eod_id

    @property
    def prefix_token_id(self) -> int:
        """What a text without a context follows."""
        named = self._tokenizer.named_tokens.get("bos_token")
        begin = self._tokenizer.token_id(named) if named else self._tokenizer.bos_id
        return self.eot_token_id if begin is None else begin

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids = self._tokenizer.encode(string)
        if (largest := max(ids, default=0)) >= self._subject.vocab_size:
            token = self._tokenizer.decode([largest])
            raise InputError(
                f"the model has no row for the token {token!r}; use the tokenizer that it was trained with"
            )
        return ids if add_special_tokens is False else self._tokenizer.with_bos(ids)

    def _loglikelihood_tokens(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        for (context, continuation), _, ids in requests:
            if not ids:  # it would be certain, and win every choice
                raise InputError(
                    f"the continuation {continuation!r:.60} adds no token to {context[-40:]!r}; "
                    "give the task a target_delimiter, and no empty choice"
                )
        answers = self._log_likelihoods(
            [(context, continuation) for _, context, continuation in requests], disable_tqdm
        )
        for (texts, _, _), answer in zip(requests, answers, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, answer)
        return answers

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        """A text longer than `max_length` is scored in windows, each with as much before it as fits."""
        windows = []
        for request in requests:
            rolling = get_rolling_token_windows(
                self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1
            )
            windows.append([*map(make_disjoint_window, rolling)])
        scores = iter(self._log_likelihoods([pair for of_text in windows for pair in of_text], disable_tqdm))
        return [sum((next(scores)[0] for _ in of_text), 0.0) for of_text in windows]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        by_settings = defaultdict(list)
        for number, request in enumerate(requests):
            by_settings[json.dumps(request.args[1], sort_keys=True)].append(number)
        texts: dict[int, str] = {}
        for settings, numbers in by_settings.items():
            contexts = [requests[number].args[0] for number in numbers]
            texts |= dict(zip(numbers, self._generate(contexts, json.loads(settings), disable_tqdm), strict=True))
        return [texts[number] for number in range(len(requests))]

    def _log_likelihoods(self, pairs: list[Pair], quiet: bool) -> list[tuple[float, bool]]:
        longest = max((len(continuation) for _, continuation in pairs), default=0)
        self._require_length(longest, f"a continuation has {longest:,} tokens")
        contexts = self._fitted([context for context, _ in pairs], [self.max_length + 1 - len(ids) for _, ids in pairs])
        fitted = [(context, ids) for context, (_, ids) in zip(contexts, pairs, strict=True)]
        sizes = [len(context) + len(ids) for context, ids in fitted]
        answers: dict[int, Any] = {}
        for numbers in _in_requests(sizes, len(sizes), "log-likelihoods", quiet):
            answers |= dict(zip(numbers, self._ask({"pairs": [fitted[number] for number in numbers]}), strict=True))
        return [tuple(answers[number]) for number in range(len(pairs))]

    def _generate(self, contexts: list[str], settings: dict[str, Any], quiet: bool) -> list[str]:
        settings = normalize_gen_kwargs(settings, _USUAL_NEW_TOKENS)
        most, until = settings.pop("max_gen_toks"), [stop for stop in settings.pop("until") if stop]
        request = {"most": most, "until": until, "ends": self._ends, "sampling": _sampling(settings)}
        self._require_length(most + 1, f"a task asks for {most:,} new tokens after its prompt")
        prompts = self._fitted([*map(self.tok_encode, contexts)], [self.max_length - most] * len(contexts))
        texts: dict[int, str] = {}
        for numbers in _in_requests([*map(len, prompts)], _REQUEST_PROMPTS, "answers", quiet):
            answers = self._ask(request | {"prompts": [prompts[number] for number in numbers]})
            texts |= dict(zip(numbers, answers, strict=True))
        return [postprocess_generated_text(texts[number], until, None) for number in range(len(contexts))]

    def _require_length(self, needed: int, why: str) -> None:
        if needed > self.max_length:
            raise InputError(f"{why}, and the model's length is {self.max_length:,}; raise data.seq_len")

    def _fitted(self, contexts: list[list[int]], rooms: list[int]) -> list[list[int]]:
        """A context loses its beginning where it must."""
        if cut := sum(len(context) > room for context, room in zip(contexts, rooms, strict=True)):
            self._warn(
                f"cut the beginning off {count_of(cut, 'prompt', ',')} of {len(contexts):,}, to fit a length of "
                f"{self.max_length:,}; to keep them whole, raise data.seq_len or stretch RoPE"
            )
        return [context[-room:] or [self.prefix_token_id] for context, room in zip(contexts, rooms, strict=True)]

    def apply_chat_template(self, chat_history: list[Message], add_generation_prompt: bool = True) -> str:
        """Without `add_generation_prompt`, the text ends inside the last message, for the model to go on."""
        try:
            text = self._template.render(chat_history, prompts=add_generation_prompt)
        except Unrenderable as error:
            raise InputError(f"the chat template cannot render a task: {error}; evaluate without it") from None
        if add_generation_prompt:
            return text
        begun = chat_history[-1]["content"]
        kept = begun if begun in text else begun.strip()  # some templates trim
        return text[: text.rindex(kept) + len(kept)]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return str(self._tokenizer.chat_template) if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        """It names the harness's cache of prompts."""
        return json_digest([self._tokenizer.vocabulary_digest, self._tokenizer.chat_template])

    @cached_property
    def _template(self) -> ChatTemplate:
        """Once it is in use, the end of a turn ends an answer too."""
        template = ChatTemplate.of_model(self._tokenizer)
        if template.turn_end_id is not None:
            self._ends.append(template.turn_end_id)
        return template


def _sampling(settings: dict[str, Any]) -> dict[str, Any]:
    """`Sampler`'s arguments. A setting that it lacks would silently give another score."""
    sampling = {name: settings.pop(name) for name in ("temperature", "top_k", "top_p") if name in settings}
    samples = settings.pop("do_sample")
    for name, value in settings.items():
        if value != _WITHOUT_EFFECT.get(name):
            raise InputError(
                f"a task generates with {name}={value}, which Twinring lacks; score an export in the harness"
            )
    if not samples:
        return {"temperature": 0}
    return sampling | {"top_k": max(0, sampling.get("top_k") or 0)}


def _in_requests(sizes: Sequence[int], most: int, what: str, quiet: bool) -> Iterator[list[int]]:
    """The texts by number, in requests of a bounded size, with a progress bar. Like lengths go together."""
    waiting = sorted(range(len(sizes)), key=lambda number: -sizes[number])
    with tqdm(total=len(sizes), desc=what, disable=quiet) as bar:
        while waiting:
            longest = sizes[waiting[0]]
            count = min(most, max(_REQUEST_PROMPTS, _REQUEST_TOKENS // longest), max(1, _MOST_TOKENS // longest))
            numbers, waiting = waiting[:count], waiting[count:]
            yield numbers
            bar.update(len(numbers))
