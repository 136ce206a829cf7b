import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from common.checkpoints.hf_folder import hf_reader, write_tensors
from common.config.build import assemble
from common.model.families import FAMILIES, from_hf_config
from common.model.families.base import Family
from common.model.families.tensors import Tensor
from common.model.initial import initial_state
from common.model.parameters import read_whole
from common.model.table import stock_parameters

SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}
SIZES |= {"intermediate_size": 6, "vocab_size": 16, "num_experts_per_tok": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "experts"),
    [("Mixtral", {"num_local_experts": 3}), ("Qwen3Moe", {"num_experts": 3, "moe_intermediate_size": 6})],
)
def test_fused_experts_are_read_as_those_that_are_stored_apart(family, experts, tmp_path):
    import transformers

    source = getattr(transformers, f"{family}ForCausalLM")(getattr(transformers, f"{family}Config")(**SIZES, **experts))
    source.save_pretrained(tmp_path / "apart")
    source.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert b"gate_up_proj" in (tmp_path / "fused/model.safetensors").read_bytes()
    model = assemble(from_hf_config(json.loads((tmp_path / "fused/config.json").read_text()), "config.json")).model
    apart, fused = hf_reader(tmp_path / "apart", model), hf_reader(tmp_path / "fused", model)
    for entry in stock_parameters(model):
        for start, stop in ((0, entry.size), (2, entry.size - 1), (entry.size // 2 - 1, entry.size // 2 + 3)):
            np.testing.assert_array_equal(fused("weights", entry, start, stop), apart("weights", entry, start, stop))


class LessOne(Tensor):
    def load(self, kind, stored, start, stop):
        return stored(start, stop) + (kind == "weights")

    def store(self, kind, values):
        return values - (kind == "weights")


class Transposed(Tensor):
    def load(self, kind, stored, start, stop):
        return stored(0, self.size).reshape(self.shape).T.ravel()[start:stop]

    def store(self, kind, values):
        return values.reshape(self.shape[::-1]).T


class Unusual(Family):
    name = architecture = "unusual"
    layers = "text.layers"

    def tensors(self, parameter):
        form = Transposed if parameter.is_matrix else LessOne
        return [form(tensor.name, tensor.shape[::-1]) for tensor in super().tensors(parameter)]


def test_a_family_decides_the_names_the_order_and_the_values_in_its_files(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "unusual", Unusual())
    sizes = {name: value for name, value in SIZES.items() if "experts" not in name}
    model = assemble(from_hf_config(sizes | {"model_type": "unusual"}, "config.json")).model
    table, ours = {entry.leaf: entry for entry in stock_parameters(model)}, initial_state(0)
    write_tensors(tmp_path, ours, "weights", model, "float32", 10**9)
    stored = load_file(tmp_path / "model.safetensors")
    assert not stored["text.layers.0.input_layernorm.weight"].any()
    up = read_whole(ours, "weights", table["gate_up"])[6:]
    np.testing.assert_array_equal(stored["text.layers.0.mlp.up_proj.weight"], up.T)
    back = hf_reader(tmp_path, model)
    for entry in table.values():
        np.testing.assert_array_equal(back("weights", entry, 3, entry.size), ours("weights", entry, 3, entry.size))
