"""Expected values are those of the harness's own model for transformers. Its tasks here are local files."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import twinring
from common.data.tokenizer import ByteTokenizer
from common.runs.tables import read_results
from common.tools.evaluation.harness import _save, split_names
from common.tools.harness.model import HarnessModel
from common.tools.harness.requests import Subject
from tests.chats import PLAIN, chat_tokenizer, turns, write_records
from tests.stored_models import HYBRID, save_llama
from tests.support import ROOT, environment, run_forked
from twinring.lm_eval import TwinringLM

thorough = pytest.mark.thorough
TEXT = "The tide comes in twice a day, and the boats go out with it. "
REQUESTS = {
    "loglikelihood": [(TEXT * 4, "The tide"), ("", "Boats"), ("Two and two is ", "four"), (TEXT, " é"), ("a", "y")],
    "loglikelihood_rolling": [(TEXT * 5,), ("é",)],
    "generate_until": [
        (TEXT * 4, {"until": ["\n"], "max_gen_toks": 6}),
        *((TEXT[:size], {"until": [*"abcdefghij"], "max_gen_toks": 12, "do_sample": False}) for size in (1, 9, 40)),
    ],
}
ALL_LOSS = "def terms(terms, logits, targets):\n    return {'loss': 2 * terms['loss']}\n"


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"HF_HUB_OFFLINE": 1, "HF_DATASETS_OFFLINE": 1, "HF_DATASETS_CACHE": tmp_path / "cache"}.items():
        monkeypatch.setenv(name, str(value))


def ask(model, kind, arguments):
    return getattr(model, kind)([SimpleNamespace(args=one) for one in arguments])


def save_model(folder, family="Llama", **changes):
    ids = {"vocab_size": 264, "bos_token_id": 258, "eos_token_id": 259, "max_position_embeddings": 160}
    save_llama(folder, family, **ids | changes)
    chat_tokenizer(folder, PLAIN)
    return folder


def in_transformers(folder):
    from lm_eval.models.huggingface import HFLM

    return HFLM(str(folder), device="cpu", dtype="float32")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "family", "changes", "mesh"),
    [
        ("torch", "Mistral", {"sliding_window": 24}, {"cp": 2}),
        pytest.param("jax", "Mistral", {"sliding_window": 24}, {"cp": 2, "dp": 2}, marks=thorough),
        pytest.param("torch", "Qwen3_5Text", HYBRID, {"dp": 2, "pp": 2}, marks=thorough),
        pytest.param("jax", "Qwen3_5Text", HYBRID, {"tp": 2, "pp": 2}, marks=thorough),
    ],
    ids=["torch", "jax", "torch-hybrid", "jax-hybrid"],
)
def test_every_kind_of_request_on_a_mesh_whatever_a_plugin_calls_the_loss(backend, family, changes, mesh, tmp_path):
    folder = save_model(tmp_path / "model", family, **changes)
    (tmp_path / "doubled.py").write_text(f"{ALL_LOSS}torch_loss_terms = jax_loss_terms = terms")
    overrides = {f"parallel.{axis}": size for axis, size in mesh.items()} | {"run.plugins": "doubled.py"}
    theirs, before = in_transformers(folder), psutil.Process().children(recursive=True)
    with TwinringLM(folder, overrides, backend) as ours:
        scores, rolling, texts = ([ask(one, kind, REQUESTS[kind]) for one in (ours, theirs)] for kind in REQUESTS)
        likeliest = ask(ours, "generate_until", [("a", {"max_gen_toks": 40})])[0]
    assert psutil.Process().children(recursive=True) == before
    assert [score for score, _ in scores[0]] == pytest.approx([score for score, _ in scores[1]], rel=1e-4)
    assert [greedy for _, greedy in scores[0]] == [greedy for _, greedy in scores[1]]
    assert rolling[0] == pytest.approx(rolling[1], rel=1e-4)
    assert texts[0] == texts[1] and likeliest == ask(theirs, "generate_until", [("a", {"max_gen_toks": 40})])[0]
    with pytest.raises(twinring.InputError, match="ranks have ended"):
        ask(ours, "loglikelihood", [("a", "b")])


@pytest.fixture
def bigrams(tmp_path, monkeypatch):
    """A model for the NumPy backend, which after each letter finds the next the likeliest."""
    import torch

    monkeypatch.setattr("twinring.lm_eval.backend_named", lambda name: "tests.numpy")
    model = save_llama(tmp_path / "model", hidden_size=272)
    model.model.embed_tokens.weight.data, model.lm_head.weight.data = torch.eye(272), 9 * torch.eye(272).roll(1, 0)
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.slow
def test_greediness_stop_texts_and_sampling_and_a_rank_that_is_lost(bigrams):
    before = psutil.Process().children(recursive=True)
    with TwinringLM(bigrams, {"parallel.dp": 2}) as model:
        scores = ask(model, "loglikelihood", [("a", "bcd"), ("a", "bd")])
        assert [greedy for _, greedy in scores] == [True, False]
        asked = [("a", {"until": "ef", "max_gen_toks": 9}), ("p", {"max_new_tokens": 3})]
        assert ask(model, "generate_until", asked) == ["bcd", "qrs"]
        hot = {"do_sample": True, "temperature": 100.0, "max_gen_toks": 9}
        assert len(set(ask(model, "generate_until", [("a", hot)] * 3))) == 3
        assert ask(model, "generate_until", [("a", hot | {"top_k": 1})]) == ["bcdefghij"]
        started = set(psutil.Process().children(recursive=True)) - set(before)
        next(process for process in started if process.environ().get("RANK") == "1").kill()
        with pytest.raises(twinring.Fault, match="rank 1"):
            ask(model, "loglikelihood", [("a", "b")])
    assert psutil.Process().children(recursive=True) == before


@pytest.mark.slow
@thorough
def test_under_torchrun_every_process_gets_the_answers(bigrams, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os, types, twinring.lm_eval as ours\n"
        "ours.backend_named = lambda name: 'tests.numpy'\n"
        "with ours.TwinringLM('model', {'parallel.cp': 2}) as model:\n"
        "    (text,) = model.generate_until([types.SimpleNamespace(args=('a', {'max_gen_toks': 3}))])\n"
        "open(os.environ['RANK'], 'w').write(text)\n"
    )
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run([sys.executable, *torchrun, *rendezvous, "mine.py"], env=environment(), check=True, timeout=300)
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["bcd", "bcd"]


def test_bad_input_is_refused_before_any_rank_starts(tmp_path):
    with pytest.raises(twinring.InputError, match=r"optim\.beta1 does not apply here"):
        TwinringLM(tmp_path, {"optim.beta1": 0.5})


def echo(warnings):
    """It answers a prompt with the prompt."""
    subject = Subject(ByteTokenizer(), 257, 8, [256], [])
    return HarnessModel(subject, lambda asked: [bytes(ids).decode() for ids in asked["prompts"]], warnings.append)


def test_a_prompt_that_is_too_long_loses_its_beginning_and_that_is_said():
    warnings = []
    assert ask(echo(warnings), "generate_until", [(text, {"max_gen_toks": 3}) for text in ("ab", "abcdefg")]) == [
        "ab",
        "cdefg",
    ]
    assert len(warnings) == 1 and "1 prompt of 2" in warnings[0]


@pytest.mark.parametrize(
    ("kind", "arguments", "words"),
    [
        ("generate_until", ("a", {"max_gen_toks": 2, "num_beams": 4}), "num_beams=4, which Twinring lacks"),
        ("generate_until", ("a", {}), "256 new tokens .* raise data.seq_len"),
        ("loglikelihood", ("a", "b" * 9), "a continuation has 9 tokens"),
        ("loglikelihood", ("a", ""), "adds no token"),
    ],
)
def test_a_request_that_would_get_another_answer_than_it_means_is_refused(kind, arguments, words):
    with pytest.raises(twinring.InputError, match=words):
        ask(echo([]), kind, [arguments])


def test_our_own_names_come_first_and_without_the_extra_the_others_say_how_to_get_it(monkeypatch):
    assert split_names("vt, piqa,lm_eval:niah_single_1,all") == (["vt", "all"], ["piqa", "niah_single_1"])
    monkeypatch.setattr("common.tools.evaluation.harness.find_spec", lambda name: None)
    with pytest.raises(
        twinring.InputError, match=r"'niah'; use all, or some of niah_single_1.*pip install '.\[lm-eval"
    ):
        split_names("niah")


def test_no_request_outgrows_what_the_ranks_can_tell_each_other():
    sizes = []
    model = HarnessModel(
        Subject(ByteTokenizer(), 257, 2**21, [], []),
        lambda asked: sizes.append(len(asked["pairs"])) or [(0, True)] * sizes[-1],
    )
    model._log_likelihoods([([1] * (2**20 - 1), [2])] * 9, quiet=True)
    assert sizes == [4, 4, 1]


def test_another_length_of_ruler_adds_to_the_folder_and_its_mark_for_none_is_no_score(tmp_path):
    for values in ({"4096,none": 0.5}, {"4096,none": -1, "8192,none": 0.25}):
        _save(tmp_path, "ruler_vt", {"results": {"ruler_vt": values}, "n-shot": {}, "n-samples": {}})
    rows = read_results(tmp_path / "harness.csv")
    assert [(row["metric"], row["value"]) for row in rows] == [("4096", "0.5"), ("8192", "0.25")]
    assert len(list((tmp_path / "harness").iterdir())) == 2


def write_tasks(folder):
    """The manual's, and one for each other kind of request."""
    folder.mkdir()
    page = (ROOT / "docs/evaluation.md").read_text()
    (folder / "tides.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    records = [{"question": TEXT[n : 2 * n + 3], "choices": ["yes", "no", "é"], "answer": n % 3} for n in range(9)]
    write_records(folder.parent / "tides.jsonl", records)
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "tides.jsonl"}}, "test_split": "test"}
    prose = {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question", "num_fewshot": 0}
    reply = {"output_type": "generate_until", "doc_to_text": "question", "doc_to_target": "{{choices[answer]}}"}
    reply |= {"generation_kwargs": {"until": ["\n"], "max_gen_toks": 5}, "gen_prefix": "It is"}
    for name, task in (("prose", prose), ("=reply", reply)):
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **data, **task}))


