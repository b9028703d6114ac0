"""Commands that turn one weights file into another."""

from pathlib import Path

from dusknet import weights_io
from dusknet.errors import DusknetError
from dusknet.formats.packed import Kind, write_packed
from dusknet.formats.weights import read_weights, write_weights
from dusknet.network import Network
from dusknet.notices import log


def partial(cfg: str, weights: str, out: str, count: str, *, dialect: str | None = None) -> None:
    """The weights need match the cfg only in the layers that are kept."""
    net = Network.from_cfg(cfg, dialect)
    if not count.isdecimal() or not 0 < int(count) <= len(net.layers):
        raise DusknetError(f"has {len(net.layers)} layers, so N cannot be {count}", cfg)
    kept, (source, _) = net.layers[: int(count)], read_weights(weights)
    if source.records is not None:
        raise DusknetError(weights_io.NOT_FOR_TRAINING, weights)
    layout = weights_io.layout_of(source, net.layers, net.dialect, weights)
    weights_io.fill(kept, source, layout, weights)
    if len(source.values) not in weights_io.layer_ends(net.layers, layout):
        log.warning(f"{weights} is not of {cfg}; their first {count} layers must be alike")
    _refuse_to_replace(out, cfg, weights)
    write_weights(out, weights_io.snapshot(kept, net.dialect, seen=0))
    print(f"Saving weights to {out}")


def pack(cfg: str, weights: str, out: str) -> None:
    net = Network.from_cfg(cfg)
    net.load_weights(weights)
    records = weights_io.packed_records(net.layers)
    if all(record.kind == Kind.FLOATS for record in records):
        raise DusknetError("has no layer with binary=1 or xnor=1, so there is nothing to pack", cfg)
    _refuse_to_replace(out, cfg, weights)
    write_packed(out, records, net.seen)
    print(f"Saving packed weights to {out}: {Path(out).stat().st_size:,} bytes")


def _refuse_to_replace(out: str, *inputs: str) -> None:
    if Path(out).exists() and any(map(Path(out).samefile, inputs)):
        raise DusknetError("is an input too, and would be lost", out)
