"""Models that transformers wrote, of each family, through the commands."""

import json
import shutil

import numpy as np
import pytest

from common.checkpoints.adapters import peft_reader, peft_settings, write_peft
from common.checkpoints.catalog import manifest_only
from common.checkpoints.hf_folder import write_tensors
from common.checkpoints.merging import merged
from common.checkpoints.stored import open_weights
from common.config.build import assemble
from common.data.tokenizer import ByteTokenizer
from common.errors import InputError
from common.tools.cli import export
from tests.outputs import edit_json, short_run
from tests.stored_models import DEEPSEEK, HYBRID, save_llama, token_losses
from tests.support import column, run_forked, train

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
MIXED = ["sliding_attention", "full_attention"]
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}
WINDOWS = {"sliding_window": 9, "layer_types": MIXED}
TWO_TABLES = {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 30.0}}
SCALES = {"embedding_multiplier": 3, "attention_multiplier": 0.2, "residual_multiplier": 0.4, "logits_scaling": 2}
DENSE = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "shared_intermediate_size": 24, "mamba_n_heads": 2}
SHARED = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "shared_expert_intermediate_size": 6}
MODELS = {
    "Llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN | {"attention_factor": 1.4}},
    "Qwen2": {"rope_parameters": YARN | {"mscale": 3.0, "mscale_all_dim": 0.5, "truncate": False}},
    "Qwen3": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "attention_bias": True},
    "Mistral": {"sliding_window": 9},
    "Ministral": {"sliding_window": 9, "layer_types": MIXED},
    "SmolLM3": {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 3},
    "Qwen3Moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "mlp_only_layers": [0]},
    "Mixtral": {"num_local_experts": 3, "sliding_window": 9},
    "Gemma3Text": WINDOWS | {"rope_parameters": TWO_TABLES, "query_pre_attn_scalar": 5},
    "Olmo2": {"attention_bias": True},
    "Olmo3": WINDOWS | {"rope_parameters": TWO_TABLES},
    "Granite": SCALES,
    "GraniteMoeHybrid": SCALES | DENSE | {"position_embedding_type": "rope"},
    "GptOss": WINDOWS | {"num_local_experts": 3, "num_experts_per_tok": 2, "swiglu_limit": 1.5},
    "Qwen3Next": HYBRID | SHARED | {"mlp_only_layers": [1], "rope_parameters": dict(YARN), "attention_bias": True},
    "Qwen3_5MoeText": HYBRID | SHARED | {"rope_parameters": dict(YARN), "linear_conv_kernel_dim": 3},
    "DeepseekV3": DEEPSEEK | {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 2.0}},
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
    assert f"exports as {type(model).__name__}" in printed
    expected = token_losses(model, windows)
    assert column(tmp_path / "run") == pytest.approx([expected.mean()], rel=1e-5)

    run_forked("common", "export", tmp_path / "run", tmp_path / "out")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert type(exported) is type(model)
    np.testing.assert_allclose(token_losses(exported, windows), expected, rtol=1e-5)


@pytest.mark.parametrize("family", ["Gemma3Text", "GptOss"])
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_text_from_a_cache_that_keeps_only_the_window_is_that_of_transformers(backend, family, tmp_path):
    import torch

    model = save_llama(tmp_path, family, **MODELS[family], max_position_embeddings=1024, tie_word_embeddings=False)
    model.lm_head.weight.data[256:] = 0  # so that the end token never wins
    model.save_pretrained(tmp_path)
    prompt = "A window slides over the keys, one at a time. " * 12  # the cache wraps twice
    ids = torch.tensor([list(prompt.encode())])
    tokens = model.generate(ids, max_new_tokens=30, do_sample=False, suppress_tokens=list(range(256, 272)))
    expected = ByteTokenizer().decode(tokens[0, ids.shape[1] :].tolist()).replace("\r", "\n")
    printed = run_forked(f"{backend}_impl.generate", tmp_path, "--prompt", prompt, "--max_new_tokens=30", "--top_k=1")
    assert len(set(expected)) > 8 and expected in printed


def save_vision_model(folder, original_names):
    import transformers

    text = save_llama(folder, "Gemma3Text", **MODELS["Gemma3Text"])
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text.config.to_dict(), vision_config=vision, mm_tokens_per_image=4)
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.model.vision_tower.half()
    model.save_pretrained(folder, save_original_format=original_names)
    edit_json(folder / "preprocessor_config.json", size=8)
    return model


