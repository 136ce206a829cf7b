import json
import re
import subprocess
import sys

import pytest

from common.data.tokenizer import ByteTokenizer
from common.errors import InputError
from common.tools.generation.main import run as generate
from tests.stored_models import save_llama, with_yarn
from tests.support import environment, run_forked, train
from torch_impl.engine import ENGINE

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("stored_models")]
PROMPT = "A ring passes keys and values on, hop by hop. " * 6  # padded to the next multiple of 128


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_llama(folder)


def greedy(model, prompt, count):
    import torch

    ids = torch.tensor([list(prompt.encode())])
    new = model.generate(ids, max_new_tokens=count, do_sample=False, suppress_tokens=list(range(257, 272)))
    return new[0, ids.shape[1] :].tolist()


def text_of(*arguments):
    """What PyTorch prints before its closing line."""
    return run_forked("torch_impl.generate", *arguments).rpartition("\n[")[0]


def test_greedy_text_on_both_backends_is_that_of_transformers(llama, tmp_path):
    folder, _ = llama
    (tmp_path / "prompt.txt").write_text(PROMPT, encoding="utf-16")
    tokens = greedy(with_yarn(folder, 12.0), PROMPT, 40)
    assert len(tokens) == 40 and len(set(tokens)) > 20
    expected = ByteTokenizer().decode(tokens) + "\n"
    arguments = [folder, "--prompt-file", tmp_path / "prompt.txt", "--max_new_tokens=40", "--temperature=0"]
    arguments += ["--rope.scaling=yarn", "--rope.factor=12"]
    in_jax = subprocess.run(
        [sys.executable, "-m", "jax_impl.generate", *arguments], env=environment(), capture_output=True, check=True
    )
    assert in_jax.stdout.decode() == expected
    assert b"trained on up to 32" in in_jax.stderr
    assert expected.replace("\r", "\n") in run_forked("torch_impl.generate", *arguments)


def test_a_seed_gives_one_text_from_a_checkpoint_on_both_backends(tmp_path):
    train("torch", tmp_path, {"model.tie_embeddings": True})
    arguments = (tmp_path, "--max_new_tokens=24", "--top_k=50", "--top_p=0.9", "--temperature=0.7")
    text = text_of(*arguments, "--seed=1")
    assert len(text) > 10 and text != text_of(*arguments, "--seed=2")
    assert run_forked("jax_impl.generate", *arguments, "--seed=1").startswith(text + "\n")


def test_the_models_end_token_stops_the_text_unless_it_is_ignored(tmp_path):
    tokens = greedy(save_llama(tmp_path), "ring", 8)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, tokens[3]]}))
    arguments = ("torch_impl.generate", tmp_path, "--prompt=ring", "--temperature=0", "--max_new_tokens=8")
    assert re.search(rf"\[{tokens.index(tokens[3])} tokens? after a prompt of 4", run_forked(*arguments))
    assert "[8 tokens after" in run_forked(*arguments, "--ignore_eos")
    assert "[28 tokens after" in run_forked(*arguments[:-1], "--ignore_eos")  # what its length of 32 leaves
    (tmp_path / "prompts.txt").write_text("ring\n" + "x" * 30)
    both = run_forked("torch_impl.generate", tmp_path, "--prompts", tmp_path / "prompts.txt", "--ignore_eos")
    assert re.findall(r"\[(\d+) tokens after", both) == ["28", "2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--temperature=-1"], "--temperature=-1 must be at least 0"),
        (["--top_p=0"], "--top_p=0 must be above 0"),
        (["--max_new_tokens=1e15"], "lower --max_new_tokens"),
        (["--prompt", "x" * 32], "the prompt has 32 tokens, and the model reads 32"),
        (["--prompt", "x" * 64, "--rope.scaling=yarn", "--rope.factor=2"], "the model reads 64"),
        (["--prompt=\udcff"], "not UTF-8"),
        (["--prompt_file=/no/such/file"], "cannot read"),
        (["--parallel.dp=2"], "parallel.dp does not apply here"),
        (["--parallel.pp=2", "--prompt_file=/dev/null"], "/dev/null is no plain file"),
    ],
)
def test_a_bad_request_is_refused_before_the_model_loads(llama, arguments, message):
    with pytest.raises(InputError, match=message):
        generate(ENGINE, "generate", [str(llama[0]), *arguments])


def test_a_tokenizer_larger_than_the_model_is_refused(tmp_path):
    save_llama(tmp_path, vocab_size=100, eos_token_id=0)
    with pytest.raises(InputError, match=r"257 tokens, but model\.vocab_size=100"):
        generate(ENGINE, "generate", [str(tmp_path)])
