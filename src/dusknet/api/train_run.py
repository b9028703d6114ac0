"""One network's run in `dusknet train`: write its cfg, train and score it, and save the model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dusknet.api import evaluate
from dusknet.api.train_report import Report, choose_thresh
from dusknet.api.train_teacher import TrainedModel
from dusknet.data.datasets import ClassifiedImages, LabelledImages
from dusknet.data.shard import Shard
from dusknet.formats.cfg import parse_cfg
from dusknet.formats.model_file import write_model_file
from dusknet.formats.packed import serialize_packed
from dusknet.formats.reading import read_text
from dusknet.inference.classifier import Classifier
from dusknet.inference.detector import DEFAULT_NMS, Detector
from dusknet.log import silence_log
from dusknet.model.loading import load_with_contents
from dusknet.model.network import Network
from dusknet.model.settings import Settings, read_settings
from dusknet.model.weights_io import pack_records
from dusknet.project.adapt_cfg import is_task_aligned, rescale_schedule
from dusknet.project.dataset import Dataset
from dusknet.project.float_twin import copy_from_twin
from dusknet.project.recipe import RecipeOptions, choose_precision, make_recipe, remove_run_options
from dusknet.project.run_folder import RunFolder, RunRecord
from dusknet.project.template import Template
from dusknet.tasks.base import TrainSession, make_engine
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


@dataclass
class Run:
    """The training of one network in one folder. Only rank 0 writes and reports."""

    session: TrainSession
    callback: Callback
    dataset: Dataset
    held_out: list[str]
    record: RunRecord
    folder: RunFolder

    def say(self, message: str) -> None:
        if self.session.process_group.is_rank_zero:
            self.callback.on_message(message)

    def claim_folder(self) -> None:
        valid = [image.absolute() for image in self.dataset.valid]
        claim = partial(self.folder.claim, self.record, self.dataset.names, valid)
        self.session.process_group.broadcast(claim)

    def train(
        self,
        template: Template,
        wanted: RecipeOptions,
        limit: TimeLimit,
        teacher: TrainedModel | None = None,
        twin: TrainedModel | None = None,
    ) -> Report:
        """Train, save the model, and return its best validation."""
        session, dataset, folder = self.session, self.dataset, self.folder
        group, device, options = session.process_group, session.device, session.options
        start = group.broadcast(lambda: self._prepare(template, wanted, teacher, twin))
        session.options = replace(
            options,
            dialect=template.model_file.dialect if template.model_file else None,
            precision=options.precision or choose_precision(template.net, device),
            chart_folder=folder.path,
        )
        net, minutes = session.load_network(folder.cfg, start), wanted.choose_minutes(device)
        self.say(_describe_run(net, len(dataset.train), str(wanted.model), minutes))

        job = _make_job(net, dataset, folder, device)
        trainer, nms = session.make_trainer(net), _choose_nms(template)
        scorer = _Scorer(trainer, dataset, nms)
        job = replace(
            job,
            validation=scorer.make_validation(limit),
            reschedule=_make_rescheduler(net, folder, limit, minutes) if minutes else None,
        )
        session.train(trainer, job, self.callback)
        assert scorer.best is not None  # Every run ends with a validation.
        best = scorer.best.report
        group.broadcast(lambda: self._save_model(template, choose_thresh(best), nms))
        return best

    def _prepare(
        self,
        template: Template,
        wanted: RecipeOptions,
        teacher: TrainedModel | None,
        twin: TrainedModel | None,
    ) -> Path | None:
        """Write the run's cfg, unless it is being resumed. Return the weights to start from."""
        folder, session = self.folder, self.session
        if (last := folder.get_weights(LAST)).exists():
            self.say(f"Folder: {folder.path}, whose unfinished run is resumed")
            return last
        self.say(f"Folder: {folder.path}")
        world_size = session.process_group.size
        recipe = make_recipe(template, self.dataset, wanted, session.device, world_size)
        for note in recipe.notes:
            self.say(note)
        if not (recipe.weights or template.net.settings.pretrained):
            self.say(
                f"{wanted.model} has no pretrained weights, so training starts from random ones"
            )
        folder.write_cfg(folder.set_teacher(recipe.cfg, teacher.contents if teacher else None))
        weights = copy_from_twin(twin.net, Network.from_cfg(folder.cfg)) if twin else recipe.weights
        return folder.write_start_weights(weights) if weights else None

    def _save_model(self, template: Template, thresh: float | None, nms: float) -> None:
        folder = self.folder
        with silence_log():  # Training has already warned of anything in the cfg.
            net, contents = load_with_contents(folder.cfg, folder.get_weights(BEST))
        if old := template.model_file:
            contents = replace(
                old, cfg=contents.cfg, weights=contents.weights, trees=contents.trees
            )
        contents = replace(
            contents,
            cfg=remove_run_options(contents.cfg, unfreeze=not template.net.frozen),
            names=self.dataset.names,
            names_text=None,
            thresh=thresh or contents.thresh,
            nms=nms,
            held_out=self.held_out,
        )
        if net.has_binary_weights:
            # An interrupted run may already have written this file.
            folder.trainable_model.unlink(missing_ok=True)
            write_model_file(folder.trainable_model, contents)
            contents = replace(
                contents, weights=serialize_packed(pack_records(net.layers), net.seen)
            )
        write_model_file(folder.model, contents)
        folder.delete_checkpoints()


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
