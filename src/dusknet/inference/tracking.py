"""Following objects through a video, so that each keeps one id.

A Kalman filter predicts where each track's box will be, and the detected boxes are assigned to the
predictions. As in ByteTrack (Zhang et al., 2022), a box with a low score, which is often a partly
hidden object, can continue a track but not start one. ByteTrack matches boxes by overlap alone, and
so loses an object that moves by its own width between frames. Here their likelihood counts too.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from dusknet.formats.boxes import Boxes

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
TrackIds = NDArray[np.int64]
Tracks = NDArray[np.void]

_LOW_THRESH = 0.1
_MAX_LOST_SECONDS = 2
_DUPLICATE_IOU = 0.7
_MIN_SIDE, _MAX_SIDE = 1e-6, 1e6  # Boxes beyond these fractions of the picture would overflow.
_TENTATIVE = 0  # A track has this id until it is seen for a second time.

# The filter's standard deviations for centre x, centre y, width and height. They are in units of
# the box's own width or height, and of seconds, so they suit any resolution and frame rate.
_MEASUREMENT_STD = np.array([0.07, 0.07, 0.12, 0.12])
_DRIFT_STD = np.array([0.1, 0.1, 0.15, 0.15])
_ACCELERATION_STD = np.array([0.5, 0.5, 0.1, 0.1])
_FIRST_VELOCITY_STD = np.array([20, 20, 0.5, 0.5])
# At a low frame rate, this limits how far a new track looks for its object in the next frame.
_MAX_FIRST_STEP_STD = 3
_TURN_STD = 0.4  # This acceleration is in units of the object's speed: fast objects swerve more.
_SIZE_COLUMNS = np.array([2, 3, 2, 3])  # The width scales x and itself, and the height the others.

# The cost of a match is -2 log likelihood, which is 0 at best. A box costs more if its score is low
# or its class is not the track's.
_MAX_COST, _LOW_SCORE_COST, _OTHER_CLASS_COST = 22, 2, 8
_MIN_IOU = 0.4  # A box of the track's class that overlaps it by this much may match at any cost.
# These rewards only decide among the matches that are allowed.
_IOU_REWARD, _RECENT_REWARD = 20, 4
_DEGREES_OF_FREEDOM = 6  # This sets how heavy the tails of Student's t distribution are.

_TRACK = np.dtype(
    [
        ("id", np.int64),
        ("last_seen", np.int64),
        ("class_id", np.int64),
        ("class_lead", np.float64),  # The votes for `class_id`, less those for other classes.
        # The four coordinates are filtered independently, so each has a 2x2 covariance matrix.
        ("box", np.float64, 4),
        ("velocity", np.float64, 4),
        ("box_variance", np.float64, 4),
        ("covariance", np.float64, 4),
        ("velocity_variance", np.float64, 4),
    ]
)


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
        is_first, previous = self._frame is None, self._frame or 0
        self._frame = previous + 1 if frame is None else frame
        seconds = max(self._frame - previous, 1) / self._fps
        # A track that was in the previous frame is kept however many frames were skipped since.
        oldest = min(previous, self._frame - _MAX_LOST_SECONDS * self._fps)
        tracks = self._tracks.compress(self._tracks["last_seen"] >= oldest)
        _predict(tracks, seconds)

        boxes = _select_boxes(boxes)
        confident = boxes.scores > self._thresh
        owners = _associate(tracks, tracks["last_seen"] == previous, boxes, confident)
        matched = owners >= 0

        continued = tracks.take(owners[matched])
        _correct(continued, boxes.boxes[matched])
        _vote_on_classes(continued, boxes.classes[matched], boxes.scores[matched], self._fps)
        started = _start_tracks(boxes.take(confident & ~matched), seconds)
        continued["last_seen"] = started["last_seen"] = self._frame
        # The first frame's tracks get ids at once, and any other when it is seen again.
        shown, rows = (started, confident) if is_first else (continued, matched)
        self._confirm(shown)

        lost = _keep_lost(tracks, owners[matched])
        self._tracks = np.concatenate([continued, lost, started], dtype=_TRACK)
        return replace(boxes.take(rows), classes=shown["class_id"].copy()), shown["id"].copy()

    def _confirm(self, tracks: Tracks) -> None:
        rows = np.flatnonzero(tracks["id"] == _TENTATIVE)
        tracks["id"][rows] = self._next_id + np.arange(len(rows))
        self._next_id += len(rows)


def _select_boxes(boxes: Boxes) -> Boxes:
    """Drop degenerate boxes, and keep one box of an object that was found as several classes."""
    sides = boxes.boxes[:, 2:]
    boxes = boxes.take(np.flatnonzero(((sides > _MIN_SIDE) & (sides < _MAX_SIDE)).all(1)))
    pairs = np.flatnonzero(_compute_ious(boxes.boxes, boxes.boxes) > _DUPLICATE_IOU)
    better, worse = np.divmod(pairs, len(boxes))
    keep = np.ones(len(boxes), np.bool_)
    keep[worse[(better < worse) & (boxes.classes[better] != boxes.classes[worse])]] = False
    return boxes.take(keep)


def _associate(tracks: Tracks, recent: Mask, boxes: Boxes, confident: Mask) -> NDArray[np.intp]:
    """Return the index of the track that each box continues, or -1. Confirmed tracks go first.

    `recent` marks the tracks that were seen in the previous frame.
    """
    ious = _compute_ious(tracks["box"], boxes.boxes)
    other_class = tracks["class_id"][:, None] != boxes.classes
    gains = _MAX_COST - _LOW_SCORE_COST * ~confident - _compute_costs(tracks, boxes.boxes)
    gains -= _OTHER_CLASS_COST * other_class
    plausible = (gains > 0) | ((ious > _MIN_IOU) & ~other_class)
    rewards = _IOU_REWARD * ious + np.float32(_RECENT_REWARD) * recent[:, None]
    gains = plausible * (gains.clip(0, np.inf) + rewards)
    owners, confirmed = np.full(len(boxes), -1), tracks["id"] != _TENTATIVE
    for group, allowed in (confirmed, True), (~confirmed, confident):
        candidates = gains[group] * (allowed & (owners < 0))
        rows, columns = linear_sum_assignment(candidates, maximize=True)
        good = candidates[rows, columns] > 0
        owners[columns[good]] = np.flatnonzero(group)[rows[good]]
    return owners


def _compute_costs(tracks: Tracks, boxes: NDArray[np.float32]) -> Floats:
    """Return -2 log likelihood of each box under each track's prediction.

    The distribution is Student's t, since a detector's box jumps when an object is partly hidden.
    """
    predicted, measured = tracks["box"], boxes.T.astype(np.float64)
    noise = _compute_measurement_variance(tracks)
    precision = 1 / (tracks["box_variance"] + noise)
    # Expanding the square gives all the squared Mahalanobis distances by matrix products.
    distances = precision @ measured**2 - 2 * precision * predicted @ measured
    distances += (precision * predicted**2).sum(1, keepdims=True)
    uncertainty = -np.log(precision * noise).sum(1, keepdims=True)
    return uncertainty + (_DEGREES_OF_FREEDOM + 4) * np.log(1 + distances / _DEGREES_OF_FREEDOM)


def _compute_ious(a: NDArray[np.floating], b: NDArray[np.floating]) -> NDArray[np.float32]:
    (ax, ay, aw, ah), (bx, by, bw, bh) = a.T.astype("f4", "C")[..., None], b.T.astype("f4", "C")
    across = np.minimum(ax + aw / 2, bx + bw / 2) - np.maximum(ax - aw / 2, bx - bw / 2)
    down = np.minimum(ay + ah / 2, by + bh / 2) - np.maximum(ay - ah / 2, by - bh / 2)
    shared = across.clip(0, np.inf) * down.clip(0, np.inf)
    return shared / (aw * ah + bw * bh - shared)


def _start_tracks(boxes: Boxes, frame_seconds: float) -> Tracks:
    tracks = np.zeros(len(boxes), _TRACK)
    tracks["box"] = boxes.boxes
    tracks["class_id"], tracks["class_lead"] = boxes.classes, boxes.scores
    tracks["box_variance"] = _compute_measurement_variance(tracks)
    std = _FIRST_VELOCITY_STD * min(1, _MAX_FIRST_STEP_STD / _FIRST_VELOCITY_STD[0] / frame_seconds)
    tracks["velocity_variance"] = (std * boxes.boxes[:, _SIZE_COLUMNS]) ** 2
    return tracks


def _keep_lost(tracks: Tracks, matched: NDArray[np.intp]) -> Tracks:
    """Return the unmatched tracks whose objects may be seen again."""
    # An object that has left the picture must not hand its id to one that enters there.
    keep = (tracks["id"] != _TENTATIVE) & (np.abs(tracks["box"][:, :2] - 0.5) < 0.5).all(1)
    keep[matched] = False
    lost = tracks.compress(keep)
    lost["velocity"][:, 2:] = 0  # A box shrinks as its object is covered, but the object does not.
    return lost


def _predict(tracks: Tracks, seconds: float) -> None:
    """Move the tracks on at constant velocity. This is the Kalman filter's prediction."""
    box, velocity = tracks["box"], tracks["velocity"]
    squared_sizes = box[:, _SIZE_COLUMNS] ** 2
    step = seconds * velocity
    step[:, 2:] = np.maximum(step[:, 2:], -box[:, 2:] / 2)  # A size must stay positive.
    box += step
    noise = seconds * _ACCELERATION_STD**2 * squared_sizes
    noise[:, :2] += seconds * _TURN_STD**2 * (velocity[:, :2] ** 2).sum(1, keepdims=True)
    growth = 2 * tracks["covariance"] + seconds * (tracks["velocity_variance"] + noise / 3)
    tracks["box_variance"] += seconds * (growth + _DRIFT_STD**2 * squared_sizes)
    tracks["covariance"] += seconds * (tracks["velocity_variance"] + noise / 2)
    tracks["velocity_variance"] += noise


