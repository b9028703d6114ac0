"""The .state file. Together with the weights, it lets a training run resume exactly."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, Self
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from dusknet.errors import DusknetError

Arrays = dict[str, NDArray[np.float32]]

_VERSION = 1
# The file's key for each field of `RunState`. The keys are part of the format, and must not change.
_KEYS = {
    "seed": "seed",
    "origin": "origin",
    "learning_rate": "learning_rate",
    "rollbacks": "setbacks",
    "finished": "finished",
    "average_loss": "average_loss",
    "lowest_loss": "lowest_loss",
    "best_score": "best_score",
    "losses": "losses",
    "scores": "scores",
    "launchers": "launchers",
}


@dataclass(kw_only=True)
class RunState:
    """The progress of a training run, apart from its tensors."""

    seed: int
    origin: int
    """The iteration at which the run first started."""
    learning_rate: float
    """The cfg's learning rate. Resuming with a different rate resets `rollbacks` to 0."""
    rollbacks: int = 0
    """The number of times that the run has diverged and rolled back."""
    finished: bool = False
    average_loss: float | None = None
    lowest_loss: float | None = None
    best_score: float = 0.0
    losses: list[tuple[int, float]] = field(default_factory=list)
    scores: list[tuple[int, float]] = field(default_factory=list)
    launchers: list[str] = field(default_factory=list)
    """Ids of the torchrun agents that launched the run. If one relaunches it, the run resumes."""

    def copy(self) -> Self:
        return replace(self, losses=self.losses.copy(), scores=self.scores.copy())


@dataclass(frozen=True)
class StateFile:
    run_state: RunState
    digests: list[str]
    """The SHA-256 of each network's weights file."""
    arrays: Arrays


def write_state(file: BinaryIO, state: StateFile) -> None:
    fields = {_KEYS[name]: value for name, value in vars(state.run_state).items()}
    header = {"version": _VERSION, "digests": state.digests, "course": fields}
    text = np.frombuffer(json.dumps(header).encode(), np.uint8)
    np.savez(file, header=text, **state.arrays)  # type: ignore[arg-type]


def read_state(path: Path, with_arrays: bool = True) -> StateFile:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            header = json.loads(archive["header"].tobytes())
            if (version := header["version"]) != _VERSION:
                cause = f"is of version {version}, and this dusknet reads {_VERSION}"
                raise DusknetError(cause, path)
            names = [name for name in archive if name != "header" and with_arrays]
            arrays = {name: archive[name].astype(np.float32, copy=False) for name in names}
        run_state = RunState(**{name: header["course"][key] for name, key in _KEYS.items()})
        run_state.losses, run_state.scores = (
            [(int(iteration), float(value)) for iteration, value in points]
            for points in (run_state.losses, run_state.scores)
        )
        return StateFile(run_state, list(header["digests"]), arrays)
    except (OSError, EOFError, BadZipFile, ValueError, KeyError, TypeError) as error:
        raise DusknetError(f"is damaged, or no training state ({error})", path) from error
