"""Kill a CPU run at random moments, resume it each time, and compare with an unbroken run."""

import random
import subprocess
import sys
import time
from argparse import ArgumentParser
from collections import Counter
from contextlib import chdir
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory

from dusknet import Network
from dusknet.formats.datafile import DataFile
from dusknet.formats.state import read_state
from dusknet.formats.writing import get_draft_path
from dusknet.training.checkpoint.files import FINAL, LAST, CheckpointFiles


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="with savelast=1, most kills meet a write")
    parser.add_argument("cfg", type=Path)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--iterations", type=int, default=1000)
    parser.add_argument(
        "--seconds", type=float, default=0.5, help="at most, from a start to a kill"
    )


def measure(data: Path, cfg: Path, kills: int, iterations: int, seconds: float) -> None:
    net, project = Network.from_cfg(cfg), DataFile(data)
    if project.get_folder("backup").is_absolute():
        raise SystemExit("the .data file's backup folder must be a relative path")
    files = CheckpointFiles([net], project.get_folder("backup"), dot_backup=False)
    last, final = files.get_path(LAST), files.get_path(FINAL)
    task = "detector" if net.heads else "classifier"
    flags = "-nogpu", "-seed", "1", "-b", str(iterations)
    command: list[str | Path] = [sys.executable, "-m", "dusknet", task, "train", *flags]
    command += data.resolve(), cfg.resolve()
    with TemporaryDirectory() as folder, chdir(folder):
        subprocess.run(command, check=True, capture_output=True)
        unbroken = final.read_bytes()
    outcomes: Counter[str] = Counter()
    with TemporaryDirectory() as folder, chdir(folder):
        for _ in range(kills):
            start = [last] if last.exists() else []
            with subprocess.Popen([*command, *start], stdout=subprocess.PIPE) as run:
                assert run.stdout is not None
                next(line for line in run.stdout if line.startswith(b"Saving"))
                time.sleep(random.uniform(0, seconds))
                run.kill()
            if final.exists():
                raise SystemExit("the run has ended before the kills; raise --iterations")
            outcomes[_describe_checkpoint(net, files)] += 1
        subprocess.run([*command, last], check=True, capture_output=True)
        verdict = "equal to" if final.read_bytes() == unbroken else "DIFFERENT from"
    print(f"{dict(outcomes)}; the final weights are {verdict} the unbroken run's")


def _describe_checkpoint(net: Network, files: CheckpointFiles) -> str:
    """Describe the checkpoint that a kill has left. Raise if a file is unreadable."""
    last, draft = files.get_path(LAST), get_draft_path(files.get_path(LAST))
    if not last.exists():
        return "before the first checkpoint"
    for weights in files.folder.glob("*.weights"):
        net.load_weights(weights)
    (digest,) = read_state(files.state_path).digests
    if sha256(last.read_bytes()).hexdigest() == digest:
        return "whole, in mid-write" if any(files.folder.glob(".*.part")) else "whole"
    finishable = draft.exists() and sha256(draft.read_bytes()).hexdigest() == digest
    return "whole, between the renames" if finishable else "MISMATCHED"
