"""Finding the state that a run starts or resumes from."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from dusknet.errors import DusknetError, add_location
from dusknet.formats.state import Arrays, RunState, StateFile, read_state
from dusknet.formats.writing import get_draft_path
from dusknet.log import log
from dusknet.training.checkpoint.files import BEST, LAST, CheckpointFiles, digest_file
from dusknet.training.checkpoint.snapshot import Snapshots
from dusknet.training.distributed.group import ProcessGroup

_AS_DARKNET = "so training goes on as in Darknet: without momentum or chart"


@dataclass(frozen=True)
class ResumeOptions:
    weights: Sequence[Path | None]
    """Each network's weights file. It is None if no file was given, or if `-clear` is set."""
    seed: int
    seed_is_given: bool


def resume(
    options: ResumeOptions, files: CheckpointFiles, snapshots: Snapshots, group: ProcessGroup
) -> tuple[RunState, Arrays | None]:
    """Load the starting state on rank 0, restore it on every rank, and return it.

    Also return the arrays of BASE_best.weights, or None if the resumed run has no such file.
    """
    load = partial(_load_start, options, files, snapshots, group.identify_launchers())
    state, seen, arrays, best = group.broadcast(load)
    snapshots.restore(seen, arrays)
    return state, best


def _load_start(
    options: ResumeOptions, files: CheckpointFiles, snapshots: Snapshots, launchers: list[str]
) -> tuple[RunState, list[int], Arrays, Arrays | None]:
    nets, weights = files.nets, options.weights
    last, latest = [files.get_path(LAST, net) for net in nets], None
    with suppress(DusknetError):
        latest = read_state(files.state_path, with_arrays=False)
    if latest:
        _finish_renames(last, latest)
        if set(launchers) & set(latest.run_state.launchers):  # torchrun has restarted this run.
            weights = last
    saved = _find_state_file(weights, files)
    if saved:
        if saved.digests == [*map(digest_file, last)]:
            files.adopt(LAST)
        for net, path in zip(nets, weights, strict=True):
            net.load_weights(str(path), partial=True)
        if weights[0] and saved.run_state.scores:
            files.restore_best(weights[0])

    arrays, settings = snapshots.take().arrays.result(), nets[0].settings
    done = nets[0].seen // settings.batch
    state = RunState(seed=options.seed, origin=done + 1, learning_rate=settings.learning_rate)
    if saved:
        log.info(f"going on after iteration {done}, with the state of {weights[0]}")
        arrays |= _select_compatible(saved.arrays, arrays)
        state = _merge_states(saved.run_state, state, options.seed_is_given)
    seen = [net.seen for net in nets]
    from_same_folder = bool(weights[0] and seen[0] and weights[0].parent.samefile(files.folder))
    has_best = bool(saved.run_state.scores) if saved else from_same_folder
    best = _load_best(files, snapshots) if has_best else None
    return replace(state, launchers=launchers), seen, arrays, best


def _load_best(files: CheckpointFiles, snapshots: Snapshots) -> Arrays | None:
    """Return the arrays of BASE_best, or None. This overwrites the network's weights."""
    try:
        files.nets[0].load_weights(files.get_path(BEST))
    except DusknetError:  # The file is missing, or belongs to another cfg.
        return None
    return snapshots.take().arrays.result()


def _find_state_file(weights: Sequence[Path | None], files: CheckpointFiles) -> StateFile | None:
    """Return the .state file that was saved with these weights, or None if there is none."""
    if weights[0] is None or not weights[0].is_file():
        return None
    own = weights[0].with_suffix(".state")
    path = own if own.exists() else weights[0].with_name(files.state_path.name)
    try:
        if path.exists() and (saved := read_state(path)).digests == [*map(digest_file, weights)]:
            return saved
        if own.exists():
            raise DusknetError("was saved with other weights than those given", own)
    except DusknetError as error:
        log.warning(f"{error}, {_AS_DARKNET}")
        return None
    if files.nets[0].seen:
        log.info(add_location(f"has no {own.name} beside it, {_AS_DARKNET}", weights[0]))
    return None


def _finish_renames(last: list[Path], saved: StateFile) -> None:
    """Finish a save that was killed after renaming the .state file but before the weights."""
    for path, digest in zip(last, saved.digests, strict=False):
        if digest_file(draft := get_draft_path(path)) == digest:
            draft.replace(path.resolve())


def _select_compatible(saved: Arrays, fresh: Arrays) -> Arrays:
    compatible = {n: saved[n] for n in fresh if n in saved and saved[n].shape == fresh[n].shape}
    if dropped := {name.partition(".")[2] for name in fresh.keys() - compatible} - {"weights"}:
        log.warning(f"the cfg has changed, so these start afresh: {', '.join(sorted(dropped))}")
    return compatible


def _merge_states(saved: RunState, fresh: RunState, seed_is_given: bool) -> RunState:
    """Adapt a saved state to the cfg, whose `batch` or `learning_rate` may have been edited."""
    return replace(
        saved,
        seed=fresh.seed if seed_is_given else saved.seed,
        origin=min(saved.origin, fresh.origin),
        learning_rate=fresh.learning_rate,
        rollbacks=saved.rollbacks if saved.learning_rate == fresh.learning_rate else 0,
        finished=False,
        losses=[point for point in saved.losses if point[0] < fresh.origin],
        scores=[point for point in saved.scores if point[0] < fresh.origin],
    )
