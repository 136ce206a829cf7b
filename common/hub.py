"""Models and tokenizers from a local folder or the Hugging Face Hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from common.errors import InputError

TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "tokenizer.model", "vocab.json",
    "merges.txt", "added_tokens.json", "chat_template.jinja",
)  # fmt: skip
CONFIG_FILES = ("config.json", "generation_config.json")
MODEL_FILES = (*CONFIG_FILES, "model*.safetensors", "model.safetensors.index.json", *TOKENIZER_FILES)
_REACH_TIMEOUT_S = 8


def locate(name: str, files: Sequence[str], key: str) -> Path:
    """The folder `name`, or a cached copy of these files of the Hub repository `name`."""
    path = Path(name).expanduser()
    if path.exists():
        return path
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or ("/" in name and path.parent.is_dir()):
        raise InputError(f"{key}={name} does not exist; give a folder or a Hub name such as Qwen/Qwen3-0.6B")
    return download(name, files, key)


def download(name: str, files: Sequence[str], key: str) -> Path:
    import huggingface_hub  # slow to import, and most runs never need it

    try:
        # One short request first: the download's own retries take minutes on a node with no network.
        huggingface_hub.get_hf_file_metadata(huggingface_hub.hf_hub_url(name, files[0]), timeout=_REACH_TIMEOUT_S)
        reason = None
    except huggingface_hub.errors.EntryNotFoundError:
        reason = None
    except Exception as error:
        reason = type(error).__name__
    try:
        folder = huggingface_hub.snapshot_download(name, allow_patterns=list(files), local_files_only=bool(reason))
    except Exception as error:
        raise InputError(
            f"{key}={name} is no local folder, and the Hub did not serve it ({reason or type(error).__name__}). "
            f"Check the name and, for a gated model, HF_TOKEN. If this machine is offline, run "
            f"`twinring fetch {name} --out DIR` on one that is not, and give DIR instead"
        ) from None
    return Path(folder)
