import json
import re

import pytest

from common.plugins import load_plugins
from common.tools.cli import plan

ON_TWO = ["--config=llama_1b_32k", "--gpu=a100-40", "--gpus=2", "--parallel.cp=2", "--tokens=10e9"]


def findings(capsys, *flags):
    plan.run([*flags, "--json"])
    return json.loads(capsys.readouterr().out)


def test_the_json_has_the_figures_and_flags_of_the_text(capsys):
    plan.run(ON_TWO)
    text = capsys.readouterr().out
    found = findings(capsys, *ON_TWO)
    rows = [
        (f"{one['memory_gb']:.1f}", f"{one['tokens_per_s']:,.0f}", f"{one['days']:.3g}", " ".join(one["flags"]))
        for one in found["layouts"]
    ]
    assert len(rows) == 2 and rows == re.findall(r"^ +([\d.]+) +([\d,]+) +([\d.]+)  (--.*)", text, re.MULTILINE)
    configured = found["configured"]
    assert not configured["fits"] and f"{configured['memory_gb']:.1f} GB, DOES NOT FIT" in text
    assert sum(configured["memory_parts_gb"].values()) == pytest.approx(configured["memory_gb"])
    assert configured["transfers"] and all(one["name"] in text for one in configured["transfers"])
    assert (found["assumptions"]["usable_gb"], found["obstacle"], found["on_more_gpus"]) == (36, None, None)


def test_a_pipelines_bubble_and_stages_are_in_the_text_and_the_json(capsys):
    flags = ["--config=llama_1b_32k", "--parallel.pp=2"]
    plan.run(flags)
    text, configured = capsys.readouterr().out, findings(capsys, *flags)["configured"]
    assert (configured["pp"], configured["bubble"]) == (2, 1 / 17) and "bubble is 5.9% of a step" in text
    first, last = configured["stages"]
    assert first["layers"] == last["first_layer"] == 36 - last["layers"]
    assert re.search(rf"stage 1, layers {last['first_layer']} to 35 +{last['memory_gb']:.1f} GB", text)


def test_the_json_says_why_nothing_fits_and_where_it_would(capsys):
    found = findings(capsys, "--config=llama_8b_128k", "--gpus=1", "--host_gb=1")
    assert (found["configured"], found["layouts"]) == (None, [])
    assert "parallel.cp" in found["obstacle"]
    assert found["on_more_gpus"]["fits"] and found["on_more_gpus"]["gpus"] > 1


def test_warnings_and_what_a_plugin_prints_stay_out_of_the_json(capsys, tmp_path, request):
    request.addfinalizer(lambda: load_plugins(()))
    (tmp_path / "chatty.py").write_text("print('hello')")
    plan.run([*ON_TWO, "--json", f"--run.plugins={tmp_path}/chatty.py", f"--checkpoint.init_from={tmp_path}/gone"])
    out, err = capsys.readouterr()
    assert json.loads(out)["layouts"] and "hello" in err and "unchecked" in err