def _correct(tracks: Tracks, measured: NDArray[np.float32]) -> None:
    """Move each track towards its measured box. This is the Kalman filter's update."""
    variance = tracks["box_variance"] + _compute_measurement_variance(tracks)
    error = measured - tracks["box"]
    # Trust a box less the further it is from the prediction, since it may be a false detection.
    variance *= np.maximum(1, (error**2 / variance).sum(1, keepdims=True) / 4)
    box_gain, velocity_gain = tracks["box_variance"] / variance, tracks["covariance"] / variance
    tracks["box"] += box_gain * error
    tracks["velocity"] += velocity_gain * error
    tracks["velocity_variance"] -= velocity_gain * tracks["covariance"]
    tracks["covariance"] *= 1 - box_gain
    tracks["box_variance"] *= 1 - box_gain


def _compute_measurement_variance(tracks: Tracks) -> Floats:
    return (_MEASUREMENT_STD * tracks["box"][:, _SIZE_COLUMNS]) ** 2


def _vote_on_classes(
    tracks: Tracks, classes: NDArray[np.int64], scores: NDArray[np.float32], max_lead: float
) -> None:
    """Run Boyer and Moore's majority vote, weighted by score. `max_lead` lets old votes lapse."""
    lead = tracks["class_lead"] + np.where(classes == tracks["class_id"], scores, -scores)
    tracks["class_id"] = np.where(lead < 0, classes, tracks["class_id"])
    tracks["class_lead"] = np.minimum(np.abs(lead), max_lead)
