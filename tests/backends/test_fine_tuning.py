"""Conversations, LoRA and frozen weights through the commands, against transformers and peft."""

import json
import os
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from common.runs.run_folder import read_events
from experiments.helpers.harness import flags
from tests.chats import chat_tokenizer, turns, write_records
from tests.saboteur import POISON, nan_on_poison
from tests.stored_models import save_starved_experts
from tests.support import column, package, run_forked, train

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("fine-tuning")]
twinring = partial(run_forked, "twinring")


def load(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("chats")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=272, num_hidden_layers=2, initializer_range=0.1, eos_token_id=259, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "base")
    chat_tokenizer(folder / "base")
    records = [{"messages": turns(f"{n}" + "?" * (n % 23), "ab"[n % 2] * (1 + n % 3))} for n in range(24)]
    source = write_records(folder / "chats.jsonl", records)
    twinring("prepare", source, "--chat", "--out", folder / "chats", "--tokenizer", folder / "base")
    data = {"data.train": folder / "chats", "data.seq_len": 64, "train.global_batch_tokens": 256, "train.steps": 4}
    return data | {"checkpoint.init_from": folder / "base", "schedule.warmup_steps": 0, "schedule.max_lr": 0.01}


def tune(backend, folder, settings, status=0):
    return run_forked(
        f"{package(backend)}.train", *flags(settings | {"run.dir": folder, "run.device": "cpu"}), status=status
    )


def batch_of(run, step, *more):
    twinring("batch", run, "--step", step, "--out", run.parent / "batch.npz", *more)
    with np.load(run.parent / "batch.npz") as arrays:
        return {name: torch.tensor(arrays[name].astype(np.int64)) for name in arrays}


def summed_loss(model, batch):
    """Each document by itself."""
    total = 0
    for inputs, targets, counted, documents in zip(*batch.values(), strict=True):
        for mine in (documents == number for number in documents.unique()):
            losses = torch.nn.functional.cross_entropy(
                model(inputs[mine][None]).logits[0], targets[mine], reduction="none"
            )
            total = total + losses[counted[mine] > 0].sum()
    return total


def with_adapter(job, folder, **options):
    import peft

    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=2, lora_alpha=3, target_modules=["k_proj", "o_proj", "up_proj"], init_lora_weights=False, **options
    )
    model = peft.get_peft_model(load(job["checkpoint.init_from"]), config)
    model.save_pretrained(folder)
    return model


def test_lora_on_conversations_follows_peft_across_backends_and_exports_both_ways(backend, job, tmp_path):
    import peft

    model, run = with_adapter(job, tmp_path / "adapter", use_rslora=True), tmp_path / "run"
    settings = job | {"lora.init_from": tmp_path / "adapter", "data.val": job["data.train"], "eval.tokens": 10**6}
    (tmp_path / "preset.toml").write_text("[lora]\nrank = 16")
    settings["config"] = tmp_path / "preset.toml"
    assert "has 2; drop" in tune("numpy", run, settings | {"lora.rank": 16}, status=2)
    mesh = {"parallel.cp": 2, "parallel.sharding": "fsdp"}
    tune(backend, run, settings | mesh | {"train.stop_at": 2})
    shutil.rmtree(tmp_path / "adapter")
    tune("jax" if backend == "torch" else "torch", run, settings | {"parallel.cp": 1})
    learning = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, losses = torch.optim.AdamW(learning, betas=(0.9, 0.95), weight_decay=0.1), []
    for step, optimizer.param_groups[0]["lr"] in enumerate(column(run, "lr")):
        batch = batch_of(run, step)
        optimizer.zero_grad()
        losses.append(summed_loss(model, batch) / batch["counted"].sum())
        losses[-1].backward()
        torch.nn.utils.clip_grad_norm_(learning, 1.0)
        optimizer.step()
        assert column(run, "target_tokens")[step] == batch["counted"].sum()
    assert column(run) == pytest.approx([loss.item() for loss in losses], rel=1e-5)

    twinring("export", run, tmp_path / "light", "--adapter")
    twinring("export", run, tmp_path / "merged")
    for exported in (
        peft.PeftModel.from_pretrained(load(job["checkpoint.init_from"]), tmp_path / "light"),
        load(tmp_path / "merged"),
    ):
        torch.testing.assert_close(exported(batch["inputs"]).logits, model(batch["inputs"]).logits, atol=2e-4, rtol=0)
    tokenizer = chat_tokenizer(tmp_path / "tokenizer")
    assert tokenizer.convert_tokens_to_ids("<|end|>") in load(tmp_path / "merged").generation_config.eos_token_id
    total = count = 0
    for line in job["data.train"].with_suffix(".jsonl").read_text().splitlines():
        ids = torch.tensor(
            tokenizer.apply_chat_template(messages := json.loads(line)["messages"], return_dict=True)["input_ids"]
        )
        answer = len(messages[1]["content"]) + 1
        total += torch.nn.functional.cross_entropy(
            model(ids[None]).logits[0, -answer - 2 : -2], ids[-answer - 1 : -1], reduction="sum"
        ).item()
        count += answer
    assert column(run, "val_loss", "eval.csv")[-1] == pytest.approx(total / count, rel=1e-4)
    twinring("evaluate", run, "--out", tmp_path / "scores")
    assert column(tmp_path / "scores", "val_loss", "eval.csv") == pytest.approx([total / count], rel=1e-4)