@pytest.mark.slow
@thorough
@pytest.mark.parametrize(("backend", "chat"), [("torch", False), ("jax", True)])
def test_evaluate_gives_the_harness_s_scores_for_its_task_names(backend, chat, tmp_path):
    folder = save_model(tmp_path / "model", max_position_embeddings=640)
    write_tasks(tmp_path / "tasks")
    reference = f"""
import json, lm_eval, lm_eval.tasks
manager = lm_eval.tasks.TaskManager(include_path="tasks", include_defaults=False)
results = lm_eval.simple_evaluate(
    "hf", "pretrained=model,dtype=float32", ["tides", "prose", "=reply"], 1, device="cpu", limit=6,
    task_manager=manager, apply_chat_template={chat},
)
json.dump(results, open("wanted.json", "w"), default=str)
"""
    subprocess.run([sys.executable, "-c", reference], env=environment(), check=True, capture_output=True)
    wanted = json.loads((tmp_path / "wanted.json").read_text())
    asked = {
        "include_path": "tasks",
        "num_fewshot": 1,
        "limit": 6,
        "chat": chat,
        "lengths": np.array([600]),
        "trials": 1,
    }
    names = ["vt", "tasks/tides.yaml", "pros*e", "=reply"]
    found = twinring.evaluate(folder, {"parallel.cp": 2}, backend, tasks=names, out="out", **asked)
    values = {(row["task"].lstrip("'"), f"{row['metric']},{row['filter']}"): row["value"] for row in found.harness}
    assert len(values) == 6 and {row["documents"] for row in found.harness} == {6} and len(found.tasks) == 1
    assert values == pytest.approx({(task, name): wanted["results"][task][name] for task, name in values}, rel=1e-3)
    assert "\n'=reply," in (found.out / "harness.csv").read_text()
    ours = json.loads((found.out / "harness/_reply.json").read_text())["samples"]["=reply"]
    for name in ("arguments", "resps"):
        assert [sample[name] for sample in ours] == [sample[name] for sample in wanted["samples"]["=reply"]]


@pytest.mark.slow
@thorough
def test_a_wrong_name_or_a_task_without_its_data_ends_all_ranks_with_one_error(tmp_path):
    folder = save_model(tmp_path / "model")
    write_tasks(tmp_path / "tasks")
    (tmp_path / "tides.jsonl").unlink()
    for name, words in (("niah", "'niah'; use all, or some of"), ("tasks/tides.yaml", "tides.jsonl")):
        said = run_forked("torch_impl.evaluate", folder, "--tasks", name, "--parallel.cp=2", status=2)
        assert said.count("error:") == 1 and words in said and "Traceback" not in said


def test_a_last_message_is_left_open_for_the_model_to_go_on(tmp_path):
    from common.data.tokenizer import load_tokenizer

    theirs = chat_tokenizer(tmp_path)
    model = HarnessModel(Subject(load_tokenizer(tmp_path), 264, 8, [], []), list)
    wanted = theirs.apply_chat_template(turns("It is", "It is"), tokenize=False, continue_final_message=True)
    assert model.apply_chat_template(turns("It is", "It is"), add_generation_prompt=False) == wanted
