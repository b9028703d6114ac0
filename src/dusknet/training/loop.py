"""The training loop: it steps, saves checkpoints, validates, and rolls back a diverged run."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from dusknet.data.loader import Batches, LoaderConfig
from dusknet.errors import DusknetError
from dusknet.formats.state import Arrays, RunState
from dusknet.formats.weights import read_weights
from dusknet.log import log
from dusknet.training.callbacks.base import Callback
from dusknet.training.checkpoint.files import BEST, FINAL, LAST, digest_file
from dusknet.training.checkpoint.resume import ResumeOptions, resume
from dusknet.training.checkpoint.snapshot import Snapshot, Snapshots
from dusknet.training.divergence import Diverged, DivergenceMonitor, count_rollback, get_rate_factor
from dusknet.training.history import History
from dusknet.training.job import Score, TrainJob, Validation
from dusknet.training.microbatch import is_out_of_memory
from dusknet.training.signals import DeferredSignals
from dusknet.training.trainer import Trainer

_MIN_VALIDATION_INTERVAL = 100
_ROLLBACK_SNAPSHOT_INTERVAL = 100
_RESCHEDULE_INTERVAL = 5
_SCORE_TOLERANCE = 1e-4  # The same weights may score a little differently on each GPU run.


def run_training(
    trainer: Trainer, job: TrainJob, options: ResumeOptions, callbacks: Sequence[Callback]
) -> Path:
    """Train up to `max_batches`, and return the path of the final weights."""
    group = trainer.process_group
    with ExitStack() as stack:
        snapshots = stack.enter_context(closing(Snapshots(trainer)))
        if group.is_rank_zero:
            stack.enter_context(job.checkpoints.open(snapshots.nbytes))
        state, best = resume(options, job.checkpoints.files, snapshots, group)
        callbacks = [stack.enter_context(closing(each)) for each in callbacks if group.is_rank_zero]
        for callback in callbacks:
            callback.on_train_start(trainer, job)
        signals = stack.enter_context(DeferredSignals())
        had_finished = trainer.iteration >= trainer.net.settings.max_batches
        loop = _Loop(trainer, job, state, snapshots, callbacks, signals)
        loop.set_score_to_beat(best)
        loop.train()
        for callback in callbacks:
            callback.on_train_end(loop.state)
    # Wait for rank 0 to finish writing, because torchrun would kill it if another rank exited.
    group.gather(None)
    if signals.received or trainer.iteration < trainer.net.settings.max_batches:
        signals.exit(quietly=not group.is_rank_zero)
    final, given = job.checkpoints.files.get_path(FINAL), options.weights[0]
    # If no training was needed, BASE_final may belong to another run than the given weights.
    return given if given and had_finished and not _is_result(final, given, trainer) else final


def _is_result(final: Path, given: Path, trainer: Trainer) -> bool:
    """Return whether `final` holds the given weights, or the moving average saved with them."""
    if trainer.net.settings.ema_decay:
        with trainer.use_result_weights(), suppress(DusknetError):
            return np.array_equal(read_weights(final)[0].values, trainer.net.take_snapshot().values)
    return digest_file(given) == digest_file(final)


class _RollbackSnapshot(NamedTuple):
    snapshot: Snapshot
    state: RunState


class _Loop:
    """One rank's loop. All ranks make the same decisions, but only rank 0 reports and saves."""

    def __init__(
        self,
        trainer: Trainer,
        job: TrainJob,
        state: RunState,
        snapshots: Snapshots,
        callbacks: list[Callback],
        signals: DeferredSignals,
    ) -> None:
        self._trainer, self._job, self._group = trainer, job, trainer.process_group
        self._snapshots, self._callbacks, self._signals = snapshots, callbacks, signals
        self._latest_end = self._end
        self._older = self._newer = _RollbackSnapshot(snapshots.take(), state.copy())
        self._start_from(state)

    @property
    def _end(self) -> int:
        return self._trainer.net.settings.max_batches

    def set_score_to_beat(self, best: Arrays | None) -> None:
        """Score the saved best weights again, because the validation set may have changed."""
        validation, state, start = self._job.validation, self.state, self._older
        if validation is None:
            return
        score = 0.0
        if best is not None:
            self._snapshots.restore(start.snapshot.seen, best)
            score = self._validate(validation).value
            self._restore(start.snapshot)
        if best is not None and state.scores and abs(score - state.best_score) < _SCORE_TOLERANCE:
            self._job.checkpoints.files.adopt(BEST)
        else:
            state.best_score = start.state.best_score = score

    def train(self) -> None:
        """Train until `max_batches`, or until a signal asks any rank to stop."""
        if self._trainer.iteration >= self._end:
            self._validate_if_due()
            # An existing final weights file may belong to another run, so do not replace it.
            if not self._job.checkpoints.files.get_path(FINAL).exists():
                self._save([FINAL], self._older.snapshot, wait=True)
            return
        if self._trainer.device.type == "cuda" and self._trainer.iteration >= self.state.origin:
            self._warm_up()
        while True:
            try:
                self._validate_if_due()
                iterations = range(self._trainer.iteration + 1, self._latest_end + 1)
                with closing(self._load_batches(iterations)) as batches:
                    for images, truth in batches:
                        self._run_iteration(images, truth)
                        if self._trainer.iteration == self._end:
                            break
                        if self._history.stop_requested:
                            self._save_before_exit()
                            break
                return
            except Diverged as symptom:
                self._roll_back(symptom)

    def _roll_back(self, symptom: Diverged) -> None:
        """Roll back to the older of two snapshots, because the newer may already have diverged."""
        net, snapshot = self._trainer.net, self._older.snapshot
        iteration = snapshot.seen[0] // net.settings.batch
        state = count_rollback(net, symptom, self.state, self._older.state, iteration)
        self._newer = self._older
        self._restore(snapshot)
        self._start_from(state)
        for callback in self._callbacks:
            callback.on_rollback(iteration, get_rate_factor(state))

    def _start_from(self, state: RunState) -> None:
        self.state, self._history = state, History(self._trainer, state)
        self._monitor = DivergenceMonitor(state, self._job.loss_should_fall)
        self._unchecked_snapshots: dict[int, Snapshot] = {}
        self._is_healthy = True
        # Each rollback changes the seed, in case the batches caused the divergence.
        self._seed = state.seed + state.rollbacks
        for member in self._trainer.members:
            member.seed, member.rate_factor = self._seed, get_rate_factor(state)

    def _warm_up(self) -> None:
        """On resuming, repeat the run's first two steps and then undo them."""
        # Those steps have the largest input size, so later CUDA graphs can reuse their memory.
        for batch in self._load_batches(range(self.state.origin, self.state.origin + 2)):
            self._trainer.step(*batch)
        self._restore(self._older.snapshot)

    def _load_batches(self, iterations: range) -> Batches:
        """Yield the batches. If loading runs out of memory, increase `subdivisions` and retry."""
        trainer = self._trainer
        config = LoaderConfig(iterations, trainer.device, trainer.dtype, self._seed)
        config = config._replace(shard=self._group.shard, origin=self.state.origin)
        while config.iterations:
            try:
                with closing(self._job.load_batches(config)) as batches:
                    for batch in batches:
                        config = config._replace(iterations=config.iterations[1:])
                        yield batch
                return
            except DusknetError:
                if self._group.size == 1 and self._history.has_begun:
                    self._save_before_exit()
                raise
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            trainer.subdivide()

    def _run_iteration(self, images: Tensor, truth: Tensor) -> None:
        cost = self._trainer.step(images, truth)
        self._trainer.update_moving_averages(self.state.origin)
        self._history.record(cost, wants_to_stop=bool(self._signals.received))
        done, reschedule = self._trainer.iteration, self._job.reschedule
        if reschedule and done % _RESCHEDULE_INTERVAL == 0 and done < self._end:
            self._trainer.net.settings = self._group.broadcast(lambda: reschedule(done))
        if done % _ROLLBACK_SNAPSHOT_INTERVAL == 0 or self._job.checkpoints.list_due_tags(done):
            self._unchecked_snapshots[done] = self._sync_and_snapshot()
        self._check_iterations(wait=done == self._end)
        if done == self._end or not self._history.stop_requested:
            self._validate_if_due()

    def _check_iterations(self, wait: bool) -> None:
        """Check the finished iterations for divergence, and save the snapshots of healthy ones."""
        for stats in self._history.read(wait):
            for callback in self._callbacks:
                callback.on_iteration(stats)
            is_last = stats.iteration == self._end
            self._is_healthy = self._monitor.check(stats, is_last)
            snapshot = self._unchecked_snapshots.pop(stats.iteration, None)
            if snapshot and self._is_healthy:
                self.state.finished = is_last
                self._save(self._job.checkpoints.list_due_tags(stats.iteration), snapshot, is_last)
                if stats.iteration % _ROLLBACK_SNAPSHOT_INTERVAL == 0:
                    self._older = self._newer
                    self._newer = _RollbackSnapshot(snapshot, self.state.copy())

    def _sync_and_snapshot(self) -> Snapshot:
        self._snapshots.buffers.sync()
        return self._snapshots.take()

    def _restore(self, snapshot: Snapshot) -> None:
        self._snapshots.restore(snapshot.seen, snapshot.arrays.result())

    def _save(self, tags: list[str], snapshot: Snapshot, wait: bool = False) -> None:
        if not snapshot.is_finite():
            raise Diverged("the weights are no longer finite")
        if tags and self._group.is_rank_zero:
            for path in self._job.checkpoints.save(tags, snapshot, self.state.copy(), wait):
                for callback in self._callbacks:
                    callback.on_checkpoint(path)

    def _save_before_exit(self) -> None:
        try:
            self._check_iterations(wait=True)
            if not self._is_healthy:
                raise Diverged("the latest loss is not finite, or far too high")
            self._save([LAST], self._sync_and_snapshot(), wait=True)
        except Diverged as symptom:
            log.warning(f"the last checkpoint stays as it is, because {symptom}")

    def _validate_if_due(self) -> None:
        validation, state, done = self._job.validation, self.state, self._trainer.iteration
        previous = state.scores[-1][0] if state.scores else state.origin - 1
        if validation is None or done <= previous:
            return
        interval = min(validation.interval, math.ceil(self._end / validation.min_count))
        interval = max(interval, _MIN_VALIDATION_INTERVAL)
        settings = self._trainer.net.settings
        # The moving average takes a while to forget the real weights that `binarize_after` allows.
        earliest = max(settings.burn_in, 3 * settings.first_binary_iteration // 2)
        if done < min(max(previous + interval, earliest), self._end):
            return
        self._check_iterations(wait=True)  # Save due checkpoints first, in case validation fails.
        if not self._is_healthy:
            return
        self._snapshots.buffers.sync()
        with self._trainer.use_result_weights():
            score = self._validate(validation)
        is_best = score.value >= state.best_score
        state.scores.append((done, score.value))
        for callback in self._callbacks:
            callback.on_validation(validation.name, score, is_best and score.value > 0)
        if is_best:
            state.best_score = score.value
            self._save([LAST, BEST], self._snapshots.take())

    def _validate(self, validation: Validation) -> Score:
        return validation.combine(self._group.gather(self._validate_shard(validation)))

    def _validate_shard(self, validation: Validation) -> object:
        """Validate this rank's images. If memory runs out, free the CUDA graphs and try again."""
        try:
            return validation.measure(self._group.shard)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        self._trainer.release_memory()
        result = validation.measure(self._group.shard)
        self._trainer.release_memory()
        return result