def test_a_checkpoint_holds_only_what_trains_and_refuses_another_base(job, tmp_path):
    base, run = shutil.copytree(job["checkpoint.init_from"], tmp_path / "base"), tmp_path / "run"
    settings = job | {"checkpoint.init_from": base, "train.freeze": "embed,layers.0"}
    tune("torch", run, settings | {"train.stop_at": 2})
    held = json.loads((run / "checkpoints/step_000002/weights/index.json").read_text())
    assert "weights.layers.1.qkv" in held and not [name for name in held if "embed" in name or "layers.0" in name]
    assert "other lora.rank" in tune("torch", run, settings | {"lora.rank": 2}, status=2)
    model = load(base)
    model.model.layers[0].mlp.down_proj.weight.data[7, 9] += 1e-3
    moved = base.rename(tmp_path / "moved")
    assert f"its base {base} is missing" in tune("torch", run, settings, status=2)
    model.save_pretrained(base)
    for said in (tune("torch", run, settings, status=2), twinring("export", run, tmp_path / "out", status=2)):
        assert f"the base {base} has changed: its layers.0.down" in said
    tune("torch", run, settings | {"checkpoint.base": moved})
    twinring("export", run, tmp_path / "out")
    before, after = load(moved).state_dict(), load(tmp_path / "out").state_dict()
    assert all(torch.equal(before[name], after[name]) == ("embed" in name or "layers.0" in name) for name in before)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        ({"bias": "all"}, "bias"),
        ({"a_new_config": {"x": 1}}, "a_new_config"),
        ({"target_modules": ".*k_proj"}, "but this model needs none"),
        ({"r": 3}, "but this model needs (3, 32)"),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(job, tmp_path, change, words):
    with_adapter(job, tmp_path / "adapter")
    path = tmp_path / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert words in tune("torch", tmp_path / "run", job | {"lora.init_from": path.parent}, status=2)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("pattern", "words"), [("embedding", "matches no parameter"), ("*", "nothing would train")])
def test_freezing_nothing_or_everything_is_refused(tmp_path, pattern, words):
    assert words in train("numpy", tmp_path / "run", {"train.freeze": pattern}, status=2)


def test_long_conversations_are_never_cut_silently_and_a_step_without_targets_changes_nothing(job, tmp_path):
    short = job | {
        "data.seq_len": 32,
        "train.global_batch_tokens": 32,
        "data.shuffle": False,
        "checkpoint.every": 1,
        "checkpoint.keep": 0,
    }
    said = tune("numpy", tmp_path / "a", short, status=2)
    assert "13 of the 24 conversations" in said and "--data.too_long=drop" in said
    assert "13 that fit no window are dropped" in tune("numpy", tmp_path / "a", short | {"data.too_long": "drop"})
    tune("numpy", tmp_path / "b", short | {"data.too_long": "truncate", "train.steps": 8})
    counts = column(tmp_path / "b", "target_tokens")
    empty = counts.index(0, 1)
    saves = [(tmp_path / f"b/checkpoints/step_{step:06d}/weights/__0_0.distcp") for step in (empty, empty + 1)]
    assert max(counts) > 0 and len({len(save.read_bytes()) for save in saves}) == 1
    states = [json.loads((save.parents[1] / "manifest.json").read_text())["state"] for save in saves]
    assert states[0]["adam_steps"] == states[1]["adam_steps"] and not [
        e for e in read_events(tmp_path / "b") if e["kind"] == "skip"
    ]


