"""`quickstart`: the ordinary commands, run on a project that it makes."""

from contextlib import chdir
from pathlib import Path
from typing import Unpack

from dusknet.cli import training
from dusknet.cli.detecting import test
from dusknet.cli.project import ModelFlags
from dusknet.cli.scoring import mean_average_precision
from dusknet.devices import choose_device
from dusknet.tasks.quickstart.project import CFG, DATA, find_unused_folder, write_project

_WEIGHTS, _SAMPLE = "backup/shapes_final.weights", "images/valid_000.jpg"


def quickstart(folder: str | None = None, *, seed: int = 0, **model: Unpack[ModelFlags]) -> None:
    choose_device(model.get("device"))  # fail before any file is written
    project = Path(folder) if folder else find_unused_folder()
    print(f"Drawing a data set in {project}", flush=True)
    write_project(project, seed)
    with chdir(project):
        _announce(f"train {DATA} {CFG} -map")
        training.detector(DATA, CFG, map=True, seed=seed, **model)
        _announce(f"test {DATA} {CFG} {_WEIGHTS} {_SAMPLE}")
        test(DATA, CFG, _WEIGHTS, _SAMPLE, **model)
        _announce(f"map {DATA} {CFG} {_WEIGHTS}")
        mean_average_precision(DATA, CFG, _WEIGHTS, **model)
    print(f"\nSee {project / 'predictions.jpg'} and {project / 'chart.png'}.")
    print(f"{project} is an ordinary Darknet project: the commands above work inside it.")


def _announce(command: str) -> None:
    print(f"\n$ dusknet detector {command}", flush=True)
