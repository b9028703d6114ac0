"""The `predict` command, which runs a detector or a classifier on photos."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Unpack

from PIL import Image

from dusknet.api.model import Model
from dusknet.cli.inputs import ModelFlags, Pictures, load_named_model, read_given_images
from dusknet.errors import DusknetError
from dusknet.formats.images import Pixels
from dusknet.formats.model_file import is_model_file
from dusknet.formats.weights import refuse_foreign_model
from dusknet.log import log, replace_controls
from dusknet.viz.draw import draw_caption
from dusknet.viz.fonts import replace_undrawable


def predict(
    path: str,
    *words: str,
    out: str = "predictions",
    thresh: float | None = None,
    names: str | None = None,
    **flags: Unpack[ModelFlags],
) -> None:
    weights, *sources = (None, *words) if is_model_file(path) else words
    if not sources:
        refuse_foreign_model(path)
        missing = "SOURCE" if is_model_file(path) else "WEIGHTS or SOURCE"
        raise DusknetError(f"{missing} is missing: MODEL is a model file, or a cfg and its weights")
    model = load_named_model(path, weights, names, flags)
    pictures = Pictures(out, sources[0], named_by_user=True)
    for source, name, image, pixels in _read_sources([*map(str, sources)], pictures):
        summary, picture = _annotate(model, pixels, thresh)
        print(replace_controls(f"{name}: {summary}"))
        is_in_folder = image != Path(source) and image.is_relative_to(source)
        relative = image.relative_to(source) if is_in_folder else Path(image.name)
        pictures.save_in_folder(picture, relative)
    print(f"Wrote the pictures to {pictures.folder}")


def _read_sources(
    sources: list[str], pictures: Pictures
) -> Iterator[tuple[str, str, Path, Pixels]]:
    """Yield (source, name, path, pixels). If a source fails, raise once the others are read."""
    failed = 0
    for source in sources:
        try:
            for image in read_given_images(source, pictures):
                yield source, *image
        except DusknetError as error:
            if len(sources) == 1:
                raise
            log.warning(str(error))
            failed += 1
    if failed:
        raise DusknetError(f"{failed} of the {len(sources)} sources could not be read")


def _annotate(model: Model, pixels: Pixels, thresh: float | None) -> tuple[str, Image.Image]:
    """Return a summary of what the model sees in an image, and a picture that shows it."""
    if not model.engine.net.heads:
        (best,) = model.classify(pixels, top=1)
        caption = f"{replace_undrawable(best.name, best.class_id)} {best.confidence:.0%}"
        picture = Image.fromarray(draw_caption(pixels, [caption]))
        return f"{best.name} {best.confidence:.0%}", picture
    found = model.detect(pixels, thresh)
    counts = Counter(each.name for each in found).most_common()
    return ", ".join(f"{count} {name}" for name, count in counts) or "nothing", found.plot()
