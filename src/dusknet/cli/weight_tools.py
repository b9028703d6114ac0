"""Commands that turn one weights file into another."""

from dataclasses import replace
from pathlib import Path

from dusknet.errors import DusknetError
from dusknet.formats.weights import write_weights
from dusknet.network import Network


def partial(cfg: str, weights: str, out: str, count: str, *, dialect: str | None = None) -> None:
    net = Network.from_cfg(cfg, dialect)
    if not count.isdecimal() or not 0 < int(count) <= len(net.layers):
        raise DusknetError(f"has {len(net.layers)} layers, so N cannot be {count}", cfg)
    held = net.load_weights(weights, partial=True)
    if held < int(count):
        raise DusknetError(f"holds only the first {held} layers, not {count}", weights)
    if Path(out).exists() and Path(out).samefile(weights):
        raise DusknetError("is the input too, and would lose its later layers", out)
    write_weights(out, replace(net.snapshot(int(count)), seen=0))
    print(f"Saving weights to {out}")
