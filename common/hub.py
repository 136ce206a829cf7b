"""Models and tokenizers from a local folder or the Hugging Face Hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from common.errors import InputError
from common.files import user_path
from common.process import in_background

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "chat_template.jinja",
)
# A tokenizer that is saved takes these into its tokenizer_config.json.
PROCESSOR_TEMPLATE = "chat_template.json"
TEMPLATE_FILES = (PROCESSOR_TEMPLATE, "additional_chat_templates/*.jinja")
PROCESSOR_FILES = ("preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json")
CONFIG_FILES = ("config.json", "generation_config.json")
_WEIGHTS = "model*.safetensors"  # at the top only: some repositories have other copies in folders
MODEL_FILES = (
    *CONFIG_FILES,
    _WEIGHTS,
    "model.safetensors.index.json",
    *TOKENIZER_FILES,
    *TEMPLATE_FILES,
    *PROCESSOR_FILES,
)
_REACH_TIMEOUT_S = 8


class NotServed(Exception):
    """The Hub did not serve a repository, and the cache does not hold it. The message says why."""


def is_hub_name(name: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None


def locate(name: str, files: Sequence[str], key: str) -> Path:
    """The folder `name`, or a cached copy of these files of the Hub repository `name`."""
    path = user_path(name)
    if path.exists():
        return path
    if not is_hub_name(name) or ("/" in name and path.parent.is_dir()):
        raise InputError(f"{key}={name} does not exist; give a folder or a Hub name such as Qwen/Qwen3-0.6B")
    try:
        return download(name, files)
    except NotServed as reason:
        raise InputError(
            f"{key}={name} is no local folder, and {reason}. On a machine with access, run "
            f"`twinring fetch {name} --out DIR`, and give DIR instead"
        ) from None


def download(name: str, files: Sequence[str]) -> Path:
    """Out of the Hub's reach, the cache serves if it holds the first of `files`, and any weights asked for."""
    import huggingface_hub  # slow to import, and most runs never need it

    reason = why_out_of_reach(name, files[0])
    try:
        folder = huggingface_hub.snapshot_download(name, allow_patterns=list(files), local_files_only=bool(reason))
    except Exception as error:
        raise NotServed(reason or f"its download failed ({type(error).__name__}: {str(error)[:200]})") from None
    if reason and not all(any(Path(folder).glob(needed)) for needed in {files[0], _WEIGHTS} & set(files)):
        raise NotServed(reason)
    return Path(folder)


def why_out_of_reach(name: str, file: str, repo_type: str | None = None, revision: str | None = None) -> str | None:
    """One short request, to make before a download: that waits for ever on a silent server, as behind a firewall."""
    import huggingface_hub

    def knock() -> None:
        address = huggingface_hub.hf_hub_url(name, file, repo_type=repo_type, revision=revision)
        huggingface_hub.get_hf_file_metadata(address, timeout=_REACH_TIMEOUT_S)

    try:
        in_background(knock, "hub").result(_REACH_TIMEOUT_S)
    except huggingface_hub.errors.EntryNotFoundError:
        pass
    except Exception as error:
        return _explain(error)
    return None


def _explain(error: Exception) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return "that model is gated: accept its terms on the Hub, and set HF_TOKEN"
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return "the Hub has no such model, or it is private: check the name and HF_TOKEN"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the Hub refused it with status {error.response.status_code}: check the name and HF_TOKEN"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set, while the cache does not hold it"
    return f"the Hub is out of reach ({type(error).__name__})"
