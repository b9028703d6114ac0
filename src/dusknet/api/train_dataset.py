"""`dusknet train`: read a folder of labelled photos, choose a run's folder, and train in it."""

import math
import shlex
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from hashlib import blake2b
from pathlib import Path

import torch

from dusknet.api.train_report import write_report
from dusknet.api.train_run import Run
from dusknet.api.train_teacher import (
    TrainedModel,
    add_pseudo_labels,
    find_unlabelled_images,
    load_teacher,
)
from dusknet.data.datasets import NO_BOXES
from dusknet.errors import DusknetError, StrPath
from dusknet.project.adapt_cfg import open_cfg
from dusknet.project.dataset import Dataset, Task, read_dataset
from dusknet.project.float_twin import BINARY_PRESET, TWIN_PRESET, is_float_twin
from dusknet.project.presets import has_pretrained_backbone, open_template
from dusknet.project.recipe import RecipeOptions
from dusknet.project.run_folder import RunRecord, choose_run_folder, read_earlier_names
from dusknet.project.split import hold_out, take_fingerprints, warn_of_copies
from dusknet.project.template import Template, load_template
from dusknet.tasks.base import TrainOptions, open_session
from dusknet.tasks.distillation import find_teacher_file
from dusknet.training.callbacks.base import Callback
from dusknet.training.time_limit import TimeLimit

_TWIN_SHARE = 0.2  # A float twin trains for this fraction of the minutes or epochs that are given.


def train_on_dataset(
    source: StrPath,
    out: StrPath | None,
    wanted: RecipeOptions,
    options: TrainOptions,
    callback: Callback,
) -> Path:
    """Start or resume a run, and return its model file."""
    limit, data = TimeLimit(), Path(source)
    with ExitStack() as stack, open_session(options) as session:
        group, device = session.process_group, session.device
        inputs = _open_inputs(data, wanted, device, read_earlier_names(out, data))
        given, template = stack.enter_context(inputs)
        wanted = replace(wanted, model=wanted.choose_model(given.task, device))
        dataset = _split(given, data)
        teacher = _choose_teacher(wanted, template, dataset)
        unlabelled = find_unlabelled_images(wanted.unlabelled, dataset) if wanted.unlabelled else []
        command = _format_command(data, wanted, options.seed, device)
        record = RunRecord(command, _digest_inputs(dataset, unlabelled, template, teacher))
        folder = group.broadcast(lambda: choose_run_folder(out, data, record, stack))
        held_out = [] if given.is_split else take_fingerprints(dataset.valid)
        run = Run(session, callback, dataset, held_out, record, folder)
        run.say(_describe_data(dataset))
        run.claim_folder()

        is_binary = wanted.model == BINARY_PRESET
        twin = _load_or_train_twin(run, wanted, template, teacher) if is_binary else None
        if (teacher := teacher or twin) and unlabelled:
            run.dataset = add_pseudo_labels(dataset, unlabelled, teacher, session)
            run.say(
                f"Images that the teacher labelled: {len(run.dataset.train) - len(dataset.train)}"
            )
        best = run.train(template, wanted, limit, teacher, twin)
    if group.is_rank_zero:
        run.say(f"\n{best}\n\nWrote {folder.model}")
        write_report(best, folder, data, run.say)
    return folder.model


def _choose_teacher(
    wanted: RecipeOptions, template: Template, dataset: Dataset
) -> TrainedModel | None:
    """Load the teacher that the user names, or else the one in the template's cfg."""
    net = template.net
    if wanted.teacher:
        return load_teacher(wanted.teacher, dataset, net)
    # A model file's teacher belongs to the run that made it, and the user cannot edit its cfg.
    if net.settings.teacher and not template.model_file:
        return load_teacher(find_teacher_file(net), dataset, net)
    if wanted.unlabelled and wanted.model != BINARY_PRESET:
        raise DusknetError("unlabelled images need a teacher, to label them")
    return None


