"""The `quantize` command."""

from pathlib import Path
from typing import Unpack

from dusknet.api.evaluate import ClassifierReport, DetectorReport
from dusknet.api.model import Model
from dusknet.cli.inputs import ModelFlags, load_named_model, split_weights
from dusknet.cli.parsing import quote_for_shell
from dusknet.errors import DusknetError
from dusknet.formats.data_yaml import YAML_SUFFIXES
from dusknet.formats.model_file import SUFFIX, is_model_file
from dusknet.formats.overwrite import check_replaceable
from dusknet.formats.writing import make_folder
from dusknet.log import log, silence_log


def quantize(
    path: str, *words: str | None, names: str | None = None, **flags: Unpack[ModelFlags]
) -> None:
    *others, out = words
    has_spare_word = is_model_file(path) and len(others) > 1
    if out is None or not is_model_file(out) or has_spare_word:
        cause = f"give one DATA, with any glob in quotes, and then OUT, which ends in {SUFFIX}"
        raise DusknetError(cause)
    weights, data = split_weights(path, others, "DATA")
    check_replaceable(out)
    model = load_named_model(path, weights, names, flags | {"device": "cpu"})
    int8_model = model.quantize(data)
    make_folder(Path(out).parent)
    int8_model.save(out)
    print(f"Wrote {out}: {Path(out).stat().st_size / 1e6:.1f} MB", flush=True)
    _compare_accuracy(model, int8_model, data)
    print(f"Next: dusknet predict {quote_for_shell(out)} PHOTOS")


def _compare_accuracy(model: Model, int8_model: Model, data: str) -> None:
    if not (Path(data).is_dir() or Path(data).suffix.lower() in (".data", *YAML_SUFFIXES)):
        log.info("The accuracy is measured only for a labelled folder, .data file or data.yaml")
        return
    try:
        before = model.evaluate(data)
    except DusknetError as error:
        log.info(f"The accuracy is not measured: {error}")
        return
    with silence_log():  # The first evaluation has given the warnings about the data.
        after = int8_model.evaluate(data)
    print(f"Float: {_summarize(before)}\nint8:  {_summarize(after)}")


def _summarize(report: DetectorReport | ClassifierReport) -> str:
    return str(report).splitlines()[-1]
