"""Training on a folder of labelled photos: write a cfg for it, train that, and save the model."""

import math
import shlex
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dusknet.api import evaluate
from dusknet.api.train_report import Report, Say, choose_thresh, write_report
from dusknet.data.datasets import NO_BOXES, ClassifiedImages, LabelledImages
from dusknet.data.shard import Shard
from dusknet.errors import DusknetError, StrPath
from dusknet.formats.cfg import parse_cfg
from dusknet.formats.model_file import write_model_file
from dusknet.formats.reading import read_text
from dusknet.inference.classifier import Classifier
from dusknet.inference.detector import DEFAULT_NMS, Detector
from dusknet.log import silence_log
from dusknet.model.loading import load_with_contents
from dusknet.model.network import Network
from dusknet.model.settings import Settings, read_settings
from dusknet.project.adapt_cfg import is_task_aligned, open_cfg, rescale_schedule
from dusknet.project.dataset import Dataset, Task, read_dataset
from dusknet.project.presets import has_pretrained_backbone, open_template
from dusknet.project.recipe import RecipeOptions, choose_precision, make_recipe, unfreeze
from dusknet.project.run_folder import RunFolder, RunRecord, choose_run_folder, read_earlier_names
from dusknet.project.split import hold_out, take_fingerprints, warn_of_copies
from dusknet.project.template import Template, load_template
from dusknet.tasks.base import TrainOptions, TrainSession, make_engine, open_session
from dusknet.tasks.classifier import make_classifier_job
from dusknet.tasks.detector import make_detector_job
from dusknet.training.callbacks.base import Callback
from dusknet.training.checkpoint.files import BEST, LAST
from dusknet.training.checkpoint.writer import CheckpointWriter
from dusknet.training.job import TrainJob, Validation
from dusknet.training.time_limit import TimeLimit
from dusknet.training.trainer import Trainer

_MIN_VALIDATIONS, _MIN_VALIDATION_INTERVAL = 4, 2000
# A fast GPU would spend much of its time on saving a checkpoint every hundred iterations.
_GPU_CHECKPOINT_INTERVAL, _CPU_CHECKPOINT_INTERVAL = 500, 100
_NEVER = 2**62
# The task-aligned loss ranks boxes by how well they fit, so NMS can afford to be more lenient.
_TASK_ALIGNED_NMS = 0.6


@dataclass(frozen=True)
class _Score:
    value: float
    report: Report


def train_on_dataset(
    source: StrPath,
    out: StrPath | None,
    wanted: RecipeOptions,
    options: TrainOptions,
    callback: Callback,
) -> Path:
    """Start or resume a run, and return its model file."""
    limit, data = TimeLimit(), Path(source)
    with ExitStack() as locks, open_session(options) as session:
        group, device = session.process_group, session.device
        say = callback.on_message if group.is_rank_zero else Callback().on_message
        minutes = wanted.choose_minutes(device)
        with _open_inputs(data, wanted, device, read_earlier_names(out, data)) as (given, template):
            model = wanted.choose_model(given.task, device)
            wanted = replace(wanted, model=model)
            dataset = _split(given, data)
            command = _format_command(data, wanted, options.seed, device)
            record = RunRecord(command, _digest_inputs(dataset, template))
            folder = group.broadcast(lambda: choose_run_folder(out, data, record, locks))
            start = group.broadcast(
                lambda: _prepare_run(folder, record, template, dataset, wanted, session, say)
            )
        session.options = replace(
            options,
            dialect=template.model_file.dialect if template.model_file else None,
            precision=options.precision or choose_precision(template.net, device),
            chart_folder=folder.path,
        )
        net = session.load_network(folder.cfg, start)
        say(_describe_run(net, len(dataset.train), model, minutes))

        job = _make_job(net, dataset, folder, device)
        trainer, nms = session.make_trainer(net), _choose_nms(template)
        scorer = _Scorer(trainer, dataset, nms)
        job = replace(
            job,
            validation=scorer.make_validation(limit),
            reschedule=_make_rescheduler(net, folder, limit, minutes) if minutes else None,
        )
        session.train(trainer, job, callback)
        assert scorer.best is not None  # Every run ends with a validation.
        best = scorer.best.report
        if group.is_rank_zero:
            held_out = [] if given.is_split else take_fingerprints(dataset.valid)
            _save_model(folder, template, dataset.names, choose_thresh(best), nms, held_out)
    if group.is_rank_zero:
        say(f"\n{best}\n\nWrote {folder.model}")
        write_report(best, folder, data, say)
    return folder.model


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


def _digest_inputs(dataset: Dataset, template: Template) -> str:
    """Hash what a resumed run must not change, above all the split."""
    digest = blake2b(ascii([str(open_cfg(template.net)), dataset.names]).encode(), digest_size=8)
    for side, images in enumerate([dataset.train, dataset.valid]):
        for image in images:
            digest.update(ascii([side, image.name, dataset.classes.get(image)]).encode())
            digest.update(dataset.labels.get(image, NO_BOXES).tobytes())
    return digest.hexdigest()


def _format_command(
    data: Path, wanted: RecipeOptions, seed: int | None, device: torch.device
) -> str:
    """Spell out the command that starts this run. Only the same command resumes it."""
    flags = vars(wanted) | {"seed": seed, "device": device.type}
    words = (
        word for key, value in flags.items() if value is not None for word in (f"-{key}", value)
    )
    return shlex.join(["dusknet", "train", str(data.resolve()), *map(str, words)])


