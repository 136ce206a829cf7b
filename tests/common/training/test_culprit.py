from common.training.culprit import where_spiked


def test_a_spike_is_traced_to_the_first_gradient_that_jumps_and_to_the_one_that_jumps_most():
    before = {"embed": 1, "layers.0.qkv": 2, "layers.1.qkv": 1, "layers.1.lora_q_a": 0}
    now = {"embed": 1.5, "layers.0.qkv": 8, "layers.1.qkv": 50, "layers.1.lora_q_a": 1}
    expected = (
        "the first gradient to jump is that of layers.0.qkv, 4 times; the gradient grew most in layers.1.qkv, 50 times"
    )
    assert where_spiked(now, before, ratio=2) == expected
    assert where_spiked(now, {}, ratio=2) == "the largest gradient is that of layers.1.qkv"