def save_hybrid_vision_model(folder):
    """As published: the experts fused, and a further layer that transformers does not load."""
    import torch
    import transformers
    from safetensors.torch import save_file

    rope = {"rope_type": "default", "mrope_section": [1, 1, 0], "mrope_interleaved": True}
    text = save_llama(folder, "Qwen3_5MoeText", **HYBRID | SHARED, rope_parameters=rope, mtp_num_hidden_layers=1)
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "num_position_embeddings": 4}
    config = transformers.Qwen3_5MoeConfig(text_config=text.config.to_dict(), vision_config=vision)
    model = transformers.Qwen3_5MoeForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    config.save_pretrained(folder)
    save_file(model.state_dict() | {"mtp.fc.weight": torch.randn(3, 2).half()}, folder / "model.safetensors")
    return model


def vision_in(folder):
    from safetensors.numpy import load_file

    tensors = {name: values for path in folder.glob("*.safetensors") for name, values in load_file(path).items()}
    return {name: (values.dtype, values.tobytes()) for name, values in tensors.items() if "language" not in name}


def test_a_vision_tower_outlives_its_source_and_every_kind_of_start(tmp_path):
    import transformers

    model = save_vision_model(source := tmp_path / "source", original_names=False)
    vision, stretch = vision_in(source), {"rope.factor": 4, "schedule.max_lr": 0}
    first = short_run(tmp_path / "first", {"checkpoint.init_from": source, "train.stop_at": 1} | stretch)
    shutil.rmtree(source)
    short_run(first, {})
    assert len({path.stat().st_ino for path in first.rglob("carried.safetensors")}) == 1
    export.run([str(first), str(tmp_path / "portable"), "--with_optimizer", "--max_file_mb=0.02"])
    branch = short_run(tmp_path / "branch", {"checkpoint.resume_from": tmp_path / "portable", "train.steps": 3})
    last = short_run(tmp_path / "last", {"checkpoint.init_from": branch, "lora.rank": 2, "schedule.max_lr": 0})
    for folder in (first, branch, tmp_path / "portable"):
        shutil.rmtree(folder)
    export.run([str(last), str(out := tmp_path / "out")])
    assert len(vision) > 20 and vision_in(out) == vision
    assert json.loads((out / "preprocessor_config.json").read_text()) == {"size": 8}

    model.config.text_config.rope_parameters["full_attention"]["factor"] = 4.0
    stretched = type(model)(model.config).eval()
    stretched.load_state_dict(model.state_dict())
    exported = transformers.AutoModelForImageTextToText.from_pretrained(out)
    tokens = np.random.default_rng(0).integers(0, 256, (1, 40))
    np.testing.assert_allclose(token_losses(exported, tokens), token_losses(stretched, tokens), rtol=1e-4)


def test_a_hybrid_inside_a_vision_model_exports_with_all_its_tensors_and_what_images_need(tmp_path):
    model = save_hybrid_vision_model(source := tmp_path / "source")
    run = short_run(tmp_path / "run", {"checkpoint.init_from": source, "schedule.max_lr": 0})
    export.run([str(run), str(out := tmp_path / "out")])
    assert "mtp.fc.weight" in vision_in(out) and vision_in(out) == vision_in(source)
    exported = type(model).from_pretrained(out)
    assert exported.config.text_config.rope_parameters == model.config.text_config.rope_parameters
    assert exported.config.text_config.mtp_num_hidden_layers == 1
    tokens = np.random.default_rng(0).integers(0, 256, (1, 40))
    np.testing.assert_allclose(token_losses(exported, tokens), token_losses(model, tokens), rtol=1e-4)


@pytest.mark.parametrize("backend", ["torch", "jax"])
@pytest.mark.parametrize(
    ("family", "changes", "mesh"),
    [
        ("Qwen3Next", HYBRID | SHARED, "cp=2 tp=2"),
        ("Qwen3_5Text", HYBRID | {"layer_types": ["linear_attention"] * 2}, "cp=1"),
        ("DeepseekV3", MODELS["DeepseekV3"] | {"q_lora_rank": None}, "cp=2"),
    ],
    ids=["hybrid", "no attention", "latent"],
)
def test_a_state_or_a_cache_continues_prompts_of_any_length_as_transformers_does(
    backend, family, changes, mesh, tmp_path
):
    import torch

    model = save_llama(tmp_path, family, **changes)
    random = np.random.default_rng(0)
    prompts = [random.integers(0, 256, length).tolist() for length in (1, 2, 3, 42, 43, 44, 121, 161)]
    flags = [f"--parallel.{setting}" for setting in mesh.split()]
    run_forked("tests.greedy", backend, tmp_path, json.dumps(prompts), *flags)
    for prompt, output in zip(prompts, json.loads((tmp_path / "greedy.json").read_text()), strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + output]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        assert output and output == logits.argmax(dim=1).tolist()


