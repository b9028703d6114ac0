"""Writing the project's files."""

from importlib.resources import files
from itertools import count
from pathlib import Path

import numpy as np

from dusknet.errors import DusknetError
from dusknet.formats.files import make_folder, write_text
from dusknet.formats.images import write_image
from dusknet.formats.labels import write_labels
from dusknet.tasks.quickstart.scenes import NAMES, draw_scene

DATA, CFG = "shapes.data", "shapes.cfg"
_SPLITS = {"train": 300, "valid": 60}


def find_unused_folder() -> Path:
    names = (f"dusknet-quickstart{f'-{n}' if n > 1 else ''}" for n in count(1))
    return next(path for path in map(Path, names) if not path.exists())


def write_project(folder: Path, seed: int) -> None:
    if folder.is_dir() and any(folder.iterdir()):
        raise DusknetError("is not empty; name a new folder for the project", folder)
    make_folder(folder / "images")
    rng = np.random.default_rng(seed)
    for split, size in _SPLITS.items():
        images = [f"images/{split}_{number:03}.jpg" for number in range(size)]
        for image in images:
            picture, truth = draw_scene(rng)
            write_image(folder / image, picture)
            write_labels((folder / image).with_suffix(".txt"), truth)
        write_text(folder / f"{split}.txt", "".join(f"{image}\n" for image in images))

    keys = {"classes": len(NAMES), "train": "train.txt", "valid": "valid.txt"}
    keys |= {"names": "shapes.names", "backup": "backup"}
    write_text(folder / DATA, "".join(f"{key} = {value}\n" for key, value in keys.items()))
    write_text(folder / "shapes.names", "".join(f"{name}\n" for name in NAMES))
    write_text(folder / CFG, files(__package__).joinpath(CFG).read_text("utf-8"))
