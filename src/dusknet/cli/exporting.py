"""`export`."""

from pathlib import Path

from dusknet.api.model import load
from dusknet.cli.project import refuse_to_replace
from dusknet.formats.datafile import DataFile
from dusknet.kernels.filters import Border


def export(
    cfg: str,
    weights: str,
    out: str,
    *,
    raw: bool = False,
    names: str | None = None,
    dialect: str | None = None,
    xnor_padding: Border = 0,
) -> None:
    if names is None and (beside := Path(cfg).with_suffix(".names")).exists():
        names = str(beside)
    listing = (
        DataFile(names).file("names", "labels") if names and names.endswith(".data") else names
    )
    refuse_to_replace(out, cfg, weights, names, listing)
    model = load(cfg, weights, listing, device="cpu", dialect=dialect, xnor_padding=xnor_padding)
    model.export(out, raw=raw)
    print(f"Wrote {out}")
