import pytest

from common.config.build import assemble, load_config
from common.errors import InputError
from common.model.huggingface import from_hf_config, to_hf_config

REFERENCE = load_config("llama_1b_32k")
DESCRIPTION = to_hf_config(REFERENCE.model, REFERENCE.rope, 32768)


def test_both_of_transformers_rope_layouts_give_the_same_settings():
    newer = {name: value for name, value in DESCRIPTION.items() if not name.startswith("rope_")}
    newer["rope_parameters"] = DESCRIPTION["rope_scaling"] | {"rope_theta": 500_000}
    for content in (DESCRIPTION, newer):
        config = assemble(from_hf_config(content, "here"))
        assert (config.model, config.rope) == (REFERENCE.model, REFERENCE.rope)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["sliding_attention"]}, "layer_types"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_scaling": DESCRIPTION["rope_scaling"] | {"attention_factor": 1.5}}, "attention_factor"),
        ({"hidden_size": None}, "lacks hidden_size"),
        ({"rope_scaling": "yarn"}, "cannot be represented"),
    ],
)
def test_a_model_that_would_compute_differently_is_refused(change, words):
    with pytest.raises(InputError, match=words):
        from_hf_config(DESCRIPTION | change, "here")
