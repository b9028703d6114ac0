"""pyproject.toml rules out the releases that are known not to work."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("onnxscript", "0.7.1"),  # An exported [gru] does not load.
        ("pillow", "11.2.1"),  # Its wheels cannot read AVIF.
        ("tensorboard", "2.16.1"),  # It installs all of TensorFlow.
    ],
)
def test_a_release_that_is_too_old_is_refused(name, version):
    path = Path(__file__).parents[1] / "pyproject.toml"
    project = tomllib.loads(path.read_text(encoding="utf-8"))["project"]
    groups = project["dependencies"], *project["optional-dependencies"].values()
    requirements = [Requirement(line) for group in groups for line in group]
    (requirement,) = (each for each in requirements if each.name == name)
    assert version not in requirement.specifier
