"""What a plugin's block gets from `linear`: adapters, biases, and whole matrices under tp."""

import csv

import pytest

from tests.backends.golden import job_in
from tests.support import column, train

pytestmark = pytest.mark.slow
SHORT = {"train.steps": 3, "schedule.warmup_steps": 0, "log.layers_every": 1}
# It norms the whole hidden width, has a bias of its own, multiplies once without `linear`, and looks at all logits.
WHOLE = """
import twinring

def block_parameters(rows, model, kind):
    own = [twinring.matrix("gate", 5, model.d_model, "mlp"), twinring.Parameter("gate_bias", (5,), init="ones")]
    return [*rows, *own]

def block(Block):
    class Changed(Block):
        def mlp(self, x):
            hidden = self.linear(x, self.gate_up, "mlp")[..., : self.model.ffn_hidden]
            hidden = hidden / (1 + (hidden**2).sum(-1)[..., None])
            gate = (self.linear(x, self.gate, "mlp") + self.gate_bias[...]).mean(-1)[..., None]
            return gate * self.linear(hidden, self.down, "mlp") + hidden @ self.down[...].T + super().mlp(x)

    return Changed

def loss_terms(terms, logits, targets):
    return terms | {"spread_loss": (logits**2).mean(-1)}

torch_block = jax_block = block
torch_loss_terms = jax_loss_terms = loss_terms
"""
# It shifts the tokens, has an attention of its own beside the stock one, and fills tp's padding by a pointwise step.
MIXING = """
import twinring

def block_parameters(rows, model, kind):
    by_head = twinring.matrix("turn", model.head_dim, model.head_dim, "wo")
    return [*rows, by_head, twinring.Parameter("down_bias", (model.d_model,), init="ones")]

def block(Block):
    class Changed(Block):
        def __call__(self, x, context):
            return super().__call__(x + x[:, [0, *range(x.shape[1] - 1)]], context)

        def attention(self, x, context):
            heads = self.linear(x, self.qkv).reshape(*x.shape[:2], 8, -1)
            out = self.linear(context.attend(heads[:, :, :4], heads[:, :, 4:6], heads[:, :, 6:], 0), self.turn)
            return self.linear(out.reshape(*x.shape[:2], -1), self.wo) + super().attention(x, context)

        def mlp(self, x):
            both = self.linear(x, "gate_up")
            return self.linear(1 + both[..., : both.shape[-1] // 2], "down") + super().mlp(x)

    return Changed

torch_block = jax_block = block
"""
RAW = """
def torch_block(Block):
    class Raw(Block):
        def mlp(self, x):
            return self.linear(x, self.gate_up, "mlp").chunk(2, dim=-1)[0] @ self.down.T + self.linear(
                x, self.gate_up, "mlp"
            )[..., -x.shape[-1] :]

    return Raw
"""


def gradient_norms(run):
    with (run / "layers.csv").open() as file:
        return {row["name"]: float(row["grad_norm"]) for row in csv.DictReader(file)}


def test_under_lora_the_manuals_plugin_has_adapters_that_all_learn(backend, tmp_path):
    train(backend, tmp_path / "run", job_in(tmp_path, SHORT | {"run.plugins": "relu2.py", "lora.rank": 4}))
    norms = gradient_norms(tmp_path / "run")
    assert {"layers.1.lora_down_b", "layers.1.lora_up_b"} <= norms.keys() and min(norms.values()) > 0


@pytest.mark.thorough
@pytest.mark.parametrize("tuning", [{}, {"lora.rank": 2, "lora.dropout": 0.2}], ids=["all weights", "LoRA"])
@pytest.mark.parametrize(
    ("plugin", "settings"),
    [
        (WHOLE, {"model.biases": ("mlp",), "model.norms": "both"}),
        (MIXING, {"model.n_experts": 2, "model.expert_layers": (True, False), "speed.mlp_chunk_tokens": 20}),
    ],
    ids=["by token", "mixing"],
)
def test_any_code_in_a_plugin_computes_the_same_under_tp(plugin, settings, tuning, tmp_path):
    (tmp_path / "mine.py").write_text(plugin)
    uneven = {"model.ffn_hidden": 47, "model.vocab_size": 271}
    job = job_in(tmp_path, SHORT | uneven | settings | tuning) | {"run.plugins": tmp_path / "mine.py"}
    train("torch", tmp_path / "alone", job)
    for backend in ("torch", "jax"):
        train(backend, tmp_path / backend, job | {"parallel.tp": 2})
        assert column(tmp_path / backend) == pytest.approx(column(tmp_path / "alone"), rel=1e-9)
        assert gradient_norms(tmp_path / backend) == pytest.approx(gradient_norms(tmp_path / "alone"), rel=1e-9)
    idle = {name for name, norm in gradient_norms(tmp_path / "alone").items() if not norm}
    assert idle <= {"layers.0.down_bias"}  # of a layer with experts


def test_an_adapter_that_a_plugin_passes_by_is_refused_with_a_flag_that_works(tmp_path):
    (tmp_path / "raw.py").write_text(RAW)
    job = job_in(tmp_path, SHORT | {"lora.rank": 2, "model.n_layers": 1}) | {"run.plugins": tmp_path / "raw.py"}
    said = train("torch", tmp_path / "run", job, status=2)
    assert "layers.0.lora_down_b gets no gradient" in said and "--train.freeze='layers.0.lora_down_*'" in said
    train("torch", tmp_path / "run", job | {"train.freeze": "layers.0.lora_down_*"})


UNUSED = """
import twinring

def block_parameters(rows, model, kind):
    return [*rows, twinring.matrix("spare", 4, model.d_model, "mlp")]
"""


@pytest.mark.thorough
def test_a_matrix_that_a_plugin_leaves_unused_gets_a_zero_gradient_under_fsdp(tmp_path):
    (tmp_path / "unused.py").write_text(UNUSED)
    job = job_in(tmp_path, SHORT) | {"run.plugins": tmp_path / "unused.py"}
    sharded = job | {"parallel.dp": 2, "parallel.sharding": "fsdp"}
    train("torch", tmp_path / "alone", job)
    train("torch", tmp_path / "sharded", sharded)
    assert gradient_norms(tmp_path / "sharded")["layers.0.spare"] == 0
    assert column(tmp_path / "sharded") == pytest.approx(column(tmp_path / "alone"), rel=1e-9)

    offloaded = sharded | {"speed.offload_optimizer": True}
    assert "add it to train.freeze" in train("torch", tmp_path / "refused", offloaded, status=2)
    train("torch", tmp_path / "frozen", offloaded | {"train.freeze": "*.spare"})
    assert column(tmp_path / "frozen") == pytest.approx(column(tmp_path / "alone"), rel=1e-9)
