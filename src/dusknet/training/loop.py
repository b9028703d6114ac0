"""The training loop."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from dusknet.data.loader import Batches, Feed
from dusknet.errors import DusknetError
from dusknet.formats.state import Arrays, Course
from dusknet.notices import log
from dusknet.training.chart import Chart
from dusknet.training.checkpoints import BEST, FINAL, LAST
from dusknet.training.divergence import Diverged, Vigil, rate_factor, set_back
from dusknet.training.history import History
from dusknet.training.interrupts import Interrupts
from dusknet.training.memory import is_out_of_memory
from dusknet.training.resuming import Beginning, begin
from dusknet.training.run import Run, Score, Scoring, Watcher
from dusknet.training.snapshots import Snapshot, Snapshots
from dusknet.training.trainer import Trainer

_FEWEST_ITERATIONS_BETWEEN_SCORES = 100
_ITERATIONS_BETWEEN_FOOTHOLDS = 100
_SAME_SCORE = 1e-4  # A GPU's kernels may round differently from one run to the next.


class _Foothold(NamedTuple):
    snapshot: Snapshot
    course: Course


def run_training(
    trainer: Trainer, run: Run, beginning: Beginning, watchers: Sequence[Watcher]
) -> Path:
    """Train up to `max_batches`, and return the path of the final weights."""
    team, checkpoints = trainer.team, run.checkpoints
    with ExitStack() as stack:
        snapshots = stack.enter_context(closing(Snapshots(trainer)))
        if team.leads:
            stack.enter_context(checkpoints.claimed(snapshots.nbytes))
        course, best = begin(beginning, checkpoints, snapshots, team)
        audience = [stack.enter_context(closing(each)) for each in watchers if team.leads]
        for watcher in audience:
            watcher.started(trainer, run)
        interrupts = stack.enter_context(Interrupts())
        with closing(_Loop(trainer, run, course, snapshots, audience, interrupts)) as loop:
            loop.set_score_to_beat(best)
            loop.train()
    team.gather(None)  # torchrun would end the leader in mid-write once another had stopped
    if interrupts.heard or trainer.iteration < trainer.net.settings.max_batches:
        interrupts.obey(quietly=not team.leads)
    return checkpoints.path(FINAL)


class _Loop:
    """Every process runs it alike. The leader also has watchers, and writes."""

    def __init__(
        self,
        trainer: Trainer,
        run: Run,
        course: Course,
        snapshots: Snapshots,
        watchers: list[Watcher],
        interrupts: Interrupts,
    ) -> None:
        self._trainer, self._run, self._team = trainer, run, trainer.team
        self._snapshots, self._watchers, self._interrupts = snapshots, watchers, interrupts
        self._end = trainer.net.settings.max_batches
        self._chart = Chart(
            trainer.net, run.scoring.name if run.scoring else None, run.chart_folder
        )
        # The newer may have been taken just as things went wrong, so the older is gone back to.
        self._older = self._newer = _Foothold(snapshots.take(), course.copy())
        self._set_out(course)

    def set_score_to_beat(self, best: Arrays | None) -> None:
        """Score the saved best weights again, because the validation set may have changed."""
        scoring, course, start = self._run.scoring, self._course, self._older
        if scoring is None:
            return
        value = 0.0
        if best is not None:
            self._snapshots.restore(start.snapshot.seen, best)
            value = self._score(scoring).value
            self._restore(start.snapshot)
        if best is not None and course.scores and abs(value - course.best_score) < _SAME_SCORE:
            self._run.checkpoints.adopt(BEST)
        else:
            course.best_score = start.course.best_score = value

    def train(self) -> None:
        """Until the end, or until a signal asks any process to stop."""
        if self._trainer.iteration >= self._end:
            self._score_if_due()
            if not self._run.checkpoints.path(FINAL).exists():  # which may be another run's
                self._save([FINAL], self._older.snapshot, now=True)
            return
        if self._trainer.device.type == "cuda" and self._trainer.iteration >= self._course.origin:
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

    def _set_out(self, course: Course) -> None:
        self._course, self._history = course, History(self._trainer, course)
        self._vigil = Vigil(course, loss_should_fall=self._run.task != "adversarial")
        self._unjudged: dict[int, Snapshot] = {}
        self._sound = True
        # After a setback the batches are others, in case they were its cause.
        self._seed = course.seed + course.rollbacks
        self._trainer.steer(self._seed, rate_factor(course))

    def _rehearse(self) -> None:
        """A run's first batches are its largest. Graphs for smaller ones fit in their memory."""
        for batch in self._batches(range(self._course.origin, self._course.origin + 2)):
            self._trainer.step(*batch)
        self._restore(self._older.snapshot)

    def _batches(self, iterations: range) -> Batches:
        """From where they had got to, should making one run out of memory."""
        trainer = self._trainer
        feed = Feed(iterations, trainer.device, trainer.dtype, self._seed)
        feed = feed._replace(share=self._team.share, origin=self._course.origin)
        while feed.iterations:
            try:
                with closing(self._run.batches(feed)) as batches:
                    for batch in batches:
                        feed = feed._replace(iterations=feed.iterations[1:])
                        yield batch
                return
            except DusknetError:
                if self._team.size == 1 and self._history.has_begun:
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
        if self._team.leads:
            self._chart.update(now, self._course)

    def _catch_up(self, wholly: bool) -> None:
        """Judge the iterations that the device has done, and keep the snapshots of sound ones."""
        for latest in self._history.read(wholly):
            for watcher in self._watchers:
                watcher.iterated(latest)
            is_last = latest.number == self._end
            self._sound = self._vigil.is_sound(latest, is_last)
            snapshot = self._unjudged.pop(latest.number, None)
            if snapshot and self._sound:
                self._course.finished = is_last
                self._save(self._run.checkpoints.due(latest.number), snapshot, now=is_last)
                if latest.number % _ITERATIONS_BETWEEN_FOOTHOLDS == 0:
                    self._older, self._newer = self._newer, _Foothold(snapshot, self._course.copy())

    def _take(self) -> Snapshot:
        self._snapshots.reconcile()
        return self._snapshots.take()

    def _restore(self, snapshot: Snapshot) -> None:
        self._snapshots.restore(snapshot.seen, snapshot.arrays.result())

    def _save(self, tags: list[str], snapshot: Snapshot, now: bool = False) -> None:
        if not snapshot.is_finite():
            raise Diverged("the weights are no longer finite")
        if tags and self._team.leads:
            for path in self._run.checkpoints.save(tags, snapshot, self._course.copy(), now):
                for watcher in self._watchers:
                    watcher.saved(path)

    def _save_before_leaving(self) -> None:
        try:
            self._catch_up(wholly=True)
            if not self._sound:
                raise Diverged("the latest loss is not finite, or far too high")
            self._save([LAST], self._take(), now=True)
        except Diverged as symptom:
            log.warning(f"the last checkpoint stays as it is, because {symptom}")

    def _score_if_due(self) -> None:
        scoring, course, now = self._run.scoring, self._course, self._trainer.iteration
        scored = course.scores[-1][0] if course.scores else course.origin - 1
        if scoring is None or now <= scored:
            return
        every = max(scoring.every, _FEWEST_ITERATIONS_BETWEEN_SCORES)
        if now < min(max(scored + every, self._trainer.net.settings.burn_in), self._end):
            return
        self._catch_up(wholly=True)  # saves first, because scoring may fail
        if not self._sound:
            return
        self._snapshots.reconcile()
        score = self._score(scoring)
        best = score.value >= course.best_score
        course.scores.append((now, score.value))
        for watcher in self._watchers:
            watcher.scored(scoring.name, score, best and score.value > 0)
        if best:
            course.best_score = score.value
            self._save([LAST, BEST], self._snapshots.take())

    def _score(self, scoring: Scoring) -> Score:
        return scoring.combine(self._team.gather(self._measure(scoring)))

    def _measure(self, scoring: Scoring) -> object:
        """If need be, in the memory of training's graphs, which are then recorded anew."""
        try:
            return scoring.measure(self._team.share)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        self._trainer.release_memory()
        measured = scoring.measure(self._team.share)
        self._trainer.release_memory()
        return measured

    def _go_back(self, symptom: Diverged) -> None:
        (snapshot, good), net = self._older, self._trainer.net
        iteration = snapshot.seen[0] // net.settings.batch
        course = set_back(net, symptom, self._course, good, iteration)
        self._newer = self._older
        self._restore(snapshot)
        self._set_out(course)
        for watcher in self._watchers:
            watcher.went_back(iteration, rate_factor(course))
