"""Llama: the plain model, which may have biases."""

from common.model.families.base import Family


class Llama(Family):
    name = "llama"
    architecture = "LlamaForCausalLM"
    bias_keys = ("attention_bias", "mlp_bias")
