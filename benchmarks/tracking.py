"""Track and count generated objects, beside the ByteTrack of the `trackers` package."""

from argparse import ArgumentParser
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from time import thread_time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dusknet.formats.boxes import Boxes
from dusknet.inference.counting import LineCounter
from dusknet.inference.tracking import Tracker, TrackIds

Update = Callable[[Boxes], tuple[Boxes, TrackIds]]

_SIZE = _WIDTH, _HEIGHT = 1920, 1080
_LINE = _WIDTH / 2, 0, _WIDTH / 2, _HEIGHT
_THRESH, _CLASSES = 0.25, 3
_JITTER, _MISSED, _FAINT, _WRONG_CLASS, _FALSE_PER_FRAME = 0.03, 0.05, 0.05, 0.05, 2
_OCCLUSIONS, _LONGEST_OCCLUSION_SECONDS = 2, 0.5


@dataclass(frozen=True)
class Scene:
    """Each object crosses the picture from one side to the other, along a curve of its own."""

    objects: int
    starts_within: float
    """The objects set out during this many seconds."""
    seconds: tuple[float, float]
    """The least and the most time that an object takes."""
    widths: tuple[float, float]
    fps: int = 30


SCENES = {
    "street": Scene(40, 20, (4, 10), (40, 120)),
    "crowd": Scene(200, 20, (8, 14), (30, 70)),  # About 100 objects are in view at its height.
    "small and fast": Scene(40, 10, (2, 4), (16, 40)),
    "5 frames a second": Scene(40, 40, (6, 12), (40, 120), fps=5),
}


@dataclass(frozen=True)
class Clip:
    frames: list[Boxes]
    """What a detector finds. A box's id is its object's number, or negative if it is false."""
    crossings: Counter[tuple[int, str]]
    """The true count for each class and direction."""


class Score(NamedTuple):
    switches: int
    """The number of times that an object's id changed."""
    transfers: int
    """The number of times that an id passed from one object to another."""
    missed: float
    """The share of the true boxes that were given no id."""
    miscounts: int
    seconds: float
    """The median CPU time of an update, in the tenth of the frames that have the most boxes."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--seeds", type=int, default=5)


def measure(seeds: int) -> None:
    print("Scene | Tracker | Id switches | Ids passed on | Boxes missed | Miscounts | ms a frame")
    for name, scene in SCENES.items():
        clips = [make_clip(scene, seed) for seed in range(seeds)]
        for tracker, make_update in ("dusknet", make_own), ("ByteTrack", make_peer):
            scores = [score(make_update(scene.fps), clip) for clip in clips]
            total, median = Score(*np.sum(scores, 0)), Score(*np.median(scores, 0))
            print(
                f"{name} | {tracker} | {total.switches:.0f} | {total.transfers:.0f} | "
                f"{total.missed / seeds:.1%} | {total.miscounts:.0f} of {seeds * scene.objects} | "
                f"{1000 * median.seconds:.2f}"
            )


def make_own(fps: int) -> Update:
    return Tracker(fps, _THRESH).update


def make_peer(fps: int) -> Update:
    """The peer gets the same threshold, and otherwise keeps its defaults."""
    from supervision import Detections
    from trackers import ByteTrackTracker

    peer = ByteTrackTracker(
        frame_rate=fps, track_activation_threshold=_THRESH, high_conf_det_threshold=_THRESH
    )

    def update(boxes: Boxes) -> tuple[Boxes, TrackIds]:
        rows = {"row": np.arange(len(boxes))}
        found = peer.update(Detections(boxes.to_corners(), confidence=boxes.scores, data=rows))
        tracked = found.tracker_id >= 0
        return boxes.take(found.data.get("row", rows["row"])[tracked]), found.tracker_id[tracked]

    return update


def score(update: Update, clip: Clip) -> Score:
    counter, times = LineCounter(_LINE), []
    matches: list[tuple[int, int]] = []
    for boxes in clip.frames:
        start = thread_time()
        tracked, ids = update(boxes)
        times.append((len(boxes), thread_time() - start))
        counter.update(tracked, ids)
        is_true = tracked.box_ids >= 0
        matches += zip(tracked.box_ids[is_true].tolist(), ids[is_true].tolist(), strict=True)
    counted = Counter({(c, d): n for c, own in counter.counts.items() for d, n in own.items()})
    return Score(
        switches=_count_changes(matches),
        transfers=_count_changes([(track_id, number) for number, track_id in matches]),
        missed=1 - len(matches) / sum((boxes.box_ids >= 0).sum() for boxes in clip.frames),
        miscounts=(counted - clip.crossings).total() + (clip.crossings - counted).total(),
        seconds=float(np.median([seconds for _, seconds in sorted(times)[-len(times) // 10 :]])),
    )


def _count_changes(pairs: list[tuple[int, int]]) -> int:
    """Count the times that a key's value differs from the one that it had before."""
    by_key = sorted(pairs, key=lambda pair: pair[0])
    return sum(a[0] == b[0] and a[1] != b[1] for a, b in pairwise(by_key))


