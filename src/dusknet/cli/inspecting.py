"""Looking at a network: `explain`, `speed`, `ops` and `visualize`."""

from functools import partial
from typing import Unpack

from dusknet.cli.project import ModelFlags, open_engine, open_network
from dusknet.compiler import report
from dusknet.compiler.engine import Engine
from dusknet.devices import describe_device
from dusknet.drawing.tensors import draw_filters
from dusknet.errors import DusknetError
from dusknet.formats.images import write_image
from dusknet.layers.weighted import WeightedLayer
from dusknet.network import Network
from dusknet.timing import time_on_host
from dusknet.training.checkpoints import base_name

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
    write_image(path := f"filters_{base_name(net)}.png", draw_filters([*shown.values()]))
    print(f"Wrote {path}, with a row for each of the layers {', '.join(map(str, shown))}")


def _announced_engine(cfg: str, weights: str | None, batch: int, flags: ModelFlags) -> Engine:
    net = Network.from_cfg(cfg, flags.get("dialect"))
    if weights is not None:
        net.load_weights(weights)
    engine = open_engine(net, flags)
    print(f"{cfg}: batch {batch} on {describe_device(engine.device, engine.dtype)}\n", flush=True)
    return engine
