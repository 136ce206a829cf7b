"""gpt-oss: sinks, and biased experts with a clamped SwiGLU. The experts' matrices are published in MXFP4."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from common.config.keys import Settings
from common.config.schema import ModelConfig, RopeConfig
from common.errors import InputError
from common.model.families import config_json
from common.model.families.base import ExpertFamily
from common.model.families.config_json import ConfigJson, Content
from common.model.families.tensors import Elements, Mxfp4, Tensor
from common.model.parameters import BIAS, Kind, Parameter
from common.model.parts.mlp import CLAMPED_SLOPE

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


@dataclass(frozen=True)
class _Experts(Tensor):
    """[experts, in, out], or [experts, out] for a bias. Along `out` the parts alternate: gate, up, gate, up."""

    parts: int

    def load(self, kind: Kind, stored: Elements, start: int, stop: int) -> np.ndarray:
        size = self.size // self.shape[0]
        values = []
        for first in range(start - start % size, stop, size):
            expert = self._by_part(stored(first, first + size)).ravel()
            values.append(expert[max(start - first, 0) : stop - first])
        return np.concatenate(values)

    def store(self, kind: Kind, values: np.ndarray) -> np.ndarray:
        return values.reshape(self.shape[0], self.parts, self.shape[-1] // self.parts, -1).transpose(0, 3, 2, 1)

    def _by_part(self, expert: np.ndarray) -> np.ndarray:
        """[parts, rows, in]."""
        return expert.reshape(-1, self.shape[-1] // self.parts, self.parts).T


class _PackedExperts(Mxfp4, _Experts):
    """These are [experts, out, in]."""

    def _by_part(self, expert: np.ndarray) -> np.ndarray:
        return expert.reshape(-1, self.parts, self.shape[-1]).swapaxes(0, 1)


class GptOss(ExpertFamily):
    name = "gpt_oss"
    architecture = "GptOssForCausalLM"
    count_key, width_key = "num_local_experts", "intermediate_size"
    defaults: ClassVar = {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000.0,
        "sliding_window": 128,
        "attention_bias": True,
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
    }
    always: ClassVar = {"model.sinks": True, "model.activation": "clamped"}
    bias_keys = ("attention_bias",)
    modules = ExpertFamily.modules | {"router": ("mlp.router",)}

    def read(self, config: ConfigJson) -> Settings:
        settings = super().read(config)
        config.require("swiglu_alpha", None, CLAMPED_SLOPE)
        config.ignore("experts_per_token")  # the class reads only num_experts_per_tok
        if (packing := config["quantization_config"]) and packing.get("quant_method") != "mxfp4":
            raise InputError(f"its quantization_config has quant_method={packing.get('quant_method')!r}, not 'mxfp4'")
        slides = config_json.all_but_every(2, settings["model.n_layers"])
        return settings | {
            **config_json.read_layer_types(config, slides),
            "model.biases": [*settings["model.biases"], "experts"],
            "model.clamp_limit": config["swiglu_limit"],
        }

    def write(self, model: ModelConfig) -> Content:
        windows = config_json.write_windows_by_layer(model, int(self.defaults["sliding_window"]))
        return super().write(model) | windows | {"swiglu_limit": model.clamp_limit}

    def read_rope(self, config: ConfigJson) -> Settings:
        return config_json.read_rope(config, usual=_YARN)

    def write_rope(self, model: ModelConfig, rope: RopeConfig) -> Content:
        written = super().write_rope(model, rope)
        return written | {"rope_scaling": written["rope_scaling"] or {"rope_type": "default"}}  # null would mean YaRN

    def needs_transformers_5(self, model: ModelConfig, rope: RopeConfig) -> str | None:
        return "model.clamp_limit" if model.clamp_limit != self.defaults["swiglu_limit"] else None

    def tensors(self, parameter: Parameter) -> list[Tensor]:
        layer, leaf = f"{self.layers}.{parameter.layer}", parameter.leaf.removesuffix(BIAS)
        if leaf == "sinks":
            return [Tensor(f"{layer}.self_attn.sinks", parameter.shape)]
        if not (count := parameter.experts):
            return super().tensors(parameter)
        name = f"{layer}.mlp.experts.{leaf.removeprefix('experts_')}_proj{parameter.leaf.removeprefix(leaf)}"
        shape = (count, *parameter.shape[1:], parameter.shape[0] // count)
        return [_Experts(name, shape, parts=len(parameter.parts) // count)]

    def expert_rows(self, parameter: Parameter) -> np.ndarray:
        return super().expert_rows(parameter).reshape(len(parameter.parts) // parameter.experts, -1).T.ravel()

    def other_tensors(self, parameter: Parameter) -> list[Tensor]:
        plain = self.tensors(parameter)[0]
        if not (isinstance(plain, _Experts) and parameter.is_matrix):
            return []
        count, columns, rows = plain.shape
        return [_PackedExperts(plain.name, (count, rows, columns), plain.parts)]
