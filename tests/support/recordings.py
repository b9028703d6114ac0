"""Numbers recorded from the C Darknet. tests/conformance/README.md describes them."""

import json
import re
import tarfile
from functools import cache
from pathlib import Path

import numpy as np
import torch

from dusknet import Network

ARCHIVE = Path(__file__).parents[1] / "conformance" / "recordings.tar.xz"


@cache
def case_names(group):
    with tarfile.open(ARCHIVE) as archive:
        return [
            Path(member.name).parent.name
            for member in archive
            if re.fullmatch(f"{group}/.*/net.cfg", member.name)
        ]


class Case:
    def __init__(self, folder):
        self.folder = folder
        self.notes = json.loads((folder / "case.json").read_text())
        self.tolerance = self.notes["tolerance"]
        with np.load(folder / "case.npz") as arrays:
            self.arrays = {name: torch.from_numpy(array) for name, array in arrays.items()}

    def network(self, weights="net.weights"):
        net = Network.from_cfg(self.folder / "net.cfg", self.notes.get("dialect"))
        net.load_weights(self.folder / weights)
        return net


def error(got, want):
    """Return the largest difference, relative to the largest wanted value."""
    got, want = (torch.as_tensor(x).detach().cpu().double() for x in (got, want))
    return float((got.reshape(want.shape) - want).abs().max() / want.abs().max().clamp(min=1e-30))