STACKED = ["q_proj", "up_proj", "input_linear"]
OF_HYBRIDS = ["q_proj", "out_proj", "shared_expert.up_proj", "shared_expert.down_proj"]
ADAPTED = {
    "Gemma3": (lambda folder: save_vision_model(folder, True), STACKED),
    "Granite4": (lambda folder: save_llama(folder, "GraniteMoeHybrid", **MODELS["GraniteMoeHybrid"]), STACKED),
    "Qwen3Next": (
        lambda folder: save_llama(folder, "Qwen3Next", **HYBRID | SHARED),
        [*OF_HYBRIDS, "in_proj_qkvz", "in_proj_ba"],
    ),
    "Qwen3_5Moe": (save_hybrid_vision_model, [*OF_HYBRIDS, "in_proj_qkv", "in_proj_z", "in_proj_a"]),
}
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"]


def saver(family):
    return lambda folder: save_llama(folder, family, **MODELS[family])


ON_EXPERTS = {
    "Mixtral's experts alone": (saver("Mixtral"), [], EXPERTS),
    "Qwen3Moe's experts": (saver("Qwen3Moe"), ["mlp.gate_proj", "mlp.up_proj"], EXPERTS),
    "GptOss's experts": (saver("GptOss"), ["q_proj"], EXPERTS),
    "Qwen3Next's experts": (*ADAPTED["Qwen3Next"], EXPERTS),
    "Qwen3_5Moe's experts": (*ADAPTED["Qwen3_5Moe"], EXPERTS),
    "DeepseekV3's experts": (saver("DeepseekV3"), LATENT, EXPERTS),
    "experts by bare names": (saver("DeepseekV3"), ["o_proj", "gate_proj", "up_proj", "down_proj"]),
}


@pytest.mark.parametrize("family", ADAPTED | ON_EXPERTS)
def test_adapters_come_and_go_under_the_names_that_peft_has_for_the_class(family, tmp_path):
    import peft
    import torch

    folder, adapter, out = tmp_path / "base", tmp_path / "adapter", tmp_path / "out"
    save, targets, *stacked = (ADAPTED | ON_EXPERTS)[family]
    model = save(folder)
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets, trainable_token_indices=[5])
    config.target_parameters = stacked[0] if stacked else None
    theirs = peft.get_peft_model(model, config)
    for name, parameter in theirs.named_parameters():
        if parameter.requires_grad and "vision" not in name:
            torch.nn.init.normal_(parameter, std=0.3)
    theirs.save_pretrained(adapter)
    base = open_weights(str(folder), "base", manifest_only)
    ours, frozen = assemble(base.settings | peft_settings(adapter, base.family)).model, base.plain_reader()
    thin = peft_reader(adapter, ours, frozen, base.family)

    def read(kind, entry, start, stop):
        return (thin if entry.is_adapter else frozen)(kind, entry, start, stop)

    out.mkdir()
    write_peft(out, read, ours, "float32", None, base.family)
    back = peft.PeftModel.from_pretrained(type(model).from_pretrained(folder, dtype=torch.float32), out)
    tokens = np.random.default_rng(0).integers(0, 8, (1, 20))
    np.testing.assert_allclose(token_losses(back, tokens), token_losses(theirs, tokens), rtol=1e-4)
    assert bool(back.peft_config["default"].target_parameters) == (family in ON_EXPERTS)

    def in_small_pieces(kind, entry, start, stop):
        assert stop - start <= entry.size // (entry.experts or 1)
        return read(kind, entry, start, stop)

    out = tmp_path / "merged"
    write_tensors(out, merged(in_small_pieces, ours), "weights", ours, "float32", 10**9, base.carried())
    shutil.copy(folder / "config.json", out)
    whole = type(model).from_pretrained(out, dtype=torch.float32)
    np.testing.assert_allclose(token_losses(whole, tokens), token_losses(theirs, tokens), rtol=1e-4)

    if family == "Gemma3":
        torch.nn.init.ones_(next(x for name, x in theirs.named_parameters() if "vision" in name and "lora_B" in name))
        theirs.save_pretrained(adapter)
        with pytest.raises(InputError, match="the vision tower is only carried"):
            peft_reader(adapter, ours, frozen, base.family)


