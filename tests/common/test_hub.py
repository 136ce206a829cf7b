"""`twinring fetch` and Hub names, against a stand-in for the Hub on loopback."""

import json
import socket

import pytest

from common.errors import InputError
from common.hub import MODEL_FILES, locate
from common.tools.cli import fetch
from tests.hub import Answers, call, etag, serving

COMMIT = "a" * 40
FILES = {name: name.encode() for name in ("config.json", "tokenizer.json", "model.safetensors", "pytorch_model.bin")}
COPIES = ("original/model.safetensors", "original/config.json", "metal/model.bin")  # as gpt-oss has
FILES |= dict.fromkeys(COPIES, b"another copy")


class Hub(Answers):
    def do_GET(self):
        path = self.path.partition("?")[0]
        if "gated/" in path:
            return self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        if "open/model" not in path:
            return self.answer(404, b"", {"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": etag(data)} for name, data in FILES.items()
            ]
            return self.answer(200, json.dumps(tree).encode())
        if path.startswith("/api/"):
            listing = {"id": "open/model", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}
            return self.answer(200, json.dumps(listing).encode())
        content = FILES[path.rpartition("/")[2]]
        self.answer(200, content, {"ETag": f'"{etag(content)}"', "X-Repo-Commit": COMMIT})


@pytest.fixture
def hub():
    with serving(Hub) as port:
        yield port


@pytest.mark.slow
def test_fetch_stages_real_files_and_no_pickle(hub, tmp_path):
    call(hub, tmp_path, "common", "fetch", "open/model", "--out", "staged")
    staged = {path.name: path.read_bytes() for path in (tmp_path / "staged").iterdir() if not path.is_symlink()}
    assert staged == {
        name: content for name, content in FILES.items() if not name.endswith(".bin") and name not in COPIES
    }
    assert not [*tmp_path.rglob("original"), *tmp_path.rglob("metal")]


@pytest.mark.slow
def test_out_of_reach_a_cache_with_no_weights_does_not_pass_for_the_model(hub, tmp_path):
    call(hub, tmp_path, "common", "fetch", "open/model", "--out", "tokenizer", "--tokenizer_only")
    assert not (tmp_path / "tokenizer/model.safetensors").exists()
    with socket.create_server(("127.0.0.1", 0)) as silent:  # takes the call, and never answers
        port = silent.getsockname()[1]
        impatient = ("tests.saboteur", "short_wait_for_the_hub", "torch_impl.train")
        output = call(port, tmp_path, *impatient, "--checkpoint.init_from=open/model", status=2)
    assert "out of reach" in output and "`twinring fetch open/model --out DIR`" in output


@pytest.mark.slow
@pytest.mark.parametrize(("name", "words"), [("gated/model", "is gated"), ("absent/model", "no such model")])
def test_a_model_that_is_not_served_is_refused_with_the_reason_and_the_command(name, words, hub, tmp_path):
    output = call(hub, tmp_path, "jax_impl.train", f"--checkpoint.init_from={name}", status=2)
    assert words in output and f"`twinring fetch {name} --out DIR`" in output and "Traceback" not in output


def test_fetch_refuses_an_address_and_a_folder_in_use_before_it_calls_anyone(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(InputError, match="not a Hub name"):
        fetch.run(["https://localhost/open/model", "--out", str(tmp_path / "new")])
    with pytest.raises(InputError, match="not empty"):
        fetch.run(["open/model", "--out", str(tmp_path)])
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert locate("models", MODEL_FILES, "key").samefile(tmp_path / "models")
    with pytest.raises(InputError, match="does not exist"):
        locate("models/qwen", MODEL_FILES, "key")
