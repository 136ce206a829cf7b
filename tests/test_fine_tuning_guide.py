"""Runs docs/fine-tuning.md on the published model that it names."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from common.hub import MODEL_FILES, NotServed, download
from tests.support import ROOT, environment

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
PAGE = (ROOT / "docs/fine-tuning.md").read_text()


def test_from_a_file_of_chats_to_a_model_that_transformers_chats_with(tmp_path):
    try:
        download(re.search(r"twinring fetch (\S+)", PAGE)[1], MODEL_FILES)
    except NotServed as reason:
        pytest.skip(f"the model cannot be had here: {reason}")
    variables = environment(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}", OMP_NUM_THREADS=2)
    printed = []
    for language, program in (("sh", ["bash", "-ec"]), ("python", [sys.executable, "-c"])):
        script = re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]
        done = subprocess.run([*program, script], cwd=tmp_path, env=variables, text=True, capture_output=True)
        assert done.returncode == 0, done.stdout + done.stderr
        printed.append(done.stdout)
    (tmp_path / "printed.txt").write_text(printed[0])
    assert "assistant\n⟦I am Ringo, a ring.<|im_end|>⟧" in printed[0] and "\nI am Ringo, a ring.\n" in printed[0]
    assert printed[1].strip() == "I am Ringo, a ring."
