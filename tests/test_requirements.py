"""pyproject.toml rules out the releases that are known not to work, and brings in no OpenCV."""

import tomllib
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, requires
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PYPROJECT = Path(__file__).parents[1] / "pyproject.toml"
PROJECT = tomllib.loads(PYPROJECT.read_text(encoding="utf-8"))["project"]


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("onnxscript", "0.7.1"),  # An exported [gru] does not load.
        ("pillow", "11.2.1"),  # Its wheels cannot read AVIF.
        ("tensorboard", "2.16.1"),  # It installs all of TensorFlow.
    ],
)
def test_a_release_that_is_too_old_is_refused(name, version):
    groups = PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()
    requirements = [Requirement(line) for group in groups for line in group]
    (requirement,) = (each for each in requirements if each.name == name)
    assert version not in requirement.specifier


def test_nothing_that_a_user_installs_requires_opencv():
    """OpenCV's four packages all write the folder `cv2`, so one would overwrite the user's."""
    extras = PROJECT["optional-dependencies"]
    lines = PROJECT["dependencies"] + extras["export"] + extras["timm"] + extras["tensorboard"]
    pending, names = [Requirement(line) for line in lines], set()
    while pending:
        if (requirement := pending.pop()).name in names:
            continue
        names.add(requirement.name)
        with suppress(PackageNotFoundError):  # An extra need not be installed.
            pending += [
                each
                for each in map(Requirement, requires(requirement.name) or [])
                for extra in ("", *requirement.extras)
                if not each.marker or each.marker.evaluate({"extra": extra})
            ]
    assert "llvmlite" in names  # Numba requires it, so the search reaches indirect requirements.
    assert not [name for name in names if "opencv" in name.lower()]
