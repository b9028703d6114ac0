"""The commands that inspect, export or edit a model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np

from dusknet.api.model import load
from dusknet.cli.inputs import ModelFlags, open_engine, open_network
from dusknet.devices import describe_device, time_on_host
from dusknet.errors import DusknetError
from dusknet.formats.images import write_image
from dusknet.formats.packed import Kind, write_packed
from dusknet.formats.weights import read_weights, write_weights
from dusknet.graph.onnx_export import check_onnx_path
from dusknet.inference import explain as report
from dusknet.inference.engine import Engine
from dusknet.kernels.specs import PadValue
from dusknet.log import log
from dusknet.model import weights_io
from dusknet.model.layers.weighted import WeightedLayer
from dusknet.model.network import Network
from dusknet.project import edit_weights
from dusknet.viz.tensors import draw_filters

_SECONDS_TO_TIME = 2


def explain(
    cfg: str, weights: str | None = None, *, batch: int = 1, **model: Unpack[ModelFlags]
) -> None:
    print(report.explain(_announced_engine(cfg, weights, batch, model), batch))


def speed(
    cfg: str, count: str | None = None, *, batch: int = 1, **model: Unpack[ModelFlags]
) -> None:
    if count is not None and not (count.isdecimal() and int(count) > 0):
        raise DusknetError(f"N is how many passes to time, so it cannot be {count}")
    engine = _announced_engine(cfg, None, batch, model)
    print(report.explain(engine, batch, timed=True))
    time = partial(
        time_on_host, partial(engine, report.make_random_images(engine, batch)), engine.device
    )
    passes = int(count) if count else max(5, round(_SECONDS_TO_TIME / time(1)))
    seconds = time(passes)
    print(f"\nMedian of {passes} passes: {1000 * seconds:.3f} ms, {batch / seconds:,.1f} images/s")


def ops(cfg: str) -> None:
    operations = Network.from_cfg(cfg).operations()
    print(f"Floating Point Operations: {operations}")
    print(f"Floating Point Operations: {operations / 1e9:.2f} Bn")


def visualize(cfg: str, weights: str | None = None, *, dialect: str | None = None) -> None:
    net = open_network(cfg, weights, dialect)
    shown = {
        index: layer.effective_weight()
        for index, layer in enumerate(net.layers)
        if isinstance(layer, WeightedLayer) and layer.weight.shape[2:].numel() > 1
    }
    if not shown:
        raise DusknetError("has no filters larger than 1x1 to show", cfg)
    write_image(path := f"filters_{net.base_name}.png", draw_filters([*shown.values()]))
    print(f"Wrote {path}, with a row for each of the layers {', '.join(map(str, shown))}")


def _announced_engine(cfg: str, weights: str | None, batch: int, flags: ModelFlags) -> Engine:
    net = Network.from_cfg(cfg, flags.get("dialect"))
    if weights is not None:
        net.load_weights(weights)
    engine = open_engine(net, flags)
    print(f"{cfg}: batch {batch} on {describe_device(engine.device, engine.dtype)}\n", flush=True)
    return engine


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
    edit_weights.remove_batch_norm, "; use them with no batch_normalize or cbn in the cfg"
)


normalize = _editing(
    edit_weights.add_batch_norm,
    "; use them with batch_normalize=1 in every [convolutional] and [connected]",
)


reset = _editing(edit_weights.reset_batch_norm)


rescale = _editing(edit_weights.rescale_input)


rgbgr = _editing(edit_weights.swap_red_and_blue)


def _load_real_weights(net: Network, path: str) -> None:
    """As training does, which takes no packed file; but all of the layers."""
    if (held := net.load_weights(path, partial=True)) < len(net.layers):
        raise DusknetError(f"holds only the first {held} layers of {net.net_section.path}", path)
