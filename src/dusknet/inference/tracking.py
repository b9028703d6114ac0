"""Following objects through a video, so that each keeps one id.

The method is ByteTrack's (Zhang et al., 2022). A Kalman filter predicts where each track's box will
be. Confident boxes are assigned to the tracks first, and boxes with low scores, which are often
partly hidden objects, may then continue the tracks that are left.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from dusknet.formats.boxes import Boxes

Floats = NDArray[np.float64]
TrackIds = NDArray[np.int64]
Indices = NDArray[np.intp]

_LOW_THRESH = 0.1
_MAX_LOST_SECONDS = 1.0
_MIN_IOU, _MIN_DOUBTFUL_IOU, _DUPLICATE_IOU = 0.2, 0.5, 0.7
_GATE = 13.28  # This is the 99th percentile of chi-squared with four degrees of freedom.
_TENTATIVE = 0  # A track has this id until it is seen for a second time.

# The filter's standard deviations for centre x, centre y, width and height. They are in units of
# the box's own width or height, and of seconds, so they suit any resolution and frame rate.
_MEASUREMENT_STD = np.array([0.05, 0.05, 0.1, 0.1])
_DRIFT_STD = np.array([0.1, 0.1, 0.1, 0.1])
_ACCELERATION_STD = np.array([1.0, 1.0, 0.1, 0.1])
_FIRST_VELOCITY_STD = np.array([10.0, 10.0, 0.5, 0.5])
_SIZE_COLUMNS = [2, 3, 2, 3]

_TRACK = np.dtype(
    [
        ("id", np.int64),
        ("last_seen", np.int64),
        ("class_id", np.int64),
        ("class_lead", np.float64),
        # The four coordinates are filtered independently, so each has a 2x2 covariance matrix.
        ("box", np.float64, 4),
        ("velocity", np.float64, 4),
        ("box_variance", np.float64, 4),
        ("covariance", np.float64, 4),
        ("velocity_variance", np.float64, 4),
    ]
)
Tracks = NDArray[np.void]


class Tracker:
    """Gives ids, from 1, to the objects in one video. A score above `thresh` starts a track."""

    def __init__(self, fps: float, thresh: float) -> None:
        self._fps, self._thresh = fps, thresh
        self.low_thresh = min(_LOW_THRESH, thresh)
        """The threshold to run the detector at."""
        self._tracks: Tracks = np.zeros(0, _TRACK)
        self._frame: int | None = None
        self._next_id = 1

    def update(self, boxes: Boxes, frame: int | None = None) -> tuple[Boxes, TrackIds]:
        """Take the next frame's boxes, and return those that belong to a track, with their ids.

        A returned box has the class that its track has mostly had. Give the `frame` numbers if
        frames are skipped. Except in the first frame, an object is returned from its second frame
        on, so that a false detection in one frame takes no id.
        """
        is_first = self._frame is None
        previous = self._frame or 0
        self._frame = now = previous + 1 if frame is None else frame
        # A track that was in the last frame is kept however many frames were skipped since.
        oldest = min(previous, now - _MAX_LOST_SECONDS * self._fps)
        tracks = self._tracks[self._tracks["last_seen"] >= oldest]
        _predict(tracks, max(now - previous, 1) / self._fps)

        boxes = _drop_duplicates(boxes.take((boxes.boxes[:, 2:] > 0).all(1)))
        confident = boxes.scores > self._thresh
        owners = _associate(tracks, boxes, confident)
        matched = owners >= 0
        continued = tracks[owners[matched]]
        _correct(continued, boxes.boxes[matched])
        _vote_on_classes(continued, boxes.classes[matched], boxes.scores[matched], self._fps)
        started = _start_tracks(boxes.take(confident & ~matched))
        continued["last_seen"] = started["last_seen"] = now

        shown, rows = (started, confident) if is_first else (continued, matched)
        unnamed = np.flatnonzero(shown["id"] == _TENTATIVE)
        shown["id"][unnamed] = self._next_id + np.arange(len(unnamed))
        self._next_id += len(unnamed)

        lost = tracks["id"] != _TENTATIVE
        lost[owners[matched]] = False
        self._tracks = np.concatenate([continued, tracks[lost], started])
        return replace(boxes.take(rows), classes=shown["class_id"].copy()), shown["id"].copy()


def _drop_duplicates(boxes: Boxes) -> Boxes:
    """Keep one box for an object that was found as several classes, which NMS lets through."""
    boxes = boxes.keep_best_classes()
    better, worse = np.nonzero(_compute_ious(boxes.boxes, boxes.boxes) > _DUPLICATE_IOU)
    keep = np.ones(len(boxes), np.bool_)
    keep[worse[(better < worse) & (boxes.classes[better] != boxes.classes[worse])]] = False
    return boxes.take(keep)


def _associate(tracks: Tracks, boxes: Boxes, confident: NDArray[np.bool_]) -> Indices:
    """Return the index of the track that each box continues, or -1."""
    ious = _compute_ious(tracks["box"], boxes.boxes)
    same_class = tracks["class_id"][:, None] == boxes.classes
    is_near = ious > np.where(same_class & confident, _MIN_IOU, _MIN_DOUBTFUL_IOU)
    similarity = ious * is_near
    confirmed = tracks["id"] != _TENTATIVE
    owners, free = np.full(len(boxes), -1), np.ones(len(tracks), np.bool_)
    for rows, columns in (confirmed, confident), (confirmed, ~confident), (~confirmed, confident):
        rows, columns = np.flatnonzero(rows & free), np.flatnonzero(columns & (owners < 0))
        candidates = similarity[rows][:, columns]
        i, j = linear_sum_assignment(candidates, maximize=True)
        good = candidates[i, j] > 0
        owners[columns[j[good]]], free[rows[i[good]]] = rows[i[good]], False
    return owners


def _compute_ious(a: NDArray[np.floating], b: NDArray[np.floating]) -> NDArray[np.float32]:
    (ax, ay, aw, ah), (bx, by, bw, bh) = a.T.astype("f4", "C")[..., None], b.T.astype("f4", "C")
    across = np.minimum(ax + aw / 2, bx + bw / 2) - np.maximum(ax - aw / 2, bx - bw / 2)
    down = np.minimum(ay + ah / 2, by + bh / 2) - np.maximum(ay - ah / 2, by - bh / 2)
    shared = np.maximum(across, 0) * np.maximum(down, 0)
    return shared / (aw * ah + bw * bh - shared)


def _start_tracks(boxes: Boxes) -> Tracks:
    tracks, sizes = np.zeros(len(boxes), _TRACK), boxes.boxes[:, _SIZE_COLUMNS]
    tracks["class_id"], tracks["class_lead"] = boxes.classes, boxes.scores
    tracks["box"] = boxes.boxes
    tracks["box_variance"] = (_MEASUREMENT_STD * sizes) ** 2
    tracks["velocity_variance"] = (_FIRST_VELOCITY_STD * sizes) ** 2
    return tracks


def _predict(tracks: Tracks, seconds: float) -> None:
    """Move the tracks on at constant velocity. This is the Kalman filter's prediction."""
    box, covariance = tracks["box"], tracks["covariance"]
    squared_sizes = box[:, _SIZE_COLUMNS] ** 2
    step = seconds * tracks["velocity"]
    step[:, 2:] = np.maximum(step[:, 2:], -box[:, 2:] / 2)  # A size must stay positive.
    box += step
    acceleration = seconds * _ACCELERATION_STD**2 * squared_sizes
    growth = 2 * covariance + seconds * (tracks["velocity_variance"] + acceleration / 3)
    tracks["box_variance"] += seconds * (growth + _DRIFT_STD**2 * squared_sizes)
    covariance += seconds * (tracks["velocity_variance"] + acceleration / 2)
    tracks["velocity_variance"] += acceleration


def _correct(tracks: Tracks, measured: NDArray[np.float32]) -> None:
    """Move each track towards its measured box. This is the Kalman filter's update."""
    variance = tracks["box_variance"] + (_MEASUREMENT_STD * tracks["box"][:, _SIZE_COLUMNS]) ** 2
    box_gain, velocity_gain = tracks["box_variance"] / variance, tracks["covariance"] / variance
    error = measured - tracks["box"]
    tracks["box"] += box_gain * error
    tracks["velocity"] += velocity_gain * error
    tracks["velocity_variance"] -= velocity_gain * tracks["covariance"]
    tracks["covariance"] *= 1 - box_gain
    tracks["box_variance"] *= 1 - box_gain


def _vote_on_classes(
    tracks: Tracks, classes: NDArray[np.int64], scores: NDArray[np.float32], max_lead: float
) -> None:
    """Run Boyer and Moore's majority vote, weighted by score. `max_lead` lets old votes lapse."""
    lead = tracks["class_lead"] + np.where(classes == tracks["class_id"], scores, -scores)
    tracks["class_id"] = np.where(lead < 0, classes, tracks["class_id"])
    tracks["class_lead"] = np.minimum(np.abs(lead), max_lead)
