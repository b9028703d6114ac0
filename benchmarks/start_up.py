"""How much longer one photo takes than importing PyTorch and starting the device."""

import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from dusknet.devices import choose_device
from dusknet.formats.model_file import is_model_file
from dusknet.inference.detector import get_head_options
from dusknet.model.loading import load_with_contents

# A copy starts the device, and loads none of PyTorch's kernels.
_BASELINE = "import torch; torch.ones(1).to({device!r})"
_DETECT = "import dusknet; dusknet.load(*{files}, device={device!r}).detect({photo!r}, {thresh})"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("photo", type=Path)
    about = "a model file, or a cfg, which gets random weights unless a .weights file is beside it"
    parser.add_argument("models", type=Path, nargs="+", metavar="model", help=about)
    parser.add_argument("--device")
    parser.add_argument("--runs", type=int, default=5)
    # Random weights give every box a score near the usual threshold of 0.25.
    parser.add_argument("--thresh", type=float, default=0.5)


def measure(photo: Path, models: list[Path], device: str | None, runs: int, thresh: float) -> None:
    device = str(choose_device(device))
    for model in models:
        with TemporaryDirectory() as scratch:
            folder = Path(scratch)
            _write_darknet_files(model, folder)
            commands = _list_commands(model, str(photo.resolve()), device, thresh)
            _time(commands["predict"], folder)  # This fills the caches.
            baseline = "-c", _BASELINE.format(device=device)
            # The processes take turns, so that a slow spell of the machine affects all alike.
            rounds = [
                [_time(words, folder) for words in (baseline, *commands.values())]
                for _ in range(runs)
            ]
        floor, *seconds = map(median, zip(*rounds, strict=True))
        extras = (f"{name} {s - floor:+.2f} s" for name, s in zip(commands, seconds, strict=True))
        print(f"{model.name} on {device}: PyTorch {floor:.2f} s; {', '.join(extras)}", flush=True)


def _write_darknet_files(model: Path, folder: Path) -> None:
    """Write net.cfg, net.weights and obj.data, because `detector test` takes no model file."""
    weights = model.with_suffix(".weights")
    has_weights = not is_model_file(model) and weights.exists()
    net, contents = load_with_contents(model, weights if has_weights else None)
    classes = get_head_options(net).classes
    (folder / "net.cfg").write_text(contents.cfg, encoding="utf-8")
    (folder / "net.weights").write_bytes(contents.weights)
    (folder / "obj.names").write_text("".join(f"{n}\n" for n in range(classes)))
    (folder / "obj.data").write_text(f"classes = {classes}\nnames = obj.names\n")


def _list_commands(model: Path, photo: str, device: str, thresh: float) -> dict[str, Sequence[str]]:
    """Return Python's arguments for each way of detecting objects in one photo."""
    darknet = "net.cfg", "net.weights"
    files = (str(model.resolve()),) if is_model_file(model) else darknet
    words = photo, "-device", device, "-thresh", str(thresh)
    return {
        "detector test": ("-m", "dusknet", "detector", "test", "obj.data", *darknet, *words),
        "predict": ("-m", "dusknet", "predict", *files, *words),
        "detect": ("-c", _DETECT.format(files=files, device=device, photo=photo, thresh=thresh)),
    }


def _time(words: Sequence[str], folder: Path) -> float:
    start = perf_counter()
    done = subprocess.run([sys.executable, *words], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stderr}")
    return perf_counter() - start
