"""Loading the network that a project starts from, and adapting it to the project's classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dusknet.errors import DusknetError, StrPath
from dusknet.formats.cfg import CfgText
from dusknet.formats.labels import Truth
from dusknet.formats.lists import read_names
from dusknet.formats.model_file import ModelFile, is_model_file
from dusknet.formats.weights import Weights, parse_weights
from dusknet.model.loading import load_with_contents
from dusknet.model.network import Network
from dusknet.model.pretrained import find_local_checkpoint
from dusknet.model.weights_io import LOST_BY_PACKING
from dusknet.project import adapt_cfg
from dusknet.project.fine_tune import FineTuningStart, count_checked_classes, prepare_fine_tuning


@dataclass(frozen=True)
class Template:
    net: Network
    trained_layers: int = 0
    """The number of leading layers whose weights were loaded."""
    names: list[str] | None = None
    model_file: ModelFile | None = None

    @property
    def is_trained(self) -> bool:
        return self.trained_layers == len(self.net.layers)


@dataclass(frozen=True)
class AdaptedTemplate:
    cfg: CfgText
    """The cfg for the new classes. Edit it further through the sections of the template."""
    weights: Weights | None
    """The weights to start from, or None if the template has none."""
    notes: list[str]
    """Sentences that tell the user what was carried over."""


def load_template(path: Path, weights: StrPath | None = None) -> Template:
    """Load a model file, or a cfg with any weights and the .names file that is beside it."""
    if is_model_file(path):
        net, contents = load_with_contents(path, weights)
        records = parse_weights(contents.weights, path).records or []
        if any(record.kind.is_bits for record in records):
            raise DusknetError(LOST_BY_PACKING, path)
        if len(contents.names) not in (0, classes := count_checked_classes(net)):
            cause = f"has {len(contents.names)} names, but its network has {classes} classes"
            raise DusknetError(cause, path)
        return Template(net, len(net.layers), contents.names or None, contents)
    net = Network.from_cfg(path)
    covered = net.load_start_weights(weights) if weights else 0
    has_names = covered == len(net.layers) and (beside := path.with_suffix(".names")).exists()
    names = read_names(beside, count_checked_classes(net)) if has_names else None
    return Template(net, covered, names)


def adapt_template(
    template: Template, names: Sequence[str], truth: Truth, seed: int
) -> AdaptedTemplate:
    """Give the template the classes `names`. A new detector's anchors are fitted to `truth`."""
    old = template.net
    if template.is_trained:
        tuning = prepare_fine_tuning(old, template.names, names)
        notes = _describe_fine_tuning(tuning, template, len(names))
        return AdaptedTemplate(tuning.cfg, tuning.weights, notes)
    cfg = adapt_cfg.open_cfg(old)
    adapt_cfg.set_classes(cfg, old, len(names))
    if old.heads:
        adapt_cfg.refit_anchors(cfg, old, truth, seed)
    if checkpoint := find_local_checkpoint(old.settings, old.net_section):
        cfg.set(old.net_section, pretrained=checkpoint.resolve())  # The new cfg lies elsewhere.
    if not (count := template.trained_layers):
        return AdaptedTemplate(cfg, None, [])
    new = adapt_cfg.build_checked(cfg, old)
    redrawn = [index for index in adapt_cfg.copy_matching_weights(old, new) if index < count]
    notes = [f"Copied the first {count} layers of the weights", *_list_redrawn(redrawn)]
    return AdaptedTemplate(cfg, new.take_snapshot(), notes)


def _describe_fine_tuning(tuning: FineTuningStart, template: Template, classes: int) -> list[str]:
    path = template.net.net_section.path
    note = f"Carried over {tuning.carried} of the {classes} classes from {path}"
    if template.names is None:
        source = "the model file" if is_model_file(path) else path.with_suffix(".names")
        outcome = "they are assumed to be in the same order"
        if not tuning.carried:
            outcome = "every class starts afresh"
        note += f". Found no names for its classes in {source}, so {outcome}"
    return [note, *_list_redrawn(tuning.redrawn)]


def _list_redrawn(layers: list[int]) -> list[str]:
    listed = ", ".join(map(str, layers))
    return [f"These layers changed their shape, and start afresh: {listed}"] if layers else []