def _load_or_train_twin(
    run: Run, wanted: RecipeOptions, template: Template, teacher: TrainedModel | None
) -> TrainedModel:
    """Return the float network that a binary one starts from, and train it if there is none."""
    if teacher and is_float_twin(teacher.net, template.net):
        return teacher
    run = replace(run, folder=run.folder.twin)
    if not run.session.process_group.broadcast(run.folder.model.exists):
        _train_twin(run, wanted)
    return load_teacher(run.folder.model, run.dataset, template.net)


def _train_twin(run: Run, wanted: RecipeOptions) -> None:
    run.say(f"First, `{TWIN_PRESET}` is trained as the float twin of the binary network")
    minutes = wanted.choose_minutes(run.session.device)
    shorter = RecipeOptions(
        model=TWIN_PRESET,
        epochs=wanted.epochs and math.ceil(_TWIN_SHARE * wanted.epochs),
        minutes=minutes and _TWIN_SHARE * minutes,
        size=wanted.size,
    )
    run.claim_folder()
    with open_template(TWIN_PRESET, as_classifier=run.dataset.task == "classifier") as cfg:
        run.train(load_template(cfg), shorter, TimeLimit())


@contextmanager
def _open_inputs(
    data: Path, wanted: RecipeOptions, device: torch.device, earlier: list[str]
) -> Iterator[tuple[Dataset, Template]]:
    """Read the data set and the template, whose cfg may be a temporary file."""
    # A preset can be a detector or a classifier, so the data set decides the task. With any other
    # model, the task follows from its layers.
    is_preset = wanted.model is None or has_pretrained_backbone(wanted.model)
    dataset = read_dataset(data, earlier_names=earlier) if is_preset else None
    model = wanted.choose_model(dataset.task, device) if dataset else str(wanted.model)
    with open_template(model, as_classifier=bool(dataset and dataset.task == "classifier")) as path:
        template = load_template(path)
        task: Task = "detector" if template.net.heads else "classifier"
        dataset = dataset or read_dataset(data, task, template.names or (), earlier_names=earlier)
        yield dataset, template


def _split(dataset: Dataset, data: Path) -> Dataset:
    """Check the user's split, or else hold some images out."""
    if dataset.is_split:
        warn_of_copies(dataset)
    dataset = hold_out(dataset, data)
    for name, images in ("training", dataset.train), ("validation", dataset.valid):
        if not any(map(dataset.get_classes, images)):
            raise DusknetError(f"has no labelled {name} image", data)
    return dataset


def _digest_inputs(
    dataset: Dataset, unlabelled: list[Path], template: Template, teacher: TrainedModel | None
) -> str:
    """Hash what a resumed run must not change, above all the split."""
    digest = blake2b(ascii([str(open_cfg(template.net)), dataset.names]).encode(), digest_size=8)
    digest.update(teacher.contents.weights if teacher else b"")
    for side, images in enumerate([dataset.train, dataset.valid, unlabelled]):
        for image in images:
            digest.update(ascii([side, image.name, dataset.classes.get(image)]).encode())
            digest.update(dataset.labels.get(image, NO_BOXES).tobytes())
    return digest.hexdigest()


def _format_command(
    data: Path, wanted: RecipeOptions, seed: int | None, device: torch.device
) -> str:
    """Spell out the command that starts this run. Only the same command resumes it."""
    paths = {
        key: Path(x).resolve() for key in ("teacher", "unlabelled") if (x := vars(wanted)[key])
    }
    flags = vars(wanted) | paths | {"seed": seed, "device": device.type}
    words = (
        word for key, value in flags.items() if value is not None for word in (f"-{key}", value)
    )
    return shlex.join(["dusknet", "train", str(data.resolve()), *map(str, words)])


def _describe_data(dataset: Dataset) -> str:
    classes = "1 class" if len(dataset.names) == 1 else f"{len(dataset.names)} classes"
    train, valid = len(dataset.train), len(dataset.valid)
    return f"Data: {classes}, with {train} images to train on and {valid} to score"
