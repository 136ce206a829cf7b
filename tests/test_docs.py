"""What the manual names exists. tests/test_packaging.py runs its guides."""

import re

import pytest

from common.config.keys import KEYS
from common.config.reference import reference_page
from common.config.sources import preset_names
from tests.support import ROOT

DOCS = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *DOCS]
SECTIONS = "|".join({name.partition(".")[0] for name in KEYS})
FILES = r"\.(py|json|jsonl|toml|csv|png|safetensors|sbatch)$"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_keys_presets_and_files_exist(page):
    text = page.read_text()
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
    if page.name == "migrating.md":  # it names other trainers' keys
        return
    for name in re.findall(rf"(?:--|`)((?:{SECTIONS})\.[a-z_0-9]+)", text):
        assert name in KEYS or re.search(FILES, name)
    for name in re.findall(r"--config[ =]([a-z_0-9]+)(?![\w.])", text):
        assert name in preset_names()
    for name in re.findall(r"`((?:common|torch_impl|jax_impl|tests|experiments|parity_tests)/[\w/.]*)`", text):
        assert (ROOT / name).exists()


def test_the_readme_leads_to_every_page():
    assert [page.name for page in DOCS if f"(docs/{page.name}" not in PAGES[0].read_text()] == []


def test_a_default_that_means_off_does_not_show_as_auto():
    page = reference_page()
    assert "| `train.stop_at` | `none` |" in page and "| `parallel.dp` | `auto` |" in page
