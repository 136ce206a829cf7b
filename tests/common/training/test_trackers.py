import json
import shlex
import socket
import sys
import threading

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.summary.writer.record_writer import RecordWriter

from common.config.build import load_config
from common.runs.run_folder import RunFolder, read_status
from common.runs.tables import read_rows
from common.training import trackers as module
from common.training.console import Console
from common.training.log import Log
from common.training.trackers import Trackers
from common.training.validation import position_rows
from tests.support import column, run_module, train
from tests.wandb_server import WandbServer, private_wandb


def start(folder, first, stop, loss, validate_at=(), **settings):
    """One start of a run as its log sees it, with no model. Returns the warnings."""
    config, warnings = load_config("demo", settings), []
    held = RunFolder(folder, warnings.append)
    held.update_status()
    with Trackers(warnings.append) as trackers:
        trackers.start(config, folder, held.status["run_id"], {"backend": "torch"})
        log = Log(Console(speaks=False), held, trackers)
        log.rewind(first)
        for step in range(first, stop):
            log.step({"step": step, "loss": loss, "step_s": 0.5, "mfu": None})
            if step + 1 in validate_at:
                spans = position_rows(step + 1, np.repeat([loss + 1, loss - 1], 128), bins=2)
                log.validation({"step": step + 1, "val_loss": loss, "val_ppl": np.exp(loss)}, spans)
    held.release()
    return warnings


def on_the_board(folder, tag):
    """As TensorBoard's own server reads it."""
    events = EventAccumulator(str(folder / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    return [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors(tag)]


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = WandbServer()
    private_wandb(monkeypatch, tmp_path, server.url)
    yield server
    if "wandb" in sys.modules:
        sys.modules["wandb"].teardown()
    server.shutdown()
    server.server_close()


def test_after_a_resume_both_the_board_and_the_tables_hold_each_step_once(tmp_path):
    start(tmp_path, 0, 5, 3.0, validate_at=(2, 4), **{"log.tensorboard": True})
    start(tmp_path, 2, 4, 2.0, validate_at=(4,), **{"log.tensorboard": True})
    assert on_the_board(tmp_path, "train/loss") == [(0, 3), (1, 3), (2, 2), (3, 2)]
    assert on_the_board(tmp_path, "eval/val_loss") == [(2, 3), (4, 2)]
    assert on_the_board(tmp_path, "loss_by_position/128-255") == [(2, 2), (4, 1)]
    spans = [tuple(row.values()) for row in read_rows(tmp_path / "loss_by_position.csv")]
    assert spans == [
        ("2", "0", "127", "4.0"),
        ("2", "128", "255", "2.0"),
        ("4", "0", "127", "3.0"),
        ("4", "128", "255", "1.0"),
    ]


@pytest.mark.slow
def test_a_resume_continues_its_wandb_run_and_a_branch_gets_its_own(tmp_path, server):
    trunk, branch = tmp_path / "trunk", tmp_path / "branch"
    tracked = {"log.wandb": True, "log.tensorboard": True, "log.wandb_project": "rings"}
    train("numpy", trunk, tracked | {"train.stop_at": 3})
    train("numpy", branch, tracked | {"checkpoint.resume_from": trunk, "optim.weight_decay": 0})
    train("numpy", trunk, tracked)
    ids = {folder: read_status(folder)["run_id"] for folder in (trunk, branch)}
    assert set(server.runs) == set(ids.values()) and len(server.runs) == 2
    for folder, steps in ((trunk, range(6)), (branch, range(3, 6))):
        assert server.logged(ids[folder], "train/loss") == list(zip(steps, column(folder), strict=True))
        assert on_the_board(folder, "train/loss") == list(zip(steps, np.float32(column(folder)), strict=True))
        assert (server.runs[ids[folder]]["project"], server.runs[ids[folder]]["displayName"]) == ("rings", folder.name)
    assert json.loads(server.runs[ids[branch]]["config"])["parent"]["value"].startswith(str(trunk))


@pytest.mark.slow
def test_wandb_goes_offline_without_a_network_and_its_starts_upload_as_one_run(tmp_path, server, monkeypatch):
    folder = tmp_path / "run"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        (warning,) = start(folder, 0, 2, 3.0, **{"log.wandb": True})
        start(folder, 2, 4, 2.0, **{"log.wandb": True})
        sys.modules["wandb"].teardown()
    assert "out of reach" in warning and f"wandb sync {folder}/wandb/offline-run-*" in warning
    run_module("wandb", "sync", *folder.glob("wandb/offline-run-*"), cwd=tmp_path, WANDB_BASE_URL=server.url)
    assert server.logged(read_status(folder)["run_id"], "train/loss") == [(0, 3), (1, 3), (2, 2), (3, 2)]


@pytest.mark.slow
def test_wandb_without_a_key_goes_offline_and_asks_for_none(tmp_path, server, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    (warning,) = start(tmp_path / "run", 0, 2, 3.0, **{"log.wandb": True})
    assert "WANDB_API_KEY" in warning and not server.runs
    assert list(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))


@pytest.mark.slow
def test_an_outage_ends_with_the_command_that_uploads_the_rest(tmp_path, server, monkeypatch):
    monkeypatch.setattr(module, "UPLOAD_WITHIN_S", 0.5)
    server.refuses_uploads = True
    (warning,) = start(tmp_path / "run", 0, 2, 3.0, **{"log.wandb": True})
    server.refuses_uploads = False
    run_module(*shlex.split(warning.rpartition("with: ")[2]), cwd=tmp_path)
    assert server.logged(read_status(tmp_path / "run")["run_id"], "train/loss") == [(0, 3), (1, 3)]


@pytest.mark.slow
def test_wandb_is_given_up_if_it_takes_no_more_rows(tmp_path, server, monkeypatch):
    import wandb

    release = threading.Event()
    monkeypatch.setattr(module, "WRITE_WITHIN_S", 0.05)
    monkeypatch.setattr(wandb.Run, "log", lambda *_: release.wait())
    (warning,) = start(tmp_path / "run", 0, 3, 2.0, **{"log.wandb": True})
    release.set()
    assert "log.wandb is given up" in warning and column(tmp_path / "run") == [2, 2, 2]


def test_a_tracker_that_cannot_write_is_given_up_and_the_run_goes_on(tmp_path):
    (tmp_path / "tensorboard").touch()
    (warning,) = start(tmp_path, 0, 3, 2.0, **{"log.tensorboard": True})
    assert "log.tensorboard is given up" in warning
    assert column(tmp_path) == [2, 2, 2]


def test_a_missing_library_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    (warning,) = start(tmp_path, 0, 1, 2.0, **{"log.wandb": True})
    assert "pip install '.[wandb]'" in warning


def test_a_stuck_tracker_holds_up_neither_a_step_nor_the_exit(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "CLOSE_WITHIN_S", 0.05)
    release, warnings = threading.Event(), []
    with Trackers(warnings.append) as trackers:
        trackers.start(load_config("demo", {"log.tensorboard": True}), tmp_path, "id", {})
        monkeypatch.setattr(RecordWriter, "write", lambda *_: release.wait())
        for step in range(100):
            trackers.write(step, "train", {"loss": 1.0})
    release.set()
    assert len(warnings) == 1 and "did not finish" in warnings[0]
