"""The results of a comparison, as text, JSON lines and a chart."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from matplotlib.figure import Figure

_MIB = 2**20
_OURS, _THEIRS = "#5b3f9e", "#b9b9c3"


@dataclass
class Measurement:
    name: str
    seconds: float
    held: int | None = None
    """The bytes of device memory that are in use in the steady state."""
    start: float | None = None
    """Seconds to the first result, in this process and with the caches as they were."""
    error: float | None = None
    """The largest difference from the fp32 PyTorch network, relative to its largest output."""

    def __str__(self) -> str:
        facts = [f"{1000 * self.seconds:.3f} ms"]
        facts += [] if self.held is None else [f"{self.held / _MIB:,.0f} MiB"]
        facts += [] if self.start is None else [f"first result in {self.start:.1f} s"]
        facts += [] if self.error is None else [f"error {self.error:.0e}"]
        return f"{self.name}: {', '.join(facts)}"


@dataclass
class Result:
    work: str
    ours: Measurement
    peers: list[Measurement]
    remarks: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        ratios = (f"{peer}; {peer.seconds / self.ours.seconds:.2f}x" for peer in self.peers)
        return "\n  ".join([self.work, str(self.ours), *ratios, *self.remarks])

    def append_to(self, path: Path) -> None:
        with path.open("a", encoding="utf-8") as file:
            print(json.dumps(asdict(self)), file=file)


def read_results(path: Path) -> list[Result]:
    return [
        Result(
            each["work"],
            Measurement(**each["ours"]),
            [Measurement(**peer) for peer in each["peers"]],
        )
        for each in map(json.loads, path.read_text(encoding="utf-8").splitlines())
    ]


def draw_chart(results: list[Result], path: Path) -> None:
    """Draw a bar for each result that has a peer."""
    results = [result for result in results if result.peers]
    figure = Figure((8.5, 0.9 + 0.36 * len(results)), dpi=110, layout="constrained")
    axes = figure.subplots()
    for row, result in enumerate(results):
        best = min(result.peers, key=lambda peer: peer.seconds)
        ratio = best.seconds / result.ours.seconds
        bars = axes.barh(row, ratio, 0.65, color=_OURS)
        axes.bar_label(bars, [f"{ratio:.2f}x {best.name}"], padding=4)
    axes.axvline(1, color=_THEIRS, linestyle="--")
    axes.set_yticks(range(len(results)), [result.work for result in results])
    axes.set_xlabel("dusknet's speed, as a multiple of the fastest peer's")
    axes.margins(x=0.42, y=0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)
