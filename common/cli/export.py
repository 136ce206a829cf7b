"""Write a checkpoint as a Hugging Face folder. It reads either backend's files and needs neither framework."""

import argparse

from common.checkpoints.catalog import candidates, newest_sound, verifier
from common.checkpoints.export import export
from common.cluster.job import Job
from common.cluster.peers import Peers
from common.files import user_path

_TYPES = {"fp32": "float32", "bf16": "bfloat16", "fp64": "float64"}


def run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="export", description=__doc__)
    parser.add_argument("source", type=user_path, help="a run folder, for its newest checkpoint, or one checkpoint")
    parser.add_argument("out", type=user_path, help="a new folder")
    parser.add_argument("--with_optimizer", "--with-optimizer", action="store_true", help="also valid as resume_from")
    parser.add_argument("--dtype", choices=_TYPES, default="fp32")
    parser.add_argument("--tokenizer", help="bytes, a Hub name, a folder or a tokenizer.json, if the run knew none")
    parser.add_argument("--max_file_mb", "--max-file-mb", type=float, default=5000, help="split the weights past this")
    options = parser.parse_args(arguments)
    checkpoint = newest_sound(candidates(options.source, "SOURCE"), verifier(Peers(Job())), options.with_optimizer)
    for _, damage in checkpoint.passed_over:
        print(f"warning: {damage}; exporting an older checkpoint")
    export(
        checkpoint,
        options.out,
        with_optimizer=options.with_optimizer,
        dtype=_TYPES[options.dtype],
        tokenizer=options.tokenizer,
        file_bytes=int(options.max_file_mb * 10**6),
    )
    print(f"exported step {checkpoint.manifest.step} of {checkpoint.path} to {options.out}")
