"""Stage a Hub model's weights and tokenizer in a folder that checkpoint.init_from and --tokenizer take."""

import shutil
from pathlib import Path

from common.config.tool_flags import ToolParser
from common.errors import InputError, printable
from common.files import draft_folder
from common.hub import CONFIG_FILES, MODEL_FILES, TOKENIZER_FILES, NotServed, download, is_hub_name


def run(arguments: list[str]) -> None:
    parser = ToolParser("twinring fetch", __doc__)
    parser.flag("name", help="a Hub name, such as Qwen/Qwen3-0.6B")
    parser.flag("--out", Path, help="a new folder", required=True)
    parser.flag("--tokenizer_only", bool, help="leave out the weights")
    options = parser.options(arguments)
    if not is_hub_name(options.name):
        raise InputError(f"{options.name} is not a Hub name; give one such as Qwen/Qwen3-0.6B, with no https://")
    patterns = (*TOKENIZER_FILES, *CONFIG_FILES) if options.tokenizer_only else MODEL_FILES
    with draft_folder(options.out) as draft:
        names = _stage(options.name, patterns, draft)
    print(printable(f"{options.out} now holds {', '.join(names)}"))
    if not options.tokenizer_only and not any(name.endswith(".safetensors") for name in names):
        print("warning: that repository has no safetensors weights, so checkpoint.init_from cannot take the folder")
    if "tokenizer.json" not in names:
        print("warning: that repository has no tokenizer.json, so --tokenizer cannot take the folder")


def _stage(name: str, patterns: tuple[str, ...], folder: Path) -> list[str]:
    """Copies, because the cache holds links, which would not survive a move to another machine."""
    try:
        cached = download(name, patterns)
    except NotServed as reason:
        raise InputError(f"cannot fetch {name}, as {reason}. Run this on a machine with access") from None
    files = sorted({path for pattern in patterns for path in cached.glob(pattern) if path.is_file()})
    if not files:
        raise InputError(f"{name} holds neither a model nor a tokenizer that Twinring reads; check the name")
    for path in files:
        shutil.copyfile(path, folder / path.name)
    return [path.name for path in files]
