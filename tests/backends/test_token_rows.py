"""The rows of `lora.tokens`, into and out of PEFT's folders."""

import json

import numpy as np
import pytest
import torch

from common.checkpoints.adapters import peft_reader, peft_settings
from common.checkpoints.catalog import manifest_only
from common.checkpoints.merging import merged
from common.checkpoints.stored import open_weights
from common.config.build import assemble
from common.errors import InputError
from common.model.parameters import read_whole
from common.model.table import parameters, trained
from tests.backends.test_fine_tuning import load, tune, twinring
from tests.stored_models import save_llama, token_losses
from tests.support import column

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("fine-tuning")]


def save_adapter(folder, tied, indices):
    """Returns PEFT's model, and ours with a reader of the base."""
    import peft

    config = peft.LoraConfig(r=2, lora_dropout=0.25, target_modules=["v_proj"], trainable_token_indices=indices)
    theirs = peft.get_peft_model(save_llama(folder / "base", tie_word_embeddings=tied), config)
    for weight in theirs.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight)
    theirs.save_pretrained(folder / "adapter", save_embedding_layers=False)
    base = open_weights(str(folder / "base"), "the base", manifest_only)
    return theirs, assemble(base.settings | peft_settings(folder / "adapter")).model, base.plain_reader()


@pytest.mark.parametrize(
    ("tied", "indices"),
    [
        (False, [9, 2]),
        (False, {"embed_tokens": [9], "lm_head": [9, 2]}),
        (True, [9, 2]),
        (True, {"embed_tokens": [9, 2], "lm_head": [9, 2]}),
    ],
)
def test_rows_that_peft_trained_are_read_as_peft_merges_them(tmp_path, tied, indices):
    theirs, model, base = save_adapter(tmp_path, tied, indices)
    assert (model.lora.tokens, model.lora.dropout) == ((2, 9), 0.25)
    adapter = peft_reader(tmp_path / "adapter", model, base)
    read = merged(lambda kind, entry, *span: (adapter if entry.is_adapter else base)(kind, entry, *span), model)
    table = {entry.name: entry for entry in parameters(model)}
    plain = theirs.merge_and_unload()
    for leaf, module in (("embed", plain.model.embed_tokens), ("embed" if tied else "head", plain.lm_head)):
        expected = module.weight.detach().numpy()
        np.testing.assert_allclose(read_whole(read, "weights", table[leaf]), expected, atol=1e-6)
        np.testing.assert_allclose(read("weights", table[leaf], 70, 300), expected.ravel()[70:300], atol=1e-6)


@pytest.mark.parametrize(
    ("indices", "words"),
    [
        ({"lm_head": [9, 2]}, "which this model ties"),
        ({"q_proj": [9, 2]}, "neither embed_tokens nor lm_head"),
        ([9, 9], "not a list of different ids"),
        (9, "cannot be used"),
        ([9, 272], "rows only for 0 to 271"),
        ([9], r"but this model needs \(1, 32\)"),
    ],
)
def test_rows_that_do_not_fit_the_model_are_refused(tmp_path, indices, words):
    *_, base = save_adapter(tmp_path, True, [9, 2])
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"trainable_token_indices": indices}))
    shape = open_weights(str(tmp_path / "base"), "the base", manifest_only).settings
    with pytest.raises(InputError, match=words):
        peft_reader(path.parent, assemble(shape | peft_settings(path.parent)).model, base)


def test_without_a_rank_the_tokens_change_nothing():
    assert trained(assemble({"lora.tokens": (1, 10**6)}).model) == trained(assemble({}).model)


@pytest.mark.parametrize("tied", [False, True])
def test_only_those_rows_train_and_both_exports_compute_what_validation_scored(tmp_path, tied):
    import peft

    base, run = save_llama(tmp_path / "base", tie_word_embeddings=tied), tmp_path / "run"
    tokens = np.random.default_rng(0).integers(0, 12, 33).astype(np.uint16)
    np.save(tmp_path / "tokens.npy", tokens)
    job = {"checkpoint.init_from": tmp_path / "base", "lora.rank": 2, "lora.tokens": "9,2,9", "lora.dropout": 0.5}
    job |= dict.fromkeys(("data.train", "data.val"), tmp_path / "tokens.npy")
    job |= {"data.seq_len": 32, "train.global_batch_tokens": 32, "train.steps": 3}
    tune("torch", run, job | {"schedule.warmup_steps": 0, "schedule.max_lr": 0.05})
    twinring("export", run, tmp_path / "light", "--adapter")
    twinring("export", run, tmp_path / "merged")
    light, whole = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "light"), load(tmp_path / "merged")

    ids = torch.tensor(tokens[None].astype(np.int64))
    torch.testing.assert_close(light(ids).logits, whole(ids).logits, atol=1e-4, rtol=0)
    assert light.peft_config["default"].lora_dropout == 0.5
    expected = [token_losses(model, tokens[None]).mean() for model in (base, whole)]
    assert column(run, "val_loss", "eval.csv") == pytest.approx(expected, rel=1e-5)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        changed = (whole.state_dict()[name] != base.state_dict()[name]).any(dim=1)
        assert changed.nonzero().flatten().tolist() == [2, 9]
