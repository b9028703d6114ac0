"""Run dusknet beside its peers: torch.compile on a GPU, three runtimes on a CPU, and Darknet."""

from argparse import ArgumentParser
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from benchmarks.comparison import Comparison
from benchmarks.results import Result, draw_chart, read_results
from dusknet import Network
from dusknet.devices import choose_device, use_device
from dusknet.formats.datafile import DataFile
from dusknet.project import adapt_cfg
from dusknet.project.presets import PRESETS, open_template


def add_arguments(parser: ArgumentParser) -> None:
    for name, work in (
        ("forward", "model(x)"),
        ("detect", "model.detect"),
        ("train", "an iteration"),
    ):
        about = f"time {work} with these cfg files or presets"
        parser.add_argument(f"--{name}", nargs="+", default=[], metavar="CFG", help=about)
    parser.add_argument("--batches", type=int, nargs="+", default=[1], help="for --forward")
    parser.add_argument("--limit", metavar="sm_N", help="also time --forward with DUSKNET_GPU_ARCH")
    parser.add_argument("--data", type=Path, help="the .data file, for --train")
    parser.add_argument("--darknet", type=Path, help="its program, for --detect")
    parser.add_argument("--device")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument("--results", type=Path, help="a file of JSON lines to add to")
    parser.add_argument("--chart", type=Path, help="a picture of all that is in --results")


def measure(
    forward: list[str],
    detect: list[str],
    train: list[str],
    batches: list[int],
    limit: str | None,
    data: Path | None,
    darknet: Path | None,
    device: str | None,
    alone: bool,
    results: Path | None,
    chart: Path | None,
) -> None:
    chosen = choose_device(device)
    if train and not (data and chosen.type == "cuda"):
        raise SystemExit("--train needs --data and a GPU")

    runs = []
    for name in dict.fromkeys(forward + detect + train):
        run = partial(_compare, name, chosen, alone)
        if name in forward:
            runs += [partial(run, Comparison.forward, batch, limit) for batch in batches]
        if name in detect:
            runs.append(partial(run, Comparison.detect, darknet))
        if name in train:
            runs.append(partial(run, Comparison.train, data, adapt_to=data))

    measured = []
    # Each run gets a new process. Otherwise it would reuse memory that the allocator has kept from
    # the runs before it, and seem to need less.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for run in runs:
            measured.append(result := pool.submit(run).result())
            print(result, flush=True)
            if results:
                result.append_to(results)
    if chart:
        draw_chart(read_results(results) if results else measured, chart)


def _compare(
    name: str,
    device: torch.device,
    alone: bool,
    method: Callable[..., Result],
    *arguments: object,
    adapt_to: Path | None = None,
) -> Result:
    """Call one of `Comparison`'s methods. A preset gets the classes of the data file `adapt_to`."""
    with TemporaryDirectory() as scratch, open_template(name) as cfg, use_device(device):
        folder = Path(scratch)
        if adapt_to and name in PRESETS:
            cfg = _adapt_preset(cfg, adapt_to, folder)
        return method(Comparison(cfg, device, folder, alone), *arguments)


def _adapt_preset(preset: Path, data: Path, folder: Path) -> Path:
    """Write the preset with the data's classes, and with no backbone to download."""
    net, path = Network.from_cfg(preset), folder / preset.name
    cfg = adapt_cfg.open_cfg(net)
    cfg.set(net.net_section, pretrained=None)
    if classes := DataFile(data).options.classes:
        adapt_cfg.set_classes(cfg, net, classes)
    path.write_text(str(cfg), encoding="utf-8")
    return path
