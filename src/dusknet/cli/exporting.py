"""`export`."""

from pathlib import Path

from dusknet.api.model import load
from dusknet.compiler.onnx_export import check_onnx_path
from dusknet.kernels.filters import PadValue


def export(
    cfg: str,
    weights: str,
    out: str,
    *,
    raw: bool = False,
    names: str | None = None,
    dialect: str | None = None,
    xnor_padding: PadValue = 0,
) -> None:
    check_onnx_path(out)
    if names is None and (beside := Path(cfg).with_suffix(".names")).exists():
        names = str(beside)
    model = load(cfg, weights, names, device="cpu", dialect=dialect, xnor_padding=xnor_padding)
    model.export(out, raw=raw)
    print(f"Wrote {out}")
