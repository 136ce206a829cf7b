"""Under LoRA, the rows of the chat's tokens train where the base never learnt them, and only there."""

import pytest
from safetensors.numpy import load_file, save_file

from common.checkpoints.catalog import manifest_only
from common.checkpoints.stored import open_weights
from common.config.build import assemble
from common.data.corpus import open_corpus
from common.training.start.new_tokens import tokens_new_to
from tests.chats import chat_tokenizer, turns, write_records
from tests.stored_models import save_llama
from tests.support import run_forked

OPEN, END, THINK = 260, 261, 262


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    chat_tokenizer(folder)
    records = write_records(folder / "in.jsonl", [{"messages": turns("Hi", "Hello")}])
    run_forked(
        "common", "prepare", records, "--chat", f"--tokenizer={folder}", f"--out={folder / 'data'}", "--workers=1"
    )
    return folder / "data"


def alike(weights):
    """With a token that the data lacks, and up to a little noise."""
    head = weights["lm_head.weight"]
    head[END] = head[THINK] + 0.1 * head[END]


def decayed(weights):
    weights["model.embed_tokens.weight"][[OPEN, THINK, ord("H")]] *= 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("spoil", "expected"), [(lambda _: None, ()), (alike, (END,)), (decayed, (OPEN,))])
def test_a_special_token_of_the_data_is_new_if_its_row_has_a_twin_or_has_decayed(chats, tmp_path, spoil, expected):
    save_llama(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    spoil(weights)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    base = open_weights(str(tmp_path), "base", manifest_only)
    config = assemble(base.settings | {"data.train": (str(chats),), "data.seq_len": 64})
    assert tokens_new_to(base, config.model, open_corpus(config.data, 272)) == expected
