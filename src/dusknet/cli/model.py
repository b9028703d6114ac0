"""The commands that inspect, export or edit a model."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Unpack

from dusknet.api.model import Model, check_export, load
from dusknet.cli.inputs import ModelFlags, load_named_model, split_weights, warn_if_random
from dusknet.devices import describe_device, time_on_host
from dusknet.errors import DusknetError
from dusknet.formats.images import write_image
from dusknet.formats.weights import write_weights
from dusknet.inference.explain import explain, make_random_images
from dusknet.log import log
from dusknet.model.layers.weighted import WeightedLayer
from dusknet.model.loading import load_network
from dusknet.model.network import Network
from dusknet.project import edit_weights
from dusknet.viz.tensors import draw_filters

_SECONDS_TO_TIME = 2


def print_plan(
    cfg: str, weights: str | None = None, *, batch: int = 1, **flags: Unpack[ModelFlags]
) -> None:
    print(explain(_load_and_announce(cfg, weights, batch, flags).engine, batch))


def measure_speed(
    cfg: str, count: str | None = None, *, batch: int = 1, **flags: Unpack[ModelFlags]
) -> None:
    if count is not None and not (count.isdecimal() and int(count) > 0):
        raise DusknetError(f"N is how many passes to time, so it cannot be {count}")
    engine = _load_and_announce(cfg, None, batch, flags).engine
    print(explain(engine, batch, timed=True))
    forward = partial(engine, make_random_images(engine, batch))
    if count:
        passes = int(count)
    else:
        passes = max(5, round(_SECONDS_TO_TIME / time_on_host(forward, engine.device, 1)))
    seconds = time_on_host(forward, engine.device, passes)
    print(f"\nMedian of {passes} passes: {1000 * seconds:.3f} ms, {batch / seconds:,.1f} images/s")


def count_operations(cfg: str) -> None:
    operations = load_network(cfg).count_flops()
    print(f"Floating Point Operations: {operations}")
    print(f"Floating Point Operations: {operations / 1e9:.2f} Bn")


def visualize(cfg: str, weights: str | None = None, *, dialect: str | None = None) -> None:
    net = load_network(cfg, weights, dialect)
    warn_if_random(weights)
    filters = {
        index: layer.get_effective_weight()
        for index, layer in enumerate(net.layers)
        if isinstance(layer, WeightedLayer) and layer.weight.shape[2:].numel() > 1
    }
    if not filters:
        raise DusknetError("has no filters larger than 1x1 to show", cfg)
    write_image(path := f"filters_{net.base_name}.png", draw_filters([*filters.values()]))
    print(f"Wrote {path}, with a row for each of the layers {', '.join(map(str, filters))}")


def export(
    path: str,
    *words: str | None,
    raw: bool = False,
    end_to_end: bool = False,
    thresh: float | None = None,
    names: str | None = None,
    **flags: Unpack[ModelFlags],
) -> None:
    weights, out = split_weights(path, words, "OUT")
    check_export(out, raw, end_to_end)
    model = load_named_model(path, weights, names, flags | {"device": "cpu"})
    if thresh is not None:
        model.thresh = thresh
        if not model.engine.net.heads:
            log.warning("-thresh has no effect, because the model is not a detector")
        elif Path(out).suffix.lower() == ".onnx" and not end_to_end:
            log.warning("-thresh has no effect on an ONNX file without -end_to_end")
    print(f"Wrote {', '.join(map(str, model.export(out, raw=raw, end_to_end=end_to_end)))}")


def keep_first_layers(
    cfg: str, weights: str, out: str, count: str, *, dialect: str | None = None
) -> None:
    net = load_network(cfg, dialect=dialect)
    if not count.isdecimal() or not 0 < int(count) <= len(net.layers):
        raise DusknetError(f"has {len(net.layers)} layers, so N cannot be {count}", cfg)
    write_weights(out, edit_weights.keep_first_layers(net, weights, int(count)))
    print(f"Saving weights to {out}")


def pack(cfg: str, weights: str, out: str, *, dialect: str | None = None) -> None:
    edit_weights.save_packed(load_network(cfg, weights, dialect), out)
    print(f"Saving packed weights to {out}: {Path(out).stat().st_size:,} bytes")


def average(cfg: str, out: str, *files: str, dialect: str | None = None) -> None:
    # Other commands take WEIGHTS as their second argument, so an existing OUT may be a mix-up.
    if Path(out).exists():
        raise DusknetError("exists already, and would be lost: OUT comes before the weights", out)
    write_weights(out, edit_weights.average_weights(load_network(cfg, dialect=dialect), files))
    print(f"Saving weights to {out}")


def _edit(
    edit: Callable[[Network], None],
    advice: str,
    cfg: str,
    weights: str,
    out: str,
    *,
    dialect: str | None = None,
) -> None:
    net = load_network(cfg, dialect=dialect)
    edit_weights.load_editable_weights(net, weights)
    edit(net)
    net.save_weights(out)
    print(f"Saving weights to {out}{advice}")


_WITHOUT_BATCH_NORM = "; use them with no batch_normalize or cbn in the cfg"
_WITH_BATCH_NORM = "; use them with batch_normalize=1 in every [convolutional] and [connected]"
denormalize = partial(_edit, edit_weights.remove_batch_norm, _WITHOUT_BATCH_NORM)
normalize = partial(_edit, edit_weights.add_batch_norm, _WITH_BATCH_NORM)
reset = partial(_edit, edit_weights.reset_batch_norm, "")
rescale = partial(_edit, edit_weights.rescale_input, "")
swap_red_and_blue = partial(_edit, edit_weights.swap_red_and_blue, "")


def _load_and_announce(cfg: str, weights: str | None, batch: int, flags: ModelFlags) -> Model:
    model = load(cfg, weights, **flags)
    hardware = describe_device(model.device, model.engine.dtype)
    print(f"{cfg}: batch {batch} on {hardware}\n", flush=True)
    return model
