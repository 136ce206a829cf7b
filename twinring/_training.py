"""`train`."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from common.backend.choice import backend_named
from common.cluster.call import OnRow
from common.config.schema import Config
from common.config.sources import as_toml
from common.errors import InputError
from common.files import write_outputs
from common.runs.run_folder import read_status
from twinring._config import asked_settings
from twinring._process import run_command


@dataclass(frozen=True)
class Result:
    run_dir: Path
    step: int  # the updates done
    state: str  # finished or stopped


def train(config: Config, backend: str | None = None, on_step: OnRow | None = None, *, quiet: bool = False) -> Result:
    """Trains, or goes on with the run in `run.dir`, as `twinring train` does.

    `on_step` gets each row of metrics.csv. If it returns True, the run saves and stops soon after.
    """
    if not isinstance(config, Config):
        raise InputError(f"train takes a Config, not {config!r:.100}; make one with twinring.load_config")
    module = f"{backend_named(backend)}_impl.train"
    settings = asked_settings(config)
    with tempfile.TemporaryDirectory(prefix="twinring_") as folder:
        file = Path(folder, "config.toml")
        write_outputs({file: as_toml(settings)})
        unset = [f"--{name}=auto" for name, value in settings.items() if value is None]  # TOML has no word for that
        run_dir = Path(run_command(module, [f"--config={file}", *unset], "run_dir", quiet, on_step))
    status = read_status(run_dir)
    return Result(run_dir, status["step"], status["state"])