def make_clip(scene: Scene, seed: int) -> Clip:
    rng = np.random.default_rng(seed)
    classes = rng.integers(_CLASSES, size=scene.objects)
    goes_left = rng.random(scene.objects) < 0.5
    paths = _make_paths(rng, scene, goes_left)
    frames = [_detect(rng, boxes, numbers, classes) for boxes, numbers in paths]
    directions = np.where(goes_left, "left", "right")
    return Clip(frames, Counter(zip(classes.tolist(), directions.tolist(), strict=True)))


def _make_paths(
    rng: np.random.Generator, scene: Scene, goes_left: NDArray[np.bool_]
) -> Iterator[tuple[NDArray[np.float64], NDArray[np.intp]]]:
    """Yield each frame's true boxes, in pixels, and their objects' numbers."""
    count = scene.objects
    starts, durations = (
        rng.uniform(0, scene.starts_within, count),
        rng.uniform(*scene.seconds, count),
    )
    # These are the control points of a cubic Bézier curve, so both speed and heading change.
    xs = np.array([[0], [1 / 3], [2 / 3], [1]]) + rng.uniform(-1, 1, (4, count)) * [
        [0],
        [0.15],
        [0.15],
        [0],
    ]
    points = (
        np.stack([np.where(goes_left, 1 - xs, xs), rng.uniform(0.05, 0.95, (4, count))], -1) * _SIZE
    )
    widths = rng.uniform(*scene.widths, count)
    sizes = np.stack([widths, widths * rng.uniform(0.6, 2, count)], 1)
    growths = rng.uniform(-0.3, 0.3, count)
    # One occlusion starts early in each part of the path, so that two never merge into a long one.
    parts = (
        np.arange(_OCCLUSIONS)[:, None] + rng.uniform(0.2, 0.7, (_OCCLUSIONS, count))
    ) / _OCCLUSIONS
    hidden_from = starts + parts * durations
    hidden_to = hidden_from + rng.uniform(0, _LONGEST_OCCLUSION_SECONDS, hidden_from.shape)
    for now in np.arange(0, (starts + durations).max(), 1 / scene.fps):
        t = (now - starts) / durations
        weights = np.stack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
        centres = (weights[..., None] * points).sum(0)
        boxes = np.hstack([centres, sizes * (1 + growths * t)[:, None]])
        hidden = ((hidden_from <= now) & (now < hidden_to)).any(0)
        numbers = np.flatnonzero((t >= 0) & (t <= 1) & ~hidden)
        yield boxes[numbers], numbers


def _detect(
    rng: np.random.Generator,
    boxes: NDArray[np.float64],
    numbers: NDArray[np.intp],
    true_classes: NDArray[np.int64],
) -> Boxes:
    """Imitate a detector. An object's score falls as objects with lower numbers cover it."""
    count, false_count = len(boxes), rng.poisson(_FALSE_PER_FRAME)
    low, high = boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2
    shared = (np.minimum(high[:, None], high) - np.maximum(low[:, None], low)).clip(0).prod(-1)
    covered = np.tril(shared, -1).max(1, initial=0) / boxes[:, 2:].prod(1)
    scores = rng.uniform(0.6, 0.95, count) * (1 - covered)
    scores = np.where(rng.random(count) < _FAINT, rng.uniform(0.1, _THRESH, count), scores)
    scores[rng.random(count) < _MISSED] = 0
    classes = (true_classes[numbers] + (rng.random(count) < _WRONG_CLASS)) % _CLASSES
    boxes = boxes + rng.normal(0, _JITTER, (count, 4)) * boxes[:, [2, 3, 2, 3]]

    false_boxes = rng.uniform((0, 0, 20, 20), (*_SIZE, 120, 120), (false_count, 4))
    scores = np.append(scores, rng.uniform(0.1, 0.5, false_count)).astype(np.float32)
    found = Boxes(
        (np.vstack([boxes, false_boxes]) / (_SIZE * 2)).astype(np.float32),
        scores,
        np.append(classes, rng.integers(_CLASSES, size=false_count)),
        np.append(numbers, -1 - np.arange(false_count)),
        _SIZE,
    )
    return found.take(np.argsort(-scores)[: (scores > 0.1).sum()])
