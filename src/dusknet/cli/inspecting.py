"""`explain` and `speed`."""

from functools import partial
from typing import Unpack

from dusknet.cli.project import ModelFlags, open_engine
from dusknet.compiler import report
from dusknet.compiler.engine import Engine
from dusknet.devices import describe
from dusknet.errors import DusknetError
from dusknet.network import Network
from dusknet.timing import median_seconds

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
        median_seconds, partial(engine, report.random_images(engine, batch)), engine.device
    )
    passes = int(count) if count else max(5, round(_SECONDS_TO_TIME / time(1)))
    seconds = time(passes)
    print(f"\nMedian of {passes} passes: {1000 * seconds:.3f} ms, {batch / seconds:,.1f} images/s")


def _announced_engine(cfg: str, weights: str | None, batch: int, flags: ModelFlags) -> Engine:
    engine = open_engine(Network.from_cfg(cfg, flags.get("dialect")), weights, flags)
    print(f"{cfg}: batch {batch} on {describe(engine.device, engine.dtype)}\n", flush=True)
    return engine
