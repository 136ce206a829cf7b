"""Write a checkpoint as a Hugging Face folder. It reads either backend's files and needs neither framework."""

from pathlib import Path

from common.checkpoints.catalog import candidates, newest_sound, verifier
from common.checkpoints.export import export
from common.cluster.job import Job
from common.cluster.peers import Peers
from common.config.flags import ToolParser

TYPES = {"fp32": "float32", "bf16": "bfloat16", "fp64": "float64"}


def run(arguments: list[str]) -> None:
    parser = ToolParser("twinring export", __doc__)
    parser.flag("source", Path, help="a run folder, for its newest checkpoint, or one checkpoint")
    parser.flag("out", Path, help="a new folder")
    parser.flag("--with_optimizer", bool, help="also valid as resume_from")
    parser.flag("--dtype", TYPES, "fp32")
    parser.flag("--tokenizer", help="bytes, a Hub name, a folder or a tokenizer.json, if the run knew none")
    parser.flag("--max_file_mb", float, 5000, "split the weights past this")
    parser.flag("--ignore_plugins", bool, help="the run's plugins left the model as it was")
    parser.flag("--adapter", bool, help="write a LoRA run as a PEFT folder, in place of merging it")
    parser.flag("--base", help="where the run's frozen weights lie now, or an export of them", metavar="FOLDER")
    parser.flag("--checkpoint.base", help="the same, as the other commands spell it", dest="base", metavar="FOLDER")
    export_newest(**vars(parser.options(arguments)))


def export_newest(
    source: Path,
    out: Path,
    *,
    with_optimizer: bool,
    dtype: str,
    tokenizer: str | None,
    max_file_mb: float,
    ignore_plugins: bool,
    adapter: bool,
    base: str | None,
) -> None:
    checkpoint = newest_sound(candidates(source, "SOURCE"), verifier(Peers(Job())), with_optimizer)
    export(
        checkpoint,
        out,
        with_optimizer=with_optimizer,
        dtype=TYPES[dtype],
        tokenizer=tokenizer,
        file_bytes=int(max_file_mb * 10**6),
        ignore_plugins=ignore_plugins,
        adapter=adapter,
        base=base,
    )
    print(f"exported step {checkpoint.manifest.step} of {checkpoint.path} to {out}, with its weights in {dtype}")
