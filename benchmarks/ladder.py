"""Tabulate and draw detectors' AP against their speed and size, as they are and in int8."""

from argparse import ArgumentParser
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, cast

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

import dusknet
from benchmarks.peers import time_in_turns
from dusknet.api.evaluate import DetectorReport
from dusknet.devices import time_on_host
from dusknet.model.layers.base import INPUT

_CPU_THREADS, _GPU_BATCH = 2, 32
_STYLES = {"float": ("#8a8a99", "o"), "int8": ("#5b3f9e", "s"), "binary": ("#d9822b", "^")}


class Row(NamedTuple):
    name: str
    kind: str
    ap: float
    costs: dict[str, float]  # These are keyed by the headings of their columns.


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", help="the data set to calibrate and to score on")
    parser.add_argument("models", type=Path, nargs="+", help="the folders that `train` wrote")
    parser.add_argument("--chart", type=Path)


def measure(data: str, models: list[Path], chart: Path | None) -> None:
    with TemporaryDirectory() as scratch:
        variants = [each for run in models for each in _list_variants(run, data, Path(scratch))]
        names, kinds, paths = zip(*variants, strict=True)
        reports = (cast(DetectorReport, dusknet.load(path).evaluate(data)) for path in paths)
        scores = [100 * report.ap for report in reports]
        torch.set_num_threads(_CPU_THREADS)
        columns = {f"CPU, ms on {_CPU_THREADS} cores": _time(paths, "cpu", 1)}
        if torch.cuda.is_available():
            columns[f"GPU, ms for {_GPU_BATCH} images"] = _time(paths, "cuda", _GPU_BATCH)
        columns["File, MB"] = [path.stat().st_size / 1e6 for path in paths]
    costs = (dict(zip(columns, each, strict=True)) for each in zip(*columns.values(), strict=True))
    rows = [*map(Row, names, kinds, scores, costs)]
    print(f"| Model | Weights | AP | {' | '.join(columns)} |\n{'|---' * (3 + len(columns))}|")
    for row in rows:
        cells = " | ".join(f"{cost:.3g}" for cost in row.costs.values())
        print(f"| `{row.name}` | {row.kind} | {row.ap:.1f} | {cells} |")
    if chart:
        draw_chart(rows, chart)


def _list_variants(run: Path, data: str, scratch: Path) -> Iterator[tuple[str, str, Path]]:
    model = dusknet.load(path := run / "model.safetensors")
    if model.engine.net.has_binary_weights:
        yield run.name, "binary", path
        return
    yield run.name, "float", path
    model.quantize(data).save(int8_path := scratch / f"{run.name}.safetensors")
    yield run.name, "int8", int8_path


def _time(paths: Sequence[Path], device: str, batch: int) -> list[float]:
    """Return each model's milliseconds for a forward pass."""
    models = [dusknet.load(path, device=device) for path in paths]
    inputs = (torch.rand(batch, *each.engine.net.shapes[INPUT], device=device) for each in models)
    works = [*map(partial, models, inputs)]
    return [1000 * each for each in time_in_turns(time_on_host, works, torch.device(device))]


def draw_chart(rows: list[Row], path: Path) -> None:
    figure = Figure((10.5, 3.4), dpi=100, layout="constrained")
    panels = figure.subplots(1, len(rows[0].costs), sharey=True)
    for column, axes in zip(rows[0].costs, panels, strict=True):
        for kind, (colour, marker) in _STYLES.items():
            own = [row for row in rows if row.kind == kind]
            points = [row.costs[column] for row in own], [row.ap for row in own]
            axes.scatter(*points, color=colour, marker=marker, label=kind)
        for row in rows:
            point = row.costs[column], row.ap
            # An int8 point lies just left of the float one, so its label goes on the left.
            offset, side = ((-6, -3), "right") if row.kind == "int8" else ((6, -3), "left")
            axes.annotate(row.name, point, offset, textcoords="offset points", ha=side, size=9)
        axes.set(xscale="log", xlabel=column)
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        axes.xaxis.set_major_formatter("{x:g}")
        axes.margins(0.2, 0.1)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("AP")
    panels[0].legend(frameon=False, loc="upper left")
    figure.savefig(path)
