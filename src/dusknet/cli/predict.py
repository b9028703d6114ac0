"""The `predict` command, which runs a detector or a classifier on photos, videos and cameras."""

from pathlib import Path
from typing import Any, cast

from dusknet.cli.inputs import ModelFlags, load_named_model, warn_if_random
from dusknet.errors import DusknetError
from dusknet.formats.model_file import is_model_file
from dusknet.formats.weights import refuse_foreign_model
from dusknet.inference.tiling import MIN_TILE
from dusknet.log import log

_OUTPUTS = {"out", "json", "csv", "labels", "show"}


def predict(
    path: str,
    *words: str,
    names: str | None = None,
    classes: str | None = None,
    tile_size: int | None = None,
    s: int = 0,
    **flags: Any,
) -> None:
    """Call `Model.predict`, whose keywords are the flags that are not named here."""
    weights, *sources = (None, *words) if is_model_file(path) else words
    if not sources:
        refuse_foreign_model(path)
        missing = "SOURCE" if is_model_file(path) else "WEIGHTS or SOURCE"
        raise DusknetError(f"{missing} is missing: MODEL is a model file, or a cfg and its weights")
    if "tile" in flags and (size := next(filter(_is_tile_size, sources), None)):
        raise DusknetError(f"-tile takes no value; to set the tiles' size, use -tile_size {size}")
    loading = {key: flags.pop(key) for key in ModelFlags.__annotations__ if key in flags}
    model = load_named_model(path, weights, names, cast(ModelFlags, loading))
    if not is_model_file(path):
        warn_if_random(weights)

    if not flags.keys() & _OUTPUTS:
        flags["out"] = "predictions"
    if flags.keys() & {"host", "port"} and "show" not in flags:
        log.warning("-host and -port have no effect without -show")
    if classes:  # A name may itself hold a comma, as ImageNet's do.
        flags["classes"] = [classes] if classes in model.names else classes.strip(", ").split(",")
    if tile_size:
        flags["tile"] = tile_size
    report = model.predict([source or "-" for source in sources], step=s + 1, **flags)
    if report.skipped:
        raise DusknetError(f"{len(report.skipped)} of the sources could not be read")


def _is_tile_size(source: str | None) -> bool:
    """Whether a word is a number that names no file, and is too large to be a camera's."""
    if not source or not source.isdecimal():
        return False
    return int(source) >= MIN_TILE and not Path(source).exists()
