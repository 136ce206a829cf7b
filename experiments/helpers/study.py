"""A comparison of several runs of one config: its command line and its runs."""

import argparse
import math
import time
from pathlib import Path

from common.checkpoints.catalog import manifest_only
from common.checkpoints.stored import open_weights
from common.config.build import assemble
from common.config.checks import check_config
from common.config.flags import ToolParser, parse_request
from common.config.keys import Settings
from common.config.schema import Config
from common.config.sources import as_toml, overlay, read_config
from common.data.corpus import open_corpus
from common.errors import Fault, InputError
from common.files import write_outputs
from common.tools.display import results_folder
from common.tools.report.records import Record, read_records
from experiments.helpers.harness import flags, run_logged


def study_parser(name: str, description: str | None) -> ToolParser:
    parser = ToolParser(f"python -m experiments.{name}", description)
    parser.epilog = "--config NAME_OR_TOML replaces the small default, and any --section.key=VALUE goes on top."
    parser.flag("--out", Path, help=f"a new folder; by default the next number under results/{name}")
    return parser


def parse_study(parser: ToolParser, small: Settings) -> tuple[argparse.Namespace, Settings]:
    """The options, and the config's settings. With no `--config`, those are `small` on top of the demo preset."""
    options, rest = parser.parse_known()
    request = parse_request(rest)
    settings = request.settings if request.config else overlay(read_config("demo"), small, request.settings)
    if request.dry_run or settings.get("run.dir") or settings.get("checkpoint.resume_from"):
        parser.error("runs go under --out and start at step 0; drop --dry_run, run.dir and checkpoint.resume_from")
    if source := settings.get("checkpoint.init_from"):  # which brings the model's shape
        settings = open_weights(source, "checkpoint.init_from", manifest_only, with_arrays=False).settings | settings
    return options, settings


def checked(settings: Settings) -> Config:
    """Call it for every run before the first starts, so that no refusal comes hours in."""
    config = assemble(settings)
    check_config(config)
    return config


def checked_with_data(settings: Settings) -> Config:
    config = checked(settings)
    open_corpus(config.data, config.model.vocab_size)
    return config


def require_validation(config: Config) -> None:
    if not (config.data.val or config.data.val_fraction):
        raise InputError("this experiment compares validation losses; give --data.val or --data.val_fraction")


class Study:
    def __init__(self, name: str, out: Path | None, settings: Settings) -> None:
        self.folder = results_folder(out, name)
        self.config_file = self.folder / "base.toml"
        write_outputs({self.config_file: as_toml(settings)})

    def train(self, backend: str, name: str, changes: Settings, from_base: bool = True) -> Record:
        """A branch leaves out the base config, since its checkpoint brings it."""
        base = [f"--config={self.config_file}"] if from_base else []
        return self._run(f"{backend}_impl.train", name, [*base, *flags(changes), f"--run.dir={self.folder / name}"])

    def evaluate(self, backend: str, name: str, source: Path, changes: Settings) -> Record:
        arguments = [str(source.absolute()), *flags(changes), f"--out={self.folder / name}"]
        return self._run(f"{backend}_impl.evaluate", name, arguments)

    def _run(self, module: str, name: str, arguments: list[str]) -> Record:
        log, started = self.folder / f"{name}.log", time.monotonic()
        try:
            run_logged(module, arguments, log, cap_gb=math.inf)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        except Fault as error:
            raise Fault(f"{name} failed, and its output is in {log}; {error}") from None
        print(f"{name}: {time.monotonic() - started:.0f} s", flush=True)
        return read_records([self.folder / name])[0]
