"""Run dusknet beside its peers: torch.compile on a GPU, three runtimes on a CPU, and Darknet."""

from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.comparison import Comparison
from benchmarks.results import Result, draw_chart, read_results
from dusknet.devices import choose_device, use_device


def add_arguments(parser: ArgumentParser) -> None:
    for name, work in (
        ("forward", "model(x)"),
        ("detect", "model.detect"),
        ("train", "an iteration"),
    ):
        parser.add_argument(
            f"--{name}", type=Path, nargs="+", default=[], metavar="CFG", help=f"time {work}"
        )
    parser.add_argument("--batches", type=int, nargs="+", default=[1], help="for --forward")
    parser.add_argument("--data", type=Path, help="the .data file, for --train")
    parser.add_argument("--darknet", type=Path, help="its program, for --detect")
    parser.add_argument("--device")
    parser.add_argument("--alone", action="store_true", help="leave out the peers")
    parser.add_argument("--results", type=Path, help="a file of JSON lines to add to")
    parser.add_argument("--chart", type=Path, help="a picture of all that is in --results")


def measure(
    forward: list[Path],
    detect: list[Path],
    train: list[Path],
    batches: list[int],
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

    def compare_on(cfg: Path) -> Iterator[Result]:
        with TemporaryDirectory() as folder, use_device(chosen):
            comparison = Comparison(cfg, chosen, Path(folder), alone)
            if cfg in forward:
                yield from map(comparison.forward, batches)
            if cfg in detect:
                yield comparison.detect(darknet)
            if cfg in train and data:
                yield comparison.train(data)

    measured = []
    for cfg in dict.fromkeys(forward + detect + train):
        for result in compare_on(cfg):
            print(result, flush=True)
            measured.append(result)
            if results:
                result.append_to(results)
    if chart:
        draw_chart(read_results(results) if results else measured, chart)
