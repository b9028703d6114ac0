"""The commands that create a project: `new` and `quickstart`."""

from contextlib import chdir
from pathlib import Path
from typing import Unpack

from dusknet.cli import train
from dusknet.cli.detector import test
from dusknet.cli.evaluate import measure_map
from dusknet.cli.inputs import ModelFlags
from dusknet.cli.parsing import quote_for_shell
from dusknet.devices import choose_device
from dusknet.project.create import CreateOptions, create_project
from dusknet.project.presets import open_template
from dusknet.project.quickstart import CFG, DATA, find_unused_folder, write_project

_WEIGHTS, _SAMPLE = "backup/shapes_final.weights", "images/valid_000.jpg"


def new(
    folder: str,
    *,
    template: str | None = None,
    weights: str | None = None,
    names: str | None = None,
    name: str | None = None,
    seed: int = 0,
) -> None:
    with open_template(template or "small") as cfg:
        options = CreateOptions(
            template=cfg,
            is_template_chosen=template is not None,
            weights=weights,
            names=Path(names) if names else None,
            name=name,
            seed=seed,
        )
        created = create_project(Path(folder), options)
    files = " ".join(map(quote_for_shell, created.files))
    validate = "-map" if created.task == "detector" else "-topk"
    print(*created.notes, "\nNext:", sep="\n")
    print(f"  dusknet check {files}\n  dusknet {created.task} train {files} {validate}")


def quickstart(folder: str | None = None, *, seed: int = 0, **flags: Unpack[ModelFlags]) -> None:
    choose_device(flags.get("device"))  # Reject a bad -device before any file is written.
    project = Path(folder) if folder else find_unused_folder()
    print(f"Drawing a data set in {project}", flush=True)
    write_project(project, seed)
    with chdir(project):
        _announce(f"train {DATA} {CFG} -map")
        train.run_detector(DATA, CFG, map=True, seed=seed, **flags)
        _announce(f"test {DATA} {CFG} {_WEIGHTS} {_SAMPLE}")
        test(DATA, CFG, _WEIGHTS, _SAMPLE, **flags)
        _announce(f"map {DATA} {CFG} {_WEIGHTS}")
        measure_map(DATA, CFG, _WEIGHTS, **flags)
    print(f"\nSee {project / 'predictions.jpg'} and {project / 'chart.png'}.")
    print(f"{project} is an ordinary Darknet project: the commands above work inside it.")


def _announce(command: str) -> None:
    print(f"\n$ dusknet detector {command}", flush=True)