def test_mxfp4_is_widened_as_transformers_widens_it(tmp_path):
    import torch
    from safetensors.torch import load_file, save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    save_llama(plain := tmp_path / "plain", "GptOss", **MODELS["GptOss"], intermediate_size=64)
    packed = shutil.copytree(plain, tmp_path / "packed")
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    wide, narrow = load_file(plain / "model.safetensors"), load_file(plain / "model.safetensors")
    for name in [name for name in wide if name.endswith("_proj")]:
        experts, columns, rows = narrow.pop(name).shape
        blocks = narrow[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = narrow[f"{name}_scales"] = torch.randint(118, 130, blocks.shape[:-1], dtype=torch.uint8)
        wide[name] = convert_moe_packed_tensors(blocks, scales)
    save_file(wide, plain / "model.safetensors")
    save_file(narrow, packed / "model.safetensors")
    assert_same_ranges(packed, plain)


def assert_same_ranges(packed, plain):
    theirs, ours = (open_weights(str(folder), "model", manifest_only) for folder in (plain, packed))
    expected, found = theirs.plain_reader(), ours.plain_reader()
    for entry in ours.table:
        whole = expected("weights", entry, 0, entry.size)
        for start, stop in ((0, entry.size), (entry.size // 3 - 1, entry.size - 1)):
            np.testing.assert_array_equal(found("weights", entry, start, stop), whole[start:stop])


@pytest.mark.parametrize(("family", "fused"), [("DeepseekV3", False), ("Qwen3Moe", True)])
def test_fp8_is_widened_by_blocks_that_need_not_divide_and_what_never_trains_stays_as_it_came(
    family, fused, tmp_path, capsys
):
    import torch
    from safetensors.torch import load_file, save_file

    model = save_llama(plain := tmp_path / "plain", family, **MODELS[family])
    model.save_pretrained(plain, save_original_format=not fused)
    packed = shutil.copytree(plain, tmp_path / "packed")
    edit_json(packed / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [5, 7]})
    wide, narrow = load_file(plain / "model.safetensors"), load_file(plain / "model.safetensors")
    for name in [name for name in wide if "_proj" in name]:
        *experts, rows, columns = wide[name].shape
        narrow[name] = wide[name].to(torch.float8_e4m3fn)
        scales = narrow[f"{name}_scale_inv"] = 0.5 + torch.rand(*experts, -(-rows // 5), -(-columns // 7))
        factors = scales.repeat_interleave(5, -2).repeat_interleave(7, -1)
        wide[name] = narrow[name].float() * factors[..., :rows, :columns]
    if family == "DeepseekV3":
        narrow |= {name.replace("s.1.", "s.2.", 1): x.clone() for name, x in narrow.items() if "layers.1." in name}
    save_file(wide, plain / "model.safetensors")
    save_file(narrow, packed / "model.safetensors")
    assert_same_ranges(packed, plain)
    if family != "DeepseekV3":
        return
    run = short_run(tmp_path / "run", {"checkpoint.init_from": packed})
    export.run([str(run), str(out := tmp_path / "out"), "--dtype=bf16"])
    assert "as it came, in F32, F8_E4M3" in capsys.readouterr().out
    written = load_file(out / "model.safetensors")
    for name in [name for name in narrow if "layers.2." in name or "correction" in name]:
        assert torch.equal(written[name].view(torch.uint8), narrow[name].view(torch.uint8))
    assert not type(model).from_pretrained(out, output_loading_info=True)[1]["missing_keys"]


def test_a_window_may_change_its_size_but_not_move_a_layer_to_the_other_rope(tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "vocab_size": 272, "layer_types": MIXED}
    edit_json(tmp_path / "config.json", model_type="gemma3", text_config=sizes)
    flags = ["tests.numpy_impl.train", f"--checkpoint.init_from={tmp_path}", "--dry_run"]
    assert "with the vision tower unchanged" in run_forked(*flags, "--model.windows=8,0")
    assert "layer 1 the window 8 in place of 0" in run_forked(*flags, "--model.windows=8", status=2)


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
