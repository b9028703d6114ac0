"""Time `dusknet check` on many copies of a project's training images."""

import resource
import subprocess
import sys
from argparse import ArgumentParser
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from dusknet.formats.datafile import DataFile
from dusknet.formats.labels import find_label_path
from dusknet.formats.lists import read_image_list


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("cfg", type=Path)
    parser.add_argument("--images", type=int, default=100_000)


def measure(data: Path, cfg: Path, images: int) -> None:
    project = DataFile(data)
    with TemporaryDirectory() as folder:
        names = []
        for number, image in zip(range(images), cycle(read_image_list(project.find_file("train")))):
            names.append(f"{number}{image.suffix}")
            Path(folder, names[-1]).write_bytes(image.read_bytes())
            Path(folder, f"{number}.txt").write_bytes(find_label_path(image).read_bytes())
        Path(folder, "train.txt").write_text("\n".join(names[: images * 4 // 5]))
        Path(folder, "valid.txt").write_text("\n".join(names[images * 4 // 5 :]))
        keys = f"train=train.txt\nvalid=valid.txt\nnames={project.find_file('names').resolve()}"
        Path(folder, "a.data").write_text(keys)

        command, start = [sys.executable, "-m", "dusknet", "check", "a.data"], perf_counter()
        subprocess.run([*command, cfg.resolve()], cwd=folder, check=True, capture_output=True)
        seconds, peak = perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"{images} images: {seconds:.1f} s, peak resident memory {peak.ru_maxrss // 1024} MiB")
