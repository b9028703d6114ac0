"""Count the bytes that processes exchange in an iteration, and predict how training scales."""

from argparse import ArgumentParser
from pathlib import Path

from dusknet import Network
from dusknet.training.distributed.sync import make_buckets
from dusknet.training.optimizer import Optimizer

# Assumed, not measured: GPUs, bus bandwidth in GB/s, and a collective's latency in microseconds.
_LINKS = {
    "8 GPUs, NVLink": (8, 200, 30),
    "8 GPUs, PCIe": (8, 10, 30),
    "64 GPUs, 400 Gb/s a machine": (64, 40, 200),
    "64 GPUs, 25 Gb/s a machine": (64, 2.5, 500),
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("cfg", type=Path)
    parser.add_argument("milliseconds", type=float, help="an iteration on one GPU")


def measure(cfg: Path, milliseconds: float) -> None:
    """Every GPU gets the batch that was timed. The range runs from no overlap to the most."""
    net = Network.from_cfg(cfg)
    sizes = [gradients.nbytes for _, gradients in make_buckets(net, Optimizer(net))]
    print(f"{sum(sizes):,} bytes of gradients, in buckets of", *(f"{size:,}" for size in sizes))
    for name, (gpus, gigabytes, microseconds) in _LINKS.items():
        ring = 2 * (gpus - 1) / gpus
        # The losses are summed too, and nothing overlaps that or the last bucket.
        taken = [ring * size / gigabytes / 1e6 + microseconds / 1e3 for size in (*sizes, 0)]
        backward = milliseconds / 2 / net.settings.subdivisions  # the last pass's, at least
        hidden = min(sum(taken[:-2]), backward)
        least, most = (gpus * milliseconds / (milliseconds + sum(taken) - h) for h in (0, hidden))
        print(
            f"{name}: {ring * sum(sizes) / 1e6:.1f} MB sent by each, {sum(taken):.2f} ms, "
            f"{least:.1f} to {most:.1f} times one GPU"
        )
