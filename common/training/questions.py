"""What a run asks its model at each validation: the tasks of `eval.tasks`, and the prompts of `eval.prompts`.

Both are checked at the start, and not at the first validation. The questions are the same every time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from common.backend.inference import Inference
from common.backend.sampling import Sampler
from common.checkpoints.stored import Stored
from common.checkpoints.tokens import end_tokens
from common.checkpoints.trained import Trained
from common.config.schema import Config
from common.data.prompts import Prompter, text_after
from common.data.sources import Corpus
from common.data.tokenizer import Tokenizer
from common.errors import InputError
from common.ruler.prompts import Prompts, chosen_tasks, read_haystack, trials_of
from common.ruler.scoring import Tasks
from common.runs.samples import Sample

MOST_PROMPTS = 1000


@dataclass(frozen=True)
class RunPrompts:
    config: Config
    tokenizer: Tokenizer
    prompts: list[list[int]]
    ends: list[int]

    def answer(self, inference: Inference, on_token: Callable[[], None]) -> list[Sample]:
        """Every rank calls it. The draws start from the same seed every time, so only the weights change an answer."""
        asked, tokenizer = self.config.eval, self.tokenizer
        sampler = Sampler(np.random.default_rng(self.config.run.seed), tokenizer.vocab_size, asked.temperature)

        def is_over(number: int, new: Sequence[int]) -> bool:
            return new[-1] in self.ends or len(self.prompts[number]) + len(new) >= self.config.data.seq_len

        most = min(asked.new_tokens, self.config.data.seq_len)
        answers = inference.continuations(self.prompts, most, sampler, is_over, on_token)
        samples = []
        for prompt, new in zip(self.prompts, answers, strict=True):
            ended = new[-1] in self.ends
            samples.append(
                Sample(tokenizer.decode(prompt), text_after(tokenizer, prompt, new[:-1] if ended else new), ended)
            )
        return samples


def tasks_of(config: Config, corpus: Corpus, stored: Stored | None) -> Tasks | None:
    asked = config.eval
    if not asked.tasks:
        return None
    names = chosen_tasks(asked.tasks, asked.haystack is not None, "eval.tasks", "eval.haystack")
    lengths = sorted(set(asked.task_lengths or [config.data.seq_len]))
    if lengths[-1] > config.data.seq_len:
        raise InputError(f"eval.task_lengths has {lengths[-1]}, past data.seq_len={config.data.seq_len}; lower it")
    tokenizer = _tokenizer_for("eval.tasks", corpus, stored)
    prompts = Prompts(tokenizer, config.run.seed, read_haystack(asked.haystack), asked.chat)
    prompts.check(names, lengths[0], config.model.vocab_size)
    ends = end_tokens(stored, tokenizer, prompts.template.turn_end_id if asked.chat else None, corpus)
    return Tasks(prompts, trials_of(names, lengths, asked.task_trials), ends)


def prompts_of(config: Config, corpus: Corpus, stored: Stored | None) -> RunPrompts | None:
    name, seq_len = config.eval.prompts, config.data.seq_len
    if not name:
        return None
    tokenizer = _tokenizer_for("eval.prompts", corpus, stored)
    try:
        prompter = Prompter(tokenizer, config.model.vocab_size, config.eval.chat)
        prompts = prompter.of_file(name, MOST_PROMPTS)
    except InputError as error:
        raise InputError(f"eval.prompts: {error}. To train without samples, give --eval.prompts=none") from None
    for number, ids in enumerate(prompts, start=1):
        if len(ids) >= seq_len:
            raise InputError(
                f"prompt {number} of eval.prompts={name} has {len(ids):,} tokens, which leaves no room for an answer "
                f"in data.seq_len={seq_len}; shorten it"
            )
    return RunPrompts(config, tokenizer, prompts, end_tokens(stored, tokenizer, prompter.turn_end_id, corpus))


def _tokenizer_for(key: str, corpus: Corpus, stored: Stored | None) -> Tokenizer:
    if tokenizer := corpus.own_tokenizer():
        return tokenizer
    if stored and Trained(stored).tokenizer_name:
        return Trained(stored).tokenizer(None)
    raise InputError(f"{key} needs a tokenizer, and the shards name none; make them with `twinring prepare`")
