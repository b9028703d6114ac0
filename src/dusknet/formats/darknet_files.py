"""Writing a model file's contents as the files that Darknet reads: weights, cfg and names."""

import re
from pathlib import Path, PureWindowsPath

from dusknet.errors import DusknetError, add_location
from dusknet.formats.model_file import ModelFile
from dusknet.formats.reading import split_lines
from dusknet.formats.weights import parse_weights, serialize_weights
from dusknet.formats.writing import make_folder, report_write_errors, write_atomically, write_text
from dusknet.log import log


def write_darknet_files(path: Path, model: ModelFile) -> list[Path]:
    """Write the weights to `path`, and the cfg, names and class trees beside it. Return the paths.

    Only `path` was asked for by name, so none of the other files is ever replaced.
    """
    cfg, trees = _place_trees(model, path)
    texts = {path.with_suffix(".cfg"): cfg}
    if model.names:
        if split_lines("\n".join(model.names)) != model.names or not all(model.names):
            cause = "cannot hold a name that is empty, has a line break, or has spaces around it"
            raise DusknetError(cause, path.with_suffix(".names"))
        listed = "".join(f"{name}\n" for name in model.names)
        texts[path.with_suffix(".names")] = model.names_text or listed
    texts |= trees
    missing = [each for each, text in texts.items() if not _is_written(each, text)]

    weights = parse_weights(model.weights, path)
    # int8 weights are expanded to floats, which Darknet reads and which round to the same bytes.
    # Binary weights stay packed, so that they are not mistaken for weights that can be trained.
    kinds = [record.kind for record in weights.records or []]
    expands = any(kind.is_int8 for kind in kinds) and not any(kind.is_bits for kind in kinds)
    with write_atomically(path) as file:
        file.writelines(serialize_weights(weights) if expands else [model.weights])
    for each in missing:
        make_folder(each.parent)
        write_text(each, texts[each])
    if weights.records is not None and not expands:
        log.warning(add_location("holds packed weights, which only dusknet reads", path))
    return [path, *texts]


def _place_trees(model: ModelFile, weights: Path) -> tuple[str, dict[Path, str]]:
    """Choose a path for each class tree. Return the cfg that names those paths, and the trees.

    A tree keeps its path if that is a .tree file in or below the cfg's folder. Any other tree is
    renamed, because a model file from a stranger must not choose where files are written.
    """
    cfg, trees = model.cfg, {}
    for number, (written, text) in enumerate(model.trees.items(), 1):
        path = PureWindowsPath(written)  # This class takes both slashes and backslashes.
        if path.anchor or ".." in path.parts or path.suffix != ".tree":
            path = PureWindowsPath(f"{weights.stem}.{number}.tree")
            option = rf"""(\btree\s*=\s*["']?){re.escape(written)}(?![^\s"'#])"""
            cfg = re.sub(option, rf"\g<1>{path.as_posix()}", cfg)
        trees[weights.parent / path.as_posix()] = text
    return cfg, trees


def _is_written(path: Path, text: str) -> bool:
    """Whether `path` holds `text` already. Raise if it holds something else."""
    with report_write_errors(path):
        if not path.exists():
            return False
        if path.read_bytes() != text.encode(errors="surrogateescape"):
            raise DusknetError("exists already, and would be lost; name another output", path)
    return True