def _prepare_run(
    folder: RunFolder,
    record: RunRecord,
    template: Template,
    dataset: Dataset,
    wanted: RecipeOptions,
    session: TrainSession,
    say: Say,
) -> Path | None:
    """Write the run's cfg, unless it is being resumed. Return the weights to start from."""
    classes = "1 class" if len(dataset.names) == 1 else f"{len(dataset.names)} classes"
    train, valid = len(dataset.train), len(dataset.valid)
    say(f"Data: {classes}, with {train} images to train on and {valid} to score")
    folder.claim(record, dataset.names, [image.absolute() for image in dataset.valid])
    if (last := folder.get_weights(LAST)).exists():
        say(f"Folder: {folder.path}, whose unfinished run is resumed")
        return last
    say(f"Folder: {folder.path}")
    recipe = make_recipe(template, dataset, wanted, session.device, session.process_group.size)
    for note in recipe.notes:
        say(note)
    if not (recipe.weights or template.net.settings.pretrained):
        say(f"{wanted.model} has no pretrained weights, so training starts from random ones")
    folder.write_cfg(recipe.cfg)
    return folder.write_start_weights(recipe.weights) if recipe.weights else None


def _describe_run(net: Network, images: int, model: str, minutes: float | None) -> str:
    s = net.settings
    length = f"{s.max_batches * s.batch / images:.0f} epochs ({s.max_batches} iterations)"
    if minutes:
        length = f"at most {minutes:g} minutes and {length}"
    return f"Model: {model} at {s.width} x {s.height}, in batches of {s.batch}, for {length}"


def _make_job(net: Network, dataset: Dataset, folder: RunFolder, device: torch.device) -> TrainJob:
    interval = _CPU_CHECKPOINT_INTERVAL if device.type == "cpu" else _GPU_CHECKPOINT_INTERVAL
    checkpoints = CheckpointWriter([net], folder.checkpoints, _NEVER, interval)
    if dataset.task == "detector":
        labels = [dataset.labels[image] for image in dataset.train]
        return make_detector_job(net, LabelledImages(dataset.train, labels), checkpoints)
    classes = np.array([dataset.classes[image] for image in dataset.train])
    return make_classifier_job(net, ClassifiedImages(dataset.train, classes), checkpoints)


class _Scorer:
    """Scores the validation images as `Model.evaluate` does, and keeps the best score."""

    best: _Score | None = None  # A report holds every image's detections, so no other is kept.

    def __init__(self, trainer: Trainer, dataset: Dataset, nms: float) -> None:
        self._trainer, self._dataset, self._nms = trainer, dataset, nms

    def make_validation(self, limit: TimeLimit) -> Validation:
        epoch = math.ceil(len(self._dataset.train) / self._trainer.net.settings.batch)
        name = "AP" if self._dataset.task == "detector" else "top1"
        measure = limit.time_validation()(self._measure)
        interval = max(epoch, _MIN_VALIDATION_INTERVAL)
        return Validation(name, interval, measure, self._combine, _MIN_VALIDATIONS)

    def _measure(self, shard: Shard) -> Any:
        dataset, engine = self._dataset, make_engine(self._trainer)
        images = dataset.valid[shard.get_slice(len(dataset.valid))]
        same_ids = np.arange(len(dataset.names))
        if dataset.task == "detector":
            return evaluate.match_detections(Detector(engine), dataset, images, same_ids, self._nms)
        return evaluate.collect_answers(Classifier(engine), dataset, images, same_ids)

    def _combine(self, shards: list[Any]) -> _Score:
        total = reduce(lambda first, second: first.merge(second), shards)
        if self._dataset.task == "detector":
            report = evaluate.make_detector_report(total, self._dataset.names)
            score = _Score(report.ap, report)
        else:
            score = _Score(total.value, evaluate.make_classifier_report(total))
        if self.best is None or score.value >= self.best.value:
            self.best = score
        return score


def _make_rescheduler(
    net: Network, folder: RunFolder, limit: TimeLimit, minutes: float
) -> Callable[[int], Settings]:
    """Return a `TrainJob.reschedule` that also keeps the cfg file up to date, for resuming."""
    original, upper_bound = read_text(folder.cfg), net.settings.max_batches
    # A resumed run gets the same fraction of the time as it has left of the iterations.
    seconds = 60 * minutes * (1 - net.seen / net.settings.batch / upper_bound)

    def reschedule(done: int) -> Settings:
        planned = net.settings.max_batches
        last = min(limit.estimate_last_iteration(done, planned, seconds), upper_bound)
        if last == planned:
            return net.settings
        folder.write_cfg(text := rescale_schedule(original, last))
        with silence_log():
            return read_settings(parse_cfg(text, folder.cfg)[0])

    return reschedule


def _choose_nms(template: Template) -> float:
    if template.model_file:
        return template.model_file.nms
    return _TASK_ALIGNED_NMS if is_task_aligned(template.net) else DEFAULT_NMS


def _save_model(
    folder: RunFolder,
    template: Template,
    names: list[str],
    thresh: float | None,
    nms: float,
    held_out: list[str],
) -> None:
    with silence_log():  # Training has already warned of anything in the cfg.
        _, contents = load_with_contents(folder.cfg, folder.get_weights(BEST))
    if old := template.model_file:
        contents = replace(old, cfg=contents.cfg, weights=contents.weights, trees=contents.trees)
    cfg = contents.cfg if template.net.frozen else unfreeze(contents.cfg)
    contents = replace(contents, cfg=cfg, names=names, names_text=None, nms=nms, held_out=held_out)
    write_model_file(folder.model, replace(contents, thresh=thresh or contents.thresh))
    folder.delete_checkpoints()