def test_epochs_decide_the_steps_and_a_resume_on_another_mesh_goes_on_exactly(job, tmp_path):
    settings = {name: value for name, value in job.items() if name != "train.steps"} | {"train.global_batch_tokens": 64}
    assert "only the answers count; packed whole" in tune("numpy", tmp_path / "whole", settings | {"train.epochs": 2})
    assert sum(column(tmp_path / "whole", "target_tokens")) == 2 * sum(2 + n % 3 for n in range(24))
    tune("numpy", tmp_path / "cut", settings | {"train.epochs": 2, "train.stop_at": 5})
    tune("numpy", tmp_path / "cut", {"parallel.cp": 2})
    assert column(tmp_path / "cut") == column(tmp_path / "whole")
    assert "0 counted targets" in twinring("batch", tmp_path / "cut", "--step=1000")
    shown = twinring("batch", tmp_path / "cut", f"--step={len(column(tmp_path / 'cut')) - 1}")
    assert "=== row 0, document 0, positions 0 to" in shown and "assistant\n⟦" in shown and "<|end|>⟧" in shown


def test_batch_follows_a_rollback_and_shows_the_step_that_caused_it(tmp_path):
    tokens = np.arange(40, dtype=np.uint16).repeat(128)
    tokens[[3 * 128 + 5, 4 * 128 + 5, 5 * 128 + 5]] = POISON
    np.save(tmp_path / "tokens.npy", tokens)
    settings = {"data.train": tmp_path / "tokens.npy", "data.shuffle": False, "checkpoint.every": 2}
    train("numpy", run := tmp_path / "run", settings, before=nan_on_poison)
    assert [batch_of(run, step)["inputs"][0, 0] for step in (1, 2, 3)] == [1, 6, 7]
    assert batch_of(run, 3, "--rollbacks=0")["inputs"][0, 5] == POISON


def type_in(text):
    reader, writer = os.pipe()
    os.write(writer, text.encode())
    os.close(writer)
    os.dup2(reader, 0)


def test_a_conversation_in_the_terminal_is_that_of_transformers(backend, job, tmp_path):
    base = job["checkpoint.init_from"]
    model, tokenizer, messages = load(base), chat_tokenizer(tmp_path), [{"role": "system", "content": "be"}]
    arguments = [base, f"--backend={backend}", "--system=be", "--temperature=0", "--max_new_tokens=5", "--context=200"]
    said = twinring("generate", *arguments, before=partial(type_in, "one\n\ntwo\n"))
    for question in ("one", "two"):
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        ids = model.generate(
            prompt["input_ids"], do_sample=False, max_new_tokens=5, suppress_tokens=list(range(264, 272))
        )
        messages.append({"role": "assistant", "content": tokenizer.decode(ids[0, prompt["input_ids"].shape[1] :])})
        assert f"> {messages[-1]['content']}\n[5 tokens after a prompt of {prompt['input_ids'].shape[1]}" in said


def test_the_head_works_only_on_chunks_that_count():
    from torch.utils.flop_counter import FlopCounterMode

    from common.step.objective import Objective, Tokens
    from torch_impl.loss import Head, Loss

    one_rank = SimpleNamespace(tp=SimpleNamespace(size=1), compile=lambda function: function)
    loss = Loss(Objective(), one_rank, chunk_tokens=8)
    hidden, frozen = torch.randn(64, 8).double(), Head(None, torch.randn(20, 8).double())
    targets, weights = torch.full((64,), 3), (torch.arange(64) % 16 == 5).double() / 4
    with FlopCounterMode(display=False) as counter:
        few = loss.gradients(Tokens(hidden, targets, weights), frozen, counted=4)
    assert counter.get_total_flops() == 2 * (2 * 8 * 8 * 20)
    torch.testing.assert_close(few, loss.gradients(Tokens(hidden, targets, weights), frozen, counted=None))


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_lora_does_not_hang_when_every_token_goes_to_one_expert(backend, job, tmp_path):
    save_starved_experts(tmp_path / "base")
    chat_tokenizer(tmp_path / "base")
    settings = job | {"checkpoint.init_from": tmp_path / "base", "lora.rank": 2, "train.steps": 2}
    mesh = {"parallel.dp": 2, "parallel.cp": 2, "parallel.ep": 4, "speed.recompute": "full", "watchdog.timeout_s": 120}
    assert "experts get no adapter" in tune(backend, tmp_path / "spread", settings | mesh)
    tune("torch", tmp_path / "alone", settings)
    assert column(tmp_path / "spread", "expert_load") == [4, 4]
    for name in ("loss", "grad_norm", "balance_loss"):
        assert column(tmp_path / "spread", name) == pytest.approx(column(tmp_path / "alone", name), rel=1e-4)
