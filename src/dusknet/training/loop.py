"""The training loop."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from dusknet.data.loader import Batches, LoaderConfig
from dusknet.errors import DusknetError
from dusknet.formats.state import Arrays, RunState
from dusknet.log import log
from dusknet.training.callbacks.base import Callback
from dusknet.training.callbacks.chart import Chart
from dusknet.training.checkpoint.resume import ResumeOptions, resume
from dusknet.training.checkpoint.snapshot import Snapshot, Snapshots
from dusknet.training.checkpoint.writer import BEST, FINAL, LAST
from dusknet.training.divergence import Diverged, DivergenceMonitor, count_rollback, get_rate_factor
from dusknet.training.history import History
from dusknet.training.job import Score, TrainJob, Validation
from dusknet.training.microbatch import is_out_of_memory
from dusknet.training.signals import DeferredSignals
from dusknet.training.trainer import Trainer

_FEWEST_ITERATIONS_BETWEEN_SCORES = 100
_ITERATIONS_BETWEEN_FOOTHOLDS = 100
_SAME_SCORE = 1e-4  # A GPU's kernels may round differently from one run to the next.


class _RollbackSnapshot(NamedTuple):
    snapshot: Snapshot
    run_state: RunState


def run_training(
    trainer: Trainer, run: TrainJob, beginning: ResumeOptions, callbacks: Sequence[Callback]
) -> Path:
    """Train up to `max_batches`, and return the path of the final weights."""
    process_group, checkpoints = trainer.process_group, run.checkpoints
    with ExitStack() as stack:
        snapshots = stack.enter_context(closing(Snapshots(trainer)))
        if process_group.is_rank_zero:
            stack.enter_context(checkpoints.claimed(snapshots.nbytes))
        run_state, best = resume(beginning, checkpoints, snapshots, process_group)
        audience = [
            stack.enter_context(closing(each)) for each in callbacks if process_group.is_rank_zero
        ]
        for callback in audience:
            callback.on_train_start(trainer, run)
        interrupts = stack.enter_context(DeferredSignals())
        with closing(_Loop(trainer, run, run_state, snapshots, audience, interrupts)) as loop:
            loop.set_score_to_beat(best)
            loop.train()
    process_group.gather(
        None
    )  # torchrun would end the leader in mid-write once another had stopped
    if interrupts.heard or trainer.iteration < trainer.net.settings.max_batches:
        interrupts.obey(quietly=not process_group.is_rank_zero)
    return checkpoints.path(FINAL)


class _Loop:
    """Every process runs it alike. The leader also has watchers, and writes."""

    def __init__(
        self,
        trainer: Trainer,
        run: TrainJob,
        run_state: RunState,
        snapshots: Snapshots,
        callbacks: list[Callback],
        interrupts: DeferredSignals,
    ) -> None:
        self._trainer, self._run, self._group = trainer, run, trainer.process_group
        self._snapshots, self._callbacks, self._interrupts = snapshots, callbacks, interrupts
        self._end = trainer.net.settings.max_batches
        self._chart = Chart(
            trainer.net, run.validation.name if run.validation else None, run.chart_folder
        )
        # The newer may have been taken just as things went wrong, so the older is gone back to.
        self._older = self._newer = _RollbackSnapshot(snapshots.take(), run_state.copy())
        self._set_out(run_state)

    def set_score_to_beat(self, best: Arrays | None) -> None:
        """Score the saved best weights again, because the validation set may have changed."""
        validation, run_state, start = self._run.validation, self._run_state, self._older
        if validation is None:
            return
        value = 0.0
        if best is not None:
            self._snapshots.restore(start.snapshot.seen, best)
            value = self._score(validation).value
            self._restore(start.snapshot)
        if (
            best is not None
            and run_state.scores
            and abs(value - run_state.best_score) < _SAME_SCORE
        ):
            self._run.checkpoints.adopt(BEST)
        else:
            run_state.best_score = start.run_state.best_score = value

    def train(self) -> None:
        """Until the end, or until a signal asks any process to stop."""
        if self._trainer.iteration >= self._end:
            self._score_if_due()
            if not self._run.checkpoints.path(FINAL).exists():  # which may be another run's
                self._save([FINAL], self._older.snapshot, now=True)
            return
        if (
            self._trainer.device.type == "cuda"
            and self._trainer.iteration >= self._run_state.origin
        ):
            self._rehearse()
        while True:
            try:
                self._score_if_due()
                iterations = range(self._trainer.iteration + 1, self._end + 1)
                with closing(self._batches(iterations)) as batches:
                    for images, truth in batches:
                        self._iterate(images, truth)
                        if self._history.stop_requested and self._trainer.iteration < self._end:
                            self._save_before_leaving()
                            break
                return
            except Diverged as symptom:
                self._go_back(symptom)

    def close(self) -> None:
        self._chart.close()

    def _set_out(self, run_state: RunState) -> None:
        self._run_state, self._history = run_state, History(self._trainer, run_state)
        self._vigil = DivergenceMonitor(run_state, loss_should_fall=self._run.task != "adversarial")
        self._unjudged: dict[int, Snapshot] = {}
        self._sound = True
        # After a setback the batches are others, in case they were its cause.
        self._seed = run_state.seed + run_state.rollbacks
        self._trainer.steer(self._seed, get_rate_factor(run_state))

    def _rehearse(self) -> None:
        """A run's first batches are its largest. Graphs for smaller ones fit in their memory."""
        for batch in self._batches(range(self._run_state.origin, self._run_state.origin + 2)):
            self._trainer.step(*batch)
        self._restore(self._older.snapshot)

    def _batches(self, iterations: range) -> Batches:
        """From where they had got to, should making one run out of memory."""
        trainer = self._trainer
        config = LoaderConfig(iterations, trainer.device, trainer.dtype, self._seed)
        config = config._replace(shard=self._group.shard, origin=self._run_state.origin)
        while config.iterations:
            try:
                with closing(self._run.batches(config)) as batches:
                    for batch in batches:
                        config = config._replace(iterations=config.iterations[1:])
                        yield batch
                return
            except DusknetError:
                if self._group.size == 1 and self._history.has_begun:
                    self._save_before_leaving()
                raise
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            trainer.subdivide()

    def _iterate(self, images: Tensor, truth: Tensor) -> None:
        cost = self._trainer.step(images, truth)
        now = self._trainer.iteration
        for average in self._snapshots.averages:
            average.update(now - self._end // 2)
        self._history.record(cost, wants_to_stop=bool(self._interrupts.heard))
        if now % _ITERATIONS_BETWEEN_FOOTHOLDS == 0 or self._run.checkpoints.due(now):
            self._unjudged[now] = self._take()
        self._catch_up(wholly=now == self._end)
        if now == self._end or not self._history.stop_requested:
            self._score_if_due()
        if self._group.is_rank_zero:
            self._chart.update(now, self._run_state)

    def _catch_up(self, wholly: bool) -> None:
        """Judge the iterations that the device has done, and keep the snapshots of sound ones."""
        for latest in self._history.read(wholly):
            for callback in self._callbacks:
                callback.on_iteration(latest)
            is_last = latest.number == self._end
            self._sound = self._vigil.is_sound(latest, is_last)
            snapshot = self._unjudged.pop(latest.number, None)
            if snapshot and self._sound:
                self._run_state.finished = is_last
                self._save(self._run.checkpoints.due(latest.number), snapshot, now=is_last)
                if latest.number % _ITERATIONS_BETWEEN_FOOTHOLDS == 0:
                    self._older, self._newer = (
                        self._newer,
                        _RollbackSnapshot(snapshot, self._run_state.copy()),
                    )

    def _take(self) -> Snapshot:
        self._snapshots.sync_buffers()
        return self._snapshots.take()

    def _restore(self, snapshot: Snapshot) -> None:
        self._snapshots.restore(snapshot.seen, snapshot.arrays.result())

    def _save(self, tags: list[str], snapshot: Snapshot, now: bool = False) -> None:
        if not snapshot.is_finite():
            raise Diverged("the weights are no longer finite")
        if tags and self._group.is_rank_zero:
            for path in self._run.checkpoints.save(tags, snapshot, self._run_state.copy(), now):
                for callback in self._callbacks:
                    callback.on_checkpoint(path)

    def _save_before_leaving(self) -> None:
        try:
            self._catch_up(wholly=True)
            if not self._sound:
                raise Diverged("the latest loss is not finite, or far too high")
            self._save([LAST], self._take(), now=True)
        except Diverged as symptom:
            log.warning(f"the last checkpoint stays as it is, because {symptom}")

    def _score_if_due(self) -> None:
        validation, run_state, now = self._run.validation, self._run_state, self._trainer.iteration
        scored = run_state.scores[-1][0] if run_state.scores else run_state.origin - 1
        if validation is None or now <= scored:
            return
        every = max(validation.every, _FEWEST_ITERATIONS_BETWEEN_SCORES)
        if now < min(max(scored + every, self._trainer.net.settings.burn_in), self._end):
            return
        self._catch_up(wholly=True)  # saves first, because scoring may fail
        if not self._sound:
            return
        self._snapshots.sync_buffers()
        score = self._score(validation)
        best = score.value >= run_state.best_score
        run_state.scores.append((now, score.value))
        for callback in self._callbacks:
            callback.on_validation(validation.name, score, best and score.value > 0)
        if best:
            run_state.best_score = score.value
            self._save([LAST, BEST], self._snapshots.take())

    def _score(self, validation: Validation) -> Score:
        return validation.combine(self._group.gather(self._measure(validation)))

    def _measure(self, validation: Validation) -> object:
        """If need be, in the memory of training's graphs, which are then recorded anew."""
        try:
            return validation.measure(self._group.shard)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        self._trainer.release_memory()
        measured = validation.measure(self._group.shard)
        self._trainer.release_memory()
        return measured

    def _go_back(self, symptom: Diverged) -> None:
        (snapshot, good), net = self._older, self._trainer.net
        iteration = snapshot.seen[0] // net.settings.batch
        run_state = count_rollback(net, symptom, self._run_state, good, iteration)
        self._newer = self._older
        self._restore(snapshot)
        self._set_out(run_state)
        for callback in self._callbacks:
            callback.on_rollback(iteration, get_rate_factor(run_state))
