"""Models that transformers wrote, of each family, through the commands."""

import json

import numpy as np
import pytest

from common.data.tokenizer import ByteTokenizer
from tests.stored_models import save_llama, token_losses
from tests.support import column, run_forked, train

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
MIXED = ["sliding_attention", "full_attention"]
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
MODELS = {
    "Llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN | {"attention_factor": 1.4}},
    "Qwen2": {"rope_parameters": YARN | {"mscale": 3.0, "mscale_all_dim": 0.5, "truncate": False}},
    "Qwen3": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "attention_bias": True},
    "Mistral": {"sliding_window": 9},
    "Ministral": {"sliding_window": 9, "layer_types": MIXED},
    "SmolLM3": {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 3},
    "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "mlp_only_layers": [0]},
    "Mixtral": {"num_local_experts": 3, "sliding_window": 9},
}


@pytest.mark.parametrize("family", MODELS)
def test_a_family_gives_transformers_loss_and_exports_as_itself(family, tmp_path):
    import transformers

    model = save_llama(tmp_path / "model", family, **MODELS[family])
    tokens = np.random.default_rng(0).integers(0, 256, 129)
    np.save(tmp_path / "tokens.npy", tokens.astype(np.uint16))
    windows = np.lib.stride_tricks.sliding_window_view(tokens, 33)[::32]
    settings = {"checkpoint.init_from": tmp_path / "model", "data.train": tmp_path / "tokens.npy", "data.seq_len": 32}
    settings |= {"train.global_batch_tokens": 128, "train.steps": 1, "schedule.warmup_steps": 0, "schedule.max_lr": 0}
    flags = [f"--{name}={value}" for name, value in settings.items()]
    printed = run_forked("torch_impl.train", *flags, f"--run.dir={tmp_path / 'run'}")
    assert f"exports as {family}ForCausalLM" in printed
    expected = token_losses(model, windows)
    assert column(tmp_path / "run") == pytest.approx([expected.mean()], rel=1e-5)

    run_forked("common", "export", tmp_path / "run", tmp_path / "out")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(exported) is type(model)
    np.testing.assert_allclose(token_losses(exported, windows), expected, rtol=1e-5)


@pytest.mark.parametrize("family", ["Ministral", "Mixtral"])
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_text_from_a_cache_that_keeps_only_the_window_is_that_of_transformers(backend, family, tmp_path):
    import torch

    model = save_llama(tmp_path, family, **MODELS[family], max_position_embeddings=1024)
    prompt = "A window slides over the keys, one at a time. " * 12  # the cache wraps twice
    ids = torch.tensor([list(prompt.encode())])
    tokens = model.generate(ids, max_new_tokens=30, do_sample=False, suppress_tokens=list(range(256, 272)))
    expected = ByteTokenizer().decode(tokens[0, ids.shape[1] :].tolist()).replace("\r", "\n")
    printed = run_forked(f"{backend}_impl.generate", tmp_path, "--prompt", prompt, "--max_new_tokens=30", "--top_k=1")
    assert len(set(expected)) > 8 and expected in printed


def test_a_model_that_no_family_has_is_told_so_at_the_start(tmp_path):
    printed = train("numpy", tmp_path, {"model.windows": "4,8", "dry_run": True})
    assert "CANNOT BE EXPORTED" in printed and "model.windows=[4, 8]" in printed
    assert "one of llama, qwen3" in train("numpy", tmp_path, {"model.family": "gpt2"}, status=2)


def test_a_stretch_starts_from_the_sources_context(tmp_path):
    save_llama(tmp_path, max_position_embeddings=48)
    flags = [f"--checkpoint.init_from={tmp_path}", "--rope.scaling=yarn", "--rope.factor=4", "--dry_run"]
    flags.append("--data.seq_len=192")
    assert "YaRN factor 4.0 from 48 tokens" in run_forked("tests.numpy_impl.train", *flags)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"final_logit_softcapping": 30}))
    assert "final_logit_softcapping=30" in run_forked("tests.numpy_impl.train", *flags, status=2)


def test_mfu_counts_only_the_pairs_in_the_window(tmp_path):
    def flops(name, windows):
        train("numpy", tmp_path / name, {"model.windows": windows})
        return 1e12 * column(tmp_path / name, "tflops_per_gpu")[0] / column(tmp_path / name, "tokens_per_s")[0]

    hidden_keys = (32 - 8) ** 2 / 2 / 32  # of the mean query, in one of the two layers
    assert flops("full", "none") - flops("mixed", "8,0") == pytest.approx(12 * 4 * 8 * hidden_keys)
