"""Finding the state that a run goes on from."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from dusknet.errors import DusknetError, add_location
from dusknet.formats.files import get_draft_path
from dusknet.formats.state import Arrays, RunState, StateFile, read_state
from dusknet.log import log
from dusknet.training.checkpoint.snapshot import Snapshots
from dusknet.training.checkpoint.writer import BEST, LAST, CheckpointWriter, digest_file
from dusknet.training.distributed.group import ProcessGroup

_AS_DARKNET = "so training goes on as in Darknet: without momentum or chart"


@dataclass(frozen=True)
class ResumeOptions:
    """What the user has asked to begin with."""

    weights: Sequence[Path | None]
    """Each network's, and None where its iterations count from 0."""
    seed: int
    seed_is_chosen: bool


def resume(
    beginning: ResumeOptions,
    checkpoints: CheckpointWriter,
    snapshots: Snapshots,
    process_group: ProcessGroup,
) -> tuple[RunState, Arrays | None]:
    """Give every process the state that the leader finds.

    Also returns the arrays of BASE_best.weights, if the run continues one that may have saved them.
    """
    find = partial(_first_state, beginning, checkpoints, snapshots, process_group.launchers())
    run_state, seen, arrays, best = process_group.broadcast(find)
    snapshots.restore(seen, arrays)
    return run_state, best


def _first_state(
    beginning: ResumeOptions,
    checkpoints: CheckpointWriter,
    snapshots: Snapshots,
    launchers: list[str],
) -> tuple[RunState, list[int], Arrays, Arrays | None]:
    nets, weights = checkpoints.nets, beginning.weights
    last, latest = [checkpoints.path(LAST, net) for net in nets], None
    with suppress(DusknetError):
        latest = read_state(checkpoints.state_path, with_arrays=False)
    if latest:
        _finish_renames(last, latest)
        if set(launchers) & set(latest.run_state.launchers):  # torchrun has started this run again
            weights = last
    state = _state_of(weights, checkpoints)
    if state and state.digests == [*map(digest_file, last)]:
        checkpoints.adopt(LAST)
    if state:
        for net, path in zip(nets, weights, strict=True):
            net.load_weights(str(path), partial=True)

    arrays, settings = snapshots.take().arrays.result(), nets[0].settings
    following = nets[0].seen // settings.batch + 1
    run_state = RunState(
        seed=beginning.seed, origin=following, learning_rate=settings.learning_rate
    )
    if state:
        log.info(f"going on after iteration {following - 1}, with the state of {weights[0]}")
        arrays |= _fitting(state.arrays, arrays)
        run_state = _carried_on(state.run_state, run_state, beginning.seed_is_chosen)
    seen = [net.seen for net in nets]
    from_here = bool(weights[0] and seen[0] and weights[0].parent.samefile(checkpoints.folder))
    has_a_best = bool(state.run_state.scores) if state else from_here
    best = _load_best(checkpoints, snapshots) if has_a_best else None
    return replace(run_state, launchers=launchers), seen, arrays, best


def _load_best(checkpoints: CheckpointWriter, snapshots: Snapshots) -> Arrays | None:
    """This leaves the best weights in the network, for the caller to restore."""
    try:
        checkpoints.nets[0].load_weights(checkpoints.path(BEST))
    except DusknetError:  # There are none, or they belong to another cfg.
        return None
    return snapshots.take().arrays.result()


def _state_of(weights: Sequence[Path | None], checkpoints: CheckpointWriter) -> StateFile | None:
    """The one beside the weights; or that of BASE_last.weights, if they are the same bytes."""
    if weights[0] is None or not weights[0].is_file():
        return None
    own = weights[0].with_suffix(".state")
    path = own if own.exists() else weights[0].with_name(checkpoints.state_path.name)
    try:
        if path.exists() and (state := read_state(path)).digests == [*map(digest_file, weights)]:
            return state
        if own.exists():
            raise DusknetError("was saved with other weights than those given", own)
    except DusknetError as error:
        log.warning(f"{error}, {_AS_DARKNET}")
        return None
    if checkpoints.nets[0].seen:
        log.info(add_location(f"has no {own.name} beside it, {_AS_DARKNET}", weights[0]))
    return None


def _finish_renames(last: list[Path], state: StateFile) -> None:
    """Of a run that was killed after its state had taken its name."""
    for path, digest in zip(last, state.digests, strict=False):
        if digest_file(draft := get_draft_path(path)) == digest:
            draft.replace(path.resolve())


def _fitting(saved: Arrays, fresh: Arrays) -> Arrays:
    fitting = {n: saved[n] for n in fresh if n in saved and saved[n].shape == fresh[n].shape}
    if unfit := {name.partition(".")[2] for name in fresh.keys() - fitting} - {"weights"}:
        log.warning(f"the cfg has changed, so these start afresh: {', '.join(sorted(unfit))}")
    return fitting


def _carried_on(saved: RunState, fresh: RunState, seed_is_chosen: bool) -> RunState:
    """A new `batch` may have moved the iterations, and a new `learning_rate` gets new tries."""
    return replace(
        saved,
        seed=fresh.seed if seed_is_chosen else saved.seed,
        origin=min(saved.origin, fresh.origin),
        learning_rate=fresh.learning_rate,
        rollbacks=saved.rollbacks if saved.learning_rate == fresh.learning_rate else 0,
        finished=False,
        losses=[point for point in saved.losses if point[0] < fresh.origin],
        scores=[point for point in saved.scores if point[0] < fresh.origin],
    )
