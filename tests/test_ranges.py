"""The versions that pyproject.toml allows, and those that constraints.txt picks from them."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support import ROOT


def read_ranges():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"].values()
    groups = [project["build-system"]["requires"], project["project"]["dependencies"], *extras]
    requirements = [Requirement(line) for group in groups for line in group]
    return [requirement for requirement in requirements if requirement.name != "twinring"]


def read_pins():
    """Each name, with the versions that it is pinned to. They may differ with Python's version."""
    pins = {}
    for line in (ROOT / "constraints.txt").read_text().splitlines():
        if not line.startswith("#"):
            pin = Requirement(line)
            (exactly,) = pin.specifier
            pins.setdefault(canonicalize_name(pin.name), []).append(Version(exactly.version))
    return pins


RANGES, PINS = read_ranges(), read_pins()
# The first three need a GPU. The build gets a setuptools of its own, which constraints.txt does not reach.
NOT_PINNED = {"flash-attn", "flash-attn-4", "fla-core", "setuptools"}


def next_that_may_break(version):
    return Version(f"{version.major + 1}" if version.major else f"0.{version.minor + 1}")


@pytest.mark.parametrize("requirement", RANGES, ids=str)
def test_a_range_is_closed_at_both_ends(requirement):
    assert sorted(bound.operator for bound in requirement.specifier if bound.operator != "!=") == ["<", ">="]


@pytest.mark.parametrize("requirement", [one for one in RANGES if one.name not in NOT_PINNED], ids=str)
def test_a_range_holds_the_tested_versions_and_no_later_release_that_may_break(requirement):
    tested = PINS[canonicalize_name(requirement.name)]
    assert [version for version in tested if version not in requirement.specifier] == []
    (end,) = (Version(bound.version) for bound in requirement.specifier if bound.operator == "<")
    assert end <= next_that_may_break(max(tested))
