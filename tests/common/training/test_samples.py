"""`eval.prompts`: the answers reach the run folder, the report and both trackers, and stay text in each."""

import html
import json
import signal
import sys

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

import twinring
from common.config.build import load_config
from common.runs.samples import Sample, read_samples, sample_files, write_samples
from common.step.backend import BACKENDS
from common.training.trackers import Trackers
from tests.chats import chat_tokenizer, turns, write_records
from tests.stored_models import save_llama
from tests.support import column, run_forked, train
from tests.wandb_server import private_wandb

MARKUP = "# a\n<script>alert(1)</script>\n\n```\n![x](http://127.0.0.1/x.png) **b** &amp;\r<img src=x>"
ASKED = {"train.steps": 6, "eval.every": 2, "eval.new_tokens": 5, "log.tensorboard": True}


def on_the_board(folder, tag):
    events = EventAccumulator(str(folder / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    return [(event.step, event.tensor_proto.string_val[0].decode()) for event in events.Tensors(tag)]


@pytest.mark.slow
def test_each_validation_answers_once_and_the_run_trains_as_without(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text("def \n" + "x" * 30)
    run, asked = tmp_path / "run", ASKED | {"eval.prompts": "prompts.txt", "eval.temperature": 1, "parallel.dp": 2}
    train("numpy", tmp_path / "plain", {"parallel.dp": 2})
    assert f"samples after 2 steps: {run}/samples/step_000002.json" in train("numpy", run, asked | {"train.stop_at": 2})
    write_samples(run, 5, [Sample("of a start that was killed", "", False)])
    monkeypatch.chdir(run)
    train("numpy", run, ASKED | {"parallel.dp": 2})
    assert [*sample_files(run)] == [2, 4, 6] == [step for step, _ in on_the_board(run, "samples/2")]
    short, long = read_samples(sample_files(run)[6])
    assert (short.prompt, long.prompt) == ("def ", "x" * 30)
    assert 2 < len(short.answer) <= 5 and len(long.answer) <= 2  # what data.seq_len leaves
    assert column(run) == column(tmp_path / "plain")


def signal_in_the_samples():
    from tests.numpy_impl.backend import NumpyBackend

    prefill = NumpyBackend.prefill
    NumpyBackend.prefill = lambda *given: signal.raise_signal(signal.SIGTERM) or prefill(*given)


@pytest.mark.slow
def test_a_signal_ends_the_samples_and_the_run_saves(tmp_path):
    (tmp_path / "prompts.txt").write_text("def ")
    said = train(
        "numpy", tmp_path / "run", ASKED | {"eval.prompts": tmp_path / "prompts.txt"}, before=signal_in_the_samples
    )
    assert "no samples at step 2" in said and not sample_files(tmp_path / "run")
    assert (tmp_path / "run/checkpoints/step_000003").is_dir()


@pytest.mark.slow
def test_prompts_that_cannot_be_answered_are_refused_before_a_step(tmp_path):
    (tmp_path / "prompts.txt").write_text("a\n" + "x" * 32)
    said = train("numpy", tmp_path / "run", {"eval.prompts": tmp_path / "prompts.txt"}, status=2)
    assert "prompt 2 of eval.prompts" in said and "data.seq_len=32" in said
    assert "--eval.prompts=none" in train("numpy", tmp_path / "run", {"eval.prompts": tmp_path / "gone"}, status=2)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.thorough
@pytest.mark.parametrize("backend", BACKENDS)
def test_the_answers_are_those_of_transformers_with_the_trained_weights(backend, tmp_path):
    import transformers

    save_llama(tmp_path / "model", "Mistral", sliding_window=9, max_position_embeddings=128, eos_token_id=259)
    tokenizer = chat_tokenizer(tmp_path / "model")
    prompts = write_records(tmp_path / "prompts.jsonl", ["The tide", "a", "é" * 40, "b", {"messages": turns("Why?")}])
    twinring.prepare(prompts.with_name("model") / "config.json", tmp_path / "data", tmp_path / "model", format="text")
    shape = {f"model.{name}": x for name, x in {"n_heads": 4, "n_kv_heads": 2, "vocab_size": 272}.items()}
    mesh = {"parallel.cp": 2, "parallel.dp": 2, "parallel.sharding": "fsdp", "train.micro_batch_size": 1}
    job = {"checkpoint.init_from": tmp_path / "model", "data.train": tmp_path / "data", "eval.prompts": prompts}
    job |= {"data.seq_len": 128, "train.global_batch_tokens": 256, "train.steps": 2, "eval.new_tokens": 6}
    flags = [f"--{name}={value}" for name, value in (job | mesh | shape).items()]
    run_forked(
        f"{backend}_impl.train", *flags, "--run.device=cpu", "--schedule.max_lr=0.02", f"--run.dir={tmp_path}/run"
    )
    trained = twinring.export(tmp_path / "run", tmp_path / "trained")
    for step, folder in ((0, tmp_path / "model"), (2, trained)):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        samples = read_samples(sample_files(tmp_path / "run")[step])
        assert len(samples) == 5 and samples[-1].prompt == "<|open|>user\nWhy?<|end|>\n<|open|>assistant\n"
        for sample in samples:
            ids = tokenizer(sample.prompt, return_tensors="pt").input_ids
            limits = {"max_new_tokens": 6, "eos_token_id": [259, 261], "suppress_tokens": [*range(264, 272)]}
            new = model.generate(ids, do_sample=False, **limits)[0, ids.shape[1] :].tolist()
            assert sample.ended == (new[-1] in (259, 261))
            assert sample.answer == tokenizer.decode(new[:-1] if sample.ended else new)


def test_markup_stays_text_in_the_report(tmp_path):
    (tmp_path / "metrics.csv").write_text("step,loss\n")
    for step in range(10, 100, 10):
        write_samples(tmp_path, step, [Sample("<h1>prompt</h1>", f"{MARKUP} at {step}", True)])
    page = twinring.report(tmp_path, tmp_path / "report").read_text()
    assert not any(tag in page for tag in ("<script", "<img src", "<h1>prompt"))
    assert page.count(html.escape("<h1>prompt</h1>")) == 1 and page.count(html.escape("<script>alert(1)")) == 5
    assert page.index("at 90") < page.index("at 50") < page.index("at 10")


@pytest.mark.slow
def test_markup_stays_text_in_both_trackers(tmp_path, monkeypatch):
    private_wandb(monkeypatch, tmp_path, "http://127.0.0.1:9")
    monkeypatch.setenv("WANDB_MODE", "offline")
    warnings = []
    with Trackers(warnings.append) as trackers:
        trackers.start(load_config("demo", {"log.tensorboard": True, "log.wandb": True}), tmp_path, "id", {})
        trackers.write_samples(3, [Sample(MARKUP, MARKUP, True)])
    sys.modules["wandb"].teardown()
    ((step, markdown),) = on_the_board(tmp_path, "samples/1")
    shown = markdown_to_safe_html(markdown)
    assert step == 3 and not any(tag in shown for tag in ("<script", "<img", "<h1", "<strong>b"))
    assert html.unescape(shown).count(MARKUP.replace("\r", "\\r")) == 2
    (table,) = tmp_path.glob("wandb/offline-run-*/files/media/table/samples*.json")
    assert json.loads(table.read_text())["data"] == [[3, MARKUP, MARKUP, True]] and not warnings
