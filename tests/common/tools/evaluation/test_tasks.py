import json
import shutil

import pytest

from common.runs.lock import RunLock
from common.runs.tables import read_rows
from common.step.backend import BACKENDS
from common.tools.report.records import read_records
from tests.stored_models import save_llama
from tests.support import column, run_forked, train

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("stored_models")]
LONG = {"max_position_embeddings": 1024}
WINDOWS = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
thorough = pytest.mark.thorough


def evaluate(backend, model, out, *more, status=0):
    return run_forked(
        f"{backend}_impl.evaluate", model, "--out", out, "--tasks=vt", "--lengths=601", *more, status=status
    )


def samples(out):
    return [json.loads(line) for line in (out / "samples.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("family", "changes", "mesh"),
    [
        ("Qwen2", WINDOWS, "cp=2"),
        pytest.param("GptOss", EXPERTS, "cp=2 cp_mode=ulysses dp=2 sharding=fsdp", marks=thorough),
        pytest.param("Mixtral", EXPERTS, "cp=2 cp_mode=allgather tp=2 ep=2", marks=thorough),
    ],
    ids=["windows", "ulysses", "experts"],
)
def test_on_any_mesh_each_token_is_the_one_that_transformers_finds_likeliest(backend, family, changes, mesh, tmp_path):
    import torch

    model = save_llama(tmp_path / "model", family, **LONG | changes)
    flags = [f"--parallel.{setting}" for setting in mesh.split()]
    evaluate(backend, tmp_path / "model", tmp_path / "out", "--trials=3", "--train.micro_batch_size=2", *flags)
    found = samples(tmp_path / "out")
    assert len({tuple(sample["prompt_ids"]) for sample in found}) == 3
    for sample in found:
        prompt, output = sample["prompt_ids"], sample["output_ids"]
        assert 256 not in output[:-1] and (len(output) == 30 or output[-1] == 256)
        with torch.no_grad():
            logits = model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
        assert (logits.max(dim=1).values - logits[range(len(output)), output]).max() < 1e-3


@pytest.fixture(scope="module")
def evaluated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    save_llama(folder / "model", **LONG)
    return folder, evaluate("torch", folder / "model", folder / "out", "--trials=3")


def test_the_results_are_a_table_a_chart_and_a_plain_word_on_what_they_are(evaluated):
    folder, printed = evaluated
    assert (folder / "out/tasks.csv").read_text().splitlines()[0] == "task,length,score,low,high,trials"
    assert column(folder / "out", "high", "tasks.csv") == pytest.approx([0.5615], abs=1e-4)  # of 0 in 3
    assert (folder / "out/tasks.png").read_bytes()[1:4] == b"PNG"
    assert "under 601" in printed and "not its official ones" in printed


def test_it_goes_on_from_a_line_that_a_kill_cut_short(evaluated, tmp_path):
    folder, _ = evaluated
    out = shutil.copytree(folder / "out", tmp_path / "out")
    lines = (out / "samples.jsonl").read_text().splitlines(keepends=True)
    (out / "samples.jsonl").write_text(lines[0] + lines[1][:100])
    assert "asking 2 questions; 1 more answered" in evaluate("torch", folder / "model", out, "--trials=3")
    assert samples(out) == samples(folder / "out")


def test_answers_of_another_model_seed_or_job_are_never_mixed_in(evaluated, tmp_path):
    folder, _ = evaluated
    before = samples(folder / "out")
    save_llama(tmp_path / "other", initializer_range=0.2, **LONG)
    assert "under another model" in evaluate("torch", tmp_path / "other", folder / "out", status=2)
    assert "under another run.seed" in evaluate("torch", folder / "model", folder / "out", "--run.seed=1", status=2)
    lock = RunLock(folder / "out", print)
    assert f"--out={folder / 'out'} is in use" in evaluate("torch", folder / "model", folder / "out", status=2)
    lock.release()
    assert samples(folder / "out") == before


def test_the_chat_template_wraps_the_question_and_the_answer_has_begun(evaluated, tmp_path):
    model = shutil.copytree(evaluated[0] / "model", tmp_path / "model")
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    evaluate("torch", model, tmp_path / "out", "--trials=1", "--chat")
    prompt = bytes(samples(tmp_path / "out")[0]["prompt_ids"])
    assert prompt.startswith(b"[user]Follow") and b"?<|endoftext|>[assistant]The 5 variables" in prompt


IN_A_RUN = {"data.seq_len": 600, "train.global_batch_tokens": 1200, "train.steps": 4, "eval.every": 2}
ASKED = {"eval.tasks": "vt", "eval.task_trials": 2}


@pytest.mark.parametrize("backend", ["numpy", *(pytest.param(name, marks=thorough) for name in BACKENDS)])
def test_a_run_scores_tasks_once_at_each_validation_and_trains_as_without(backend, tmp_path):
    settings = IN_A_RUN | ({} if backend == "numpy" else {"parallel.cp": 2, "parallel.sharding": "fsdp"})
    train(backend, tmp_path / "plain", settings)
    train(backend, tmp_path / "run", settings | ASKED | {"train.stop_at": 3})
    assert "tasks after 4 steps: vt@600 0%" in train(backend, tmp_path / "run", settings | ASKED)
    assert [row["step"] for row in read_rows(tmp_path / "run/tasks.csv")] == ["2", "4"]
    assert column(tmp_path / "run") == column(tmp_path / "plain")


def test_a_report_overlays_the_scores_of_a_run_and_of_an_evaluation(evaluated, tmp_path):
    run = shutil.copytree(evaluated[0] / "out", tmp_path / "run")
    (run / "tasks.csv").write_text("step,task,length,score\n2,vt,600,0.25\n4,vt,600,0.5\n4,cwe,600,1\n6,v")
    assert [row["score"] for row in read_records([run])[0].last_scores()] == [0.5, 1]
    run_forked("common", "report", run, evaluated[0] / "out", "--out", tmp_path / "report")
    assert (tmp_path / "report/tasks.png").read_bytes()[1:4] == b"PNG"


def test_a_run_refuses_tasks_that_it_could_not_ask_before_it_trains(tmp_path):
    assert "a length of 32 is too short" in train("numpy", tmp_path / "run", ASKED, status=2)
    assert not (tmp_path / "run/metrics.csv").exists()
