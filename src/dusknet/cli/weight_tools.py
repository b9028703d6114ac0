"""Commands that turn one weights file into another."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from dusknet import weights_io
from dusknet.errors import DusknetError
from dusknet.formats.packed import Kind, write_packed
from dusknet.formats.weights import read_weights, write_weights
from dusknet.network import Network
from dusknet.notices import log
from dusknet.tasks import surgery


def keep_first_layers(
    cfg: str, weights: str, out: str, count: str, *, dialect: str | None = None
) -> None:
    """The weights need match the cfg only in the layers that are kept."""
    net = Network.from_cfg(cfg, dialect)
    if not count.isdecimal() or not 0 < int(count) <= len(net.layers):
        raise DusknetError(f"has {len(net.layers)} layers, so N cannot be {count}", cfg)
    kept, (source, _) = net.layers[: int(count)], read_weights(weights)
    if source.records is not None:
        raise DusknetError(weights_io.LOST_BY_PACKING, weights)
    layout = weights_io.infer_layout(source, net.layers, net.dialect, weights)
    weights_io.fill_layers(kept, source, layout, weights)
    if len(source.values) not in weights_io.count_floats(net.layers, layout):
        log.warning(f"{weights} is not of {cfg}; their first {count} layers must be alike")
    guessed = weights_io.is_gate_order_guessed(source, kept, net.dialect)
    write_weights(out, weights_io.take_snapshot(kept, net.dialect, 0, guessed))
    print(f"Saving weights to {out}")


def pack(cfg: str, weights: str, out: str, *, dialect: str | None = None) -> None:
    net = Network.from_cfg(cfg, dialect)
    net.load_weights(weights)
    records = weights_io.pack_records(net.layers)
    if all(record.kind == Kind.FLOATS for record in records):
        raise DusknetError("has no layer with binary=1 or xnor=1, so there is nothing to pack", cfg)
    write_packed(out, records, net.seen)
    print(f"Saving packed weights to {out}: {Path(out).stat().st_size:,} bytes")


def average(cfg: str, out: str, *files: str, dialect: str | None = None) -> None:
    """The result has the first file's image count."""
    if Path(out).exists():  # in the other tools, this argument is an input
        raise DusknetError("exists already, and would be lost: OUT comes before the weights", out)
    net, total, seen = Network.from_cfg(cfg, dialect), np.zeros(()), []
    for weights in files:
        _load_real_weights(net, weights)
        latest = net.snapshot()
        total = total + latest.values.astype(np.float64)
        seen.append(latest.seen)
    mean = (total / len(files)).astype(np.float32)
    write_weights(out, replace(latest, values=mean, seen=seen[0]))
    print(f"Saving weights to {out}")


def _editing(edit: Callable[[Network], None], then: str = "") -> Callable[..., None]:
    def command(cfg: str, weights: str, out: str, *, dialect: str | None = None) -> None:
        _load_real_weights(net := Network.from_cfg(cfg, dialect), weights)
        edit(net)
        net.save_weights(out)
        print(f"Saving weights to {out}{then}")

    return command


denormalize = _editing(
    surgery.remove_batch_norm, "; use them with no batch_normalize or cbn in the cfg"
)
normalize = _editing(
    surgery.add_batch_norm,
    "; use them with batch_normalize=1 in every [convolutional] and [connected]",
)
reset = _editing(surgery.reset_batch_norm)
rescale = _editing(surgery.rescale_input)
rgbgr = _editing(surgery.swap_red_and_blue)


def _load_real_weights(net: Network, path: str) -> None:
    """As training does, which takes no packed file; but all of the layers."""
    if (held := net.load_weights(path, partial=True)) < len(net.layers):
        raise DusknetError(f"holds only the first {held} layers of {net.net_section.path}", path)
