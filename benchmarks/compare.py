"""Run dusknet beside its peers: torch.compile on a GPU, three runtimes on a CPU, and Darknet."""

from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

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

    def compare_on(name: str) -> Iterator[Result]:
        with TemporaryDirectory() as scratch, open_template(name) as cfg, use_device(chosen):
            folder = Path(scratch)
            if name in forward + detect:
                comparison = Comparison(cfg, chosen, folder, alone)
            if name in forward:
                yield from (comparison.forward(batch, limit) for batch in batches)
            if name in detect:
                yield comparison.detect(darknet)
            if name in train and data:
                trained = _adapt_preset(cfg, data, folder) if name in PRESETS else cfg
                yield Comparison(trained, chosen, folder, alone).train(data)

    measured = []
    for name in dict.fromkeys(forward + detect + train):
        for result in compare_on(name):
            print(result, flush=True)
            measured.append(result)
            if results:
                result.append_to(results)
    if chart:
        draw_chart(read_results(results) if results else measured, chart)


def _adapt_preset(preset: Path, data: Path, folder: Path) -> Path:
    """Write the preset with the data's classes, and with no backbone to download."""
    net, path = Network.from_cfg(preset), folder / preset.name
    cfg = adapt_cfg.open_cfg(net)
    cfg.set(net.net_section, pretrained=None)
    if classes := DataFile(data).options.classes:
        adapt_cfg.set_classes(cfg, net, classes)
    path.write_text(str(cfg), encoding="utf-8")
    return path
