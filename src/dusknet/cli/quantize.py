"""The `quantize` command."""

from pathlib import Path
from typing import Unpack

from dusknet.api.evaluate import ClassifierReport, DetectorReport
from dusknet.api.model import Model
from dusknet.cli.inputs import ModelFlags, load_named_model, split_weights
from dusknet.cli.parsing import quote_for_shell
from dusknet.errors import DusknetError
from dusknet.formats.model_file import SUFFIX, is_model_file
from dusknet.formats.overwrite import check_replaceable
from dusknet.formats.writing import make_folder
from dusknet.log import log, silence_log


def quantize(
    path: str, *words: str | None, names: str | None = None, **flags: Unpack[ModelFlags]
) -> None:
    *others, out = words
    if out is None or not is_model_file(out):
        raise DusknetError(f"OUT comes last, and is a model file, whose name ends in {SUFFIX}")
    weights, data = split_weights(path, others, "DATA")
    check_replaceable(out)
    model = load_named_model(path, weights, names, flags | {"device": "cpu"})
    make_folder(Path(out).parent)
    int8_model = model.quantize(data)
    int8_model.save(out)
    print(f"Wrote {out}: {Path(out).stat().st_size / 1e6:.1f} MB", flush=True)
    _compare_accuracy(model, int8_model, data)
    print(f"Next: dusknet predict {quote_for_shell(out)} PHOTOS")


def _compare_accuracy(model: Model, int8_model: Model, data: str) -> None:
    try:
        before = model.evaluate(data)
    except DusknetError as error:
        log.info(f"The accuracy is not measured, because that needs labels. {error}")
        return
    with silence_log():  # The first evaluation has given the warnings about the data.
        after = int8_model.evaluate(data)
    print(f"Float: {_summarize(before)}\nint8:  {_summarize(after)}")


def _summarize(report: DetectorReport | ClassifierReport) -> str:
    return str(report).splitlines()[-1]
