"""Tokenizers, corpora and shards as users bring them, and the commands that take them."""

import json

from tests.support import run_forked, train

END, OPEN, CLOSE = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
TEXTS = [f"{n} and {n} are {2 * n}." for n in range(80)]
ONE_STEP = {"train.steps": 1, "schedule.warmup_steps": 0, "schedule.kind": "constant"}


def write_tokenizer(folder, specials=(END,), reverse=False, template=None, **config):
    """Ids 0 to 255 for the bytes, in the alphabet's order or against it, and then `specials`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    letters = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(specials))
    if template:
        named = [(token, tokenizer.token_to_id(token)) for token in specials]
        tokenizer.post_processor = processors.TemplateProcessing(template, None, named)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": next(iter(specials), None)} | config
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def twinring(*arguments, status=0, before=None):
    return run_forked("common", *arguments, status=status, before=before)


def prepare(prefix, texts, tokenizer="bytes", *options):
    corpus = prefix.parent / f".{prefix.name}.jsonl"
    corpus.parent.mkdir(exist_ok=True)
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    twinring("prepare", corpus, "--out", prefix, "--tokenizer", tokenizer, *options)
    return prefix


def tune(base, data, run, settings=None, status=0, backend="torch"):
    """One step from a stored model, whose shape is that of `TINY`."""
    start = {"checkpoint.init_from": base, "data.train": data, "data.eod_id": "auto", "data.shuffle": False}
    shape = {"model.n_heads": 4, "model.n_kv_heads": 2, "model.qk_norm": False, "model.vocab_size": 272}
    rope = {"rope.theta": 10_000, "model.norm_eps": 1e-6}
    return train(backend, run, ONE_STEP | shape | rope | start | (settings or {}), status=status)


def read_json(path):
    return json.loads(path.read_text())
