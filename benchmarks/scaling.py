"""Count the bytes of an iteration's gradient all-reduce, and predict how training scales."""

from argparse import ArgumentParser
from pathlib import Path

from dusknet import Network
from dusknet.training.distributed.sync import make_buckets
from dusknet.training.optimizer import Optimizer

# Each link has a GPU count, a bus bandwidth in GB/s and a latency in microseconds, all assumed.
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
    """Print the speed-up without and with overlap, if every GPU gets the batch that was timed."""
    net = Network.from_cfg(cfg)
    sizes = [gradients.nbytes for _, gradients in make_buckets(net, Optimizer(net))]
    print(f"{sum(sizes):,} bytes of gradients, in buckets of", *(f"{size:,}" for size in sizes))
    for name, (gpus, gigabytes, microseconds) in _LINKS.items():
        ring = 2 * (gpus - 1) / gpus
        # The size of 0 is the losses' all-reduce. It and the last bucket overlap no computation.
        taken = [ring * size / gigabytes / 1e6 + microseconds / 1e3 for size in (*sizes, 0)]
        # The last micro-batch's backward pass takes at least half of that micro-batch's time.
        backward = milliseconds / 2 / net.settings.subdivisions
        hidden = min(sum(taken[:-2]), backward)
        least, most = (gpus * milliseconds / (milliseconds + sum(taken) - h) for h in (0, hidden))
        print(
            f"{name}: {ring * sum(sizes) / 1e6:.1f} MB sent by each, {sum(taken):.2f} ms, "
            f"{least:.1f} to {most:.1f} times one GPU"
        )
