from concurrent.futures import ThreadPoolExecutor

import pytest

from common.config.build import load_config
from common.errors import InputError
from common.files import claim_numbered_folder
from common.runs import lock
from common.runs.run_folder import RunFolder


def test_jobs_that_start_together_get_different_numbers(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        claimed = list(pool.map(claim_numbered_folder, [tmp_path] * 24))
    assert sorted(int(path.name) for path in claimed) == list(range(1, 25))


def test_a_second_job_is_refused_until_the_first_has_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "WAIT_S", 0)
    first = RunFolder(tmp_path, print)
    with pytest.raises(InputError, match=r"in use by another job \(process \d+ on"):
        RunFolder(tmp_path, print)
    first.release()
    RunFolder(tmp_path, print).release()


def test_the_recorded_config_is_a_valid_config_and_spares_the_users_own(tmp_path):
    (tmp_path / "config.toml").write_text("# mine")
    config, folder = load_config("llama_1b_32k", {"data.train": 'a "b"\\c'}), RunFolder(tmp_path, print)
    folder.write_config(config)
    folder.release()
    assert load_config(str(tmp_path / "config.toml")) == config
    assert (tmp_path / "earlier_config.toml").read_text() == "# mine"
