"""A process that Twinring starts finds the libraries that the user's own process finds."""

import subprocess
import sys

import pytest

from tests.support import ROOT, environment, python_path

pytestmark = pytest.mark.slow
LIBRARY = """
import pathlib, common.caller
pathlib.Path("imported").write_text(__file__)
common.caller.tell_caller("result", None)
"""
# Each has a child run the module `site_library`, which the parent never imports.
STARTS = {
    "local ranks": """
from common.cluster.launch import run_local_ranks
run_local_ranks(["-m", "site_library"], 1)
""",
    "the Python interface": """
from twinring._process import run_command
run_command("site_library", [], "result", quiet=True)
""",
    "an experiment's job": """
from experiments.helpers.harness import run_job
run_job("site_library", [])
""",
    "the parity suite's fork server": """
from functools import partial
from common.cluster.fork_server import ForkServer, run_module
with ForkServer(int) as server:
    server.fork(partial(run_module, ["site_library"])).wait()
""",
    "the tests' forks": """
from tests import support
support.preload = int
support.run_forked("site_library")
""",
}


@pytest.mark.parametrize("given_by", ["PYTHONPATH", "sys.path"])
@pytest.mark.parametrize("start", STARTS)
def test_a_child_finds_the_users_library(tmp_path, start, given_by):
    library = tmp_path / "modules/site_library.py"
    library.parent.mkdir()
    library.write_text(LIBRARY)
    if given_by == "PYTHONPATH":
        program, variables = STARTS[start], environment(PYTHONPATH=python_path(ROOT, library.parent))
    else:
        program, variables = f"import sys; sys.path.append('modules')\n{STARTS[start]}", environment()
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=variables, check=True, timeout=120)
    assert (tmp_path / "imported").read_text() == str(library)


def test_the_tests_own_commands_keep_the_users_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/modules/a:/modules/b")
    assert environment()["PYTHONPATH"] == f"{ROOT}:/modules/a:/modules/b"
