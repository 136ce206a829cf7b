"""Stage a Hub model's weights and tokenizer in a folder that checkpoint.init_from and --tokenizer take."""

import argparse
import os
import shutil
from pathlib import Path

from common.errors import InputError
from common.hub import CONFIG_FILES, MODEL_FILES, TOKENIZER_FILES, download


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="twinring fetch", description=__doc__)
    parser.add_argument("name", help="a Hub name, such as Qwen/Qwen3-0.6B")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--tokenizer_only", "--tokenizer-only", action="store_true", help="leave out the weights")
    options = parser.parse_args(arguments)
    out = options.out.resolve()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{options.out} exists and is not empty; give a new folder")
    patterns = (*CONFIG_FILES, *TOKENIZER_FILES) if options.tokenizer_only else MODEL_FILES
    cached = download(options.name, patterns, "NAME")
    files = sorted({path for pattern in patterns for path in cached.glob(pattern)})
    draft = out.with_name(f".draft_{out.name}_{os.getpid()}")
    try:
        draft.mkdir(parents=True)
        for path in files:
            shutil.copyfile(path, draft / path.name)
        draft.replace(out)
    except OSError as error:
        raise InputError(f"cannot write {options.out}: {error}; free some space, or give another folder") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    print(f"{options.out} now holds {', '.join(path.name for path in files)}")
    if not options.tokenizer_only and not any(path.suffix == ".safetensors" for path in files):
        print("warning: that repository has no safetensors weights, so the folder serves as a tokenizer only")
