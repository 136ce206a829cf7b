"""The hooks for the logits and for RoPE hold alike in training, evaluation and generation.

Expected values come from transformers, with linear RoPE scaling and the same function on its logits.
"""

import numpy as np
import pytest
import torch

import twinring
from common.errors import InputError
from common.model.rope import rope_tables
from common.plugins import load_plugins
from common.runs.samples import read_samples, sample_files
from tests.stored_models import save_llama, token_losses
from tests.support import column, run_forked

# It mixes columns that lie on different ranks of tp.
PLUGIN = """
def rope_angles(angles, positions, model, windowed):
    return angles / 4

def mixed(logits, model):
    capped = logits / (1 + abs(logits) / 5)
    return capped + 0.5 * capped[:, list(range(model.vocab_size))[::-1]]

torch_logits = jax_logits = mixed
"""
LENGTH, IDS = 32, 271


def changed_model(folder, **changes):
    import transformers

    save_llama(folder, vocab_size=IDS, **changes)
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, rope_parameters=rope)
    exec(PLUGIN, hooks := {})
    model.lm_head.register_forward_hook(lambda _, __, x: hooks["mixed"](x.flatten(0, 1), model.config).view_as(x))
    return model


@pytest.mark.slow
@pytest.mark.parametrize("mesh", ["tp=2", pytest.param("cp=2 pp=2", marks=pytest.mark.thorough)])
def test_the_loss_its_gradient_the_score_and_the_text_are_those_of_the_changed_model(backend, mesh, tmp_path):
    model, teacher = changed_model(tmp_path / "model"), save_llama(tmp_path / "teacher", "Qwen2", vocab_size=IDS)
    (tmp_path / "mine.py").write_text(PLUGIN)
    (tmp_path / "prompts.txt").write_text("The tide")
    tokens = np.arange(LENGTH + 1) ** 2 % 251
    np.save(tmp_path / "tokens.npy", tokens.astype(np.uint16))
    flags = [f"--run.plugins={tmp_path}/mine.py", "--run.device=cpu", *(f"--parallel.{one}" for one in mesh.split())]
    job = {"checkpoint.init_from": tmp_path / "model", "distill.teacher": tmp_path / "teacher"}
    job |= {"data.train": tmp_path / "tokens.npy", "data.val": tmp_path / "val.npy", "data.seq_len": LENGTH}
    job |= {"train.steps": 1, "train.global_batch_tokens": LENGTH, "run.dir": tmp_path / "run", "parallel.dp": 1}
    job |= {"eval.prompts": tmp_path / "prompts.txt", "eval.new_tokens": 8, "data.document_mask": False}
    np.save(tmp_path / "val.npy", tokens[::-1].astype(np.uint16))
    run_forked(f"{backend}_impl.train", *flags, *(f"--{name}={value}" for name, value in job.items()))

    ids = torch.tensor(tokens[None])
    ours, theirs = (one(ids[:, :-1]).logits[0].log_softmax(-1) for one in (model, teacher))
    loss = torch.nn.functional.nll_loss(ours, ids[0, 1:])
    divergence = (theirs.exp() * (theirs - ours)).sum(-1).mean()
    gradients = torch.autograd.grad((loss + divergence) / 2, [*model.parameters()])
    norm = torch.stack([gradient.norm() for gradient in gradients]).norm()
    found = [column(tmp_path / "run", name)[0] for name in ("loss", "distill_loss", "grad_norm")]
    assert found == pytest.approx([loss.item(), divergence.item() / 2, norm.item()], rel=2e-5)
    first_validation = column(tmp_path / "run", "val_loss", "eval.csv")[0]
    assert first_validation == pytest.approx(token_losses(model, [tokens[::-1]]).mean(), rel=2e-5)

    prompt = torch.tensor([[*b"The tide"]])
    new = model.generate(prompt, max_new_tokens=8, do_sample=False, suppress_tokens=[*range(257, IDS)])[0, 8:]
    (sample,) = read_samples(sample_files(tmp_path / "run")[0])
    assert sample.answer == bytes(new.tolist()).decode(errors="replace")
    with pytest.raises(InputError, match="the plugin mine"):
        twinring.export(tmp_path / "run", tmp_path / "out")


@pytest.fixture
def plugin(tmp_path):
    yield lambda source: (tmp_path / "mine.py").write_text(source) and load_plugins([str(tmp_path / "mine.py")])
    load_plugins(())


def test_the_rope_hook_gets_flat_positions_and_each_table_in_turn(plugin):
    plugin(
        "def rope_angles(angles, positions, model, windowed):\n    return 0 * angles + windowed * positions[:, None]"
    )
    config = twinring.load_config(
        "demo", {"model.windows": (4, 0), "model.window_rope_theta": 100, "model.head_dim": 4}
    )
    cosines, _ = rope_tables(config.rope, config.model, np.array([[3], [5]]))
    assert cosines == pytest.approx(np.cos([[[0, 0, 3, 3]], [[0, 0, 5, 5]]]))


def test_a_hook_that_returns_another_shape_is_refused(plugin):
    plugin("def rope_angles(angles, positions, model, windowed):\n    return angles[0]")
    config = twinring.load_config("demo", {"model.head_dim": 4})
    with pytest.raises(InputError, match=r"rope_angles was given the shape \(3, 2\), and returned \(2,\)"):
        rope_tables(config.rope, config.model, np.arange(3))
