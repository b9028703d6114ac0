"""Finding small objects in a large photo, by running the detector on overlapping tiles of it.

The finest tiles show the photo to the network unscaled. Tiles of twice and four times the size, and
so on up to the whole photo, find the objects that are too large for those. Together the coarser
tiles add about a third to the work.
"""

import math
from collections.abc import Sequence
from itertools import chain, groupby, product
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from dusknet.errors import DusknetError
from dusknet.formats.boxes import Boxes
from dusknet.formats.images import Pixels
from dusknet.inference.detector import DetectOptions, Detector
from dusknet.inference.stream import stream

Size = tuple[int, int]
Tile = tuple[int, int, int, int]
"""A part of a photo: left, top, right and bottom, in pixels."""
Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

MIN_TILE = 32
# This group of constants is in fractions of a tile's side.
_OVERLAP = 0.25
_EDGE = 0.02  # A box that ends this near a seam is taken to be cut by it.
_SLIVER = 0.2  # A cut box that reaches no further into the tile is whole in the next tile.
_SMALL = 0.1  # A coarse tile's boxes lose score below this size, since finer tiles see them better.
_LARGE = 0.5  # Boxes lose score above this size, since they are often parts of a larger object.

_CUT_WEIGHT = 0.5  # The score of a box that a seam cuts is multiplied by this.
_SAME_IOU = 0.4
_PART_INSIDE = 0.6  # A cut box with this much of its area in a better box is a part of that object.

_CANDIDATE = np.dtype(
    [
        ("corners", np.float64, 4),  # They are in the photo's pixels.
        ("score", np.float32),
        ("class_id", np.int64),
        ("box_id", np.int64),
        ("tile", np.int64),
        ("is_cut", np.bool_),
    ]
)
Candidates = NDArray[np.void]


class TiledDetector:
    """A `Predictor` that detects in each tile of a photo and in the whole, and merges the boxes.

    `input_size` is the network's width and height. Tiles have that shape, and by default that size.
    `tile` gives their longer side in pixels instead.
    """

    def __init__(self, detector: Detector, input_size: Size, tile: int | None = None) -> None:
        if not isinstance(tile, Real | None):
            raise DusknetError(f"tile is True, or the tiles' longer side in pixels, not {tile!r}")
        if tile is not None and tile < MIN_TILE:
            raise DusknetError(f"a tile must be at least {MIN_TILE} pixels wide, not {tile}")
        longer = max(input_size)
        width, height = (math.ceil(side * (tile or longer) / longer) for side in input_size)
        self._detector, self._tile_size = detector, (width, height)
        self.batch_size = detector.batch_size

    def predict(self, images: Sequence[Pixels], options: DetectOptions) -> list[Boxes]:
        tiles = [choose_tiles(image.shape[1::-1], self._tile_size) for image in images]
        crops = [
            (index, image[top:bottom, left:right])
            for index, image in enumerate(images)
            for left, top, right, bottom in tiles[index]
        ]
        if len(crops) == len(images):
            return self._detector.predict(images, options)
        # Each batch size is compiled separately, so use few of them. `stream` pads the last batch.
        size = min(self.batch_size, 1 << (len(crops).bit_length() - 1))
        batches = (crops[start : start + size] for start in range(0, len(crops), size))
        by_image = groupby(stream(self._detector, batches, options), lambda result: result[0][0])
        return [merge_tiles(tiles[i], [boxes for _, boxes in own], options) for i, own in by_image]


def choose_tiles(photo: Size, tile: Size) -> list[Tile]:
    """Return the tiles from finest to coarsest. The last is the whole photo."""
    tiles, scale, most = [], 1, max(photo[0] / tile[0], photo[1] / tile[1])
    while scale < (most if scale == 1 else most / 2):
        spans = product(_split(photo[1], scale * tile[1]), _split(photo[0], scale * tile[0]))
        tiles += [(left, top, right, bottom) for (top, bottom), (left, right) in spans]
        scale *= 2
    return [*tiles, (0, 0, *photo)]


def merge_tiles(tiles: list[Tile], found: list[Boxes], options: DetectOptions) -> Boxes:
    """Combine what was found in each of the tiles from `choose_tiles`."""
    if len(found) == 1:
        return found[0]
    photo = found[-1].image_size
    candidates = np.concatenate([_place(boxes, tiles, index) for index, boxes in enumerate(found)])
    candidates = candidates[candidates["score"] > options.thresh]
    candidates = candidates[np.argsort(-candidates["score"], kind="stable")]
    better, worse = _find_duplicates(candidates, options.agnostic_nms)
    corners = _average_duplicates(candidates, better, worse)
    kept = _suppress(len(candidates), better, worse)
    candidates, corners = candidates[kept], corners[kept]

    # A box that a tile found as several classes must remain one box.
    keys = candidates["box_id"] * len(tiles) + candidates["tile"]
    _, first, box_ids = np.unique(keys, return_index=True, return_inverse=True)
    low, high = np.hsplit(corners[first[box_ids]] / (photo * 2), 2)
    boxes = np.hstack([(low + high) / 2, high - low], dtype=np.float32)
    return Boxes(boxes, candidates["score"].copy(), candidates["class_id"].copy(), box_ids, photo)


def _split(length: int, tile: int) -> list[tuple[int, int]]:
    """Cover a length with evenly spaced spans that overlap by at least `_OVERLAP`."""
    tile = min(tile, length)
    count = 1 + math.ceil((length - tile) / (tile * (1 - _OVERLAP)))
    starts = np.linspace(0, length - tile, count, dtype=int).tolist()
    return [(start, start + tile) for start in starts]


def _place(boxes: Boxes, tiles: list[Tile], index: int) -> Candidates:
    """Move a tile's boxes to the photo, and lower the scores of those that it saw badly."""
    tile, sides = np.array(tiles[index]), boxes.image_size * 2
    corners = boxes.to_corners().clip(0, sides)
    low, high = np.hsplit(corners / sides, 2)
    is_seam = tile != tiles[-1]
    cut = is_seam & (np.hstack([low, 1 - high]) < _EDGE)
    is_sliver = (cut & (np.hstack([high, 1 - low]) < _SLIVER)).any(1)
    weights = np.where(cut.any(1), _CUT_WEIGHT, 1) * (high > low).all(1) * ~is_sliver
    sizes = (high - low).max(1)
    if boxes.image_size != tiles[0][2:]:  # There are finer tiles.
        weights *= np.minimum(sizes, _SMALL) / _SMALL
    if is_seam.any():  # There are coarser tiles, or the whole photo.
        weights *= _LARGE / np.maximum(sizes, _LARGE)

    placed = np.empty(len(boxes), _CANDIDATE)
    placed["corners"], placed["score"] = corners + tile[[0, 1, 0, 1]], boxes.scores * weights
    placed["class_id"], placed["box_id"] = boxes.classes, boxes.box_ids
    placed["tile"], placed["is_cut"] = index, cut.any(1)
    return placed


def _find_duplicates(candidates: Candidates, agnostic: bool) -> tuple[Indices, Indices]:
    """Return the pairs of boxes from different tiles that show one object, the better first."""
    from scipy.spatial import KDTree  # SciPy is slow to import.

    low, high = np.hsplit(candidates["corners"], 2)
    radii = (high - low).max(1) / 2
    # Compare each box only with those whose centres it may hold, so that the work grows linearly.
    # A third coordinate puts the classes out of each other's reach.
    layers = candidates["class_id"] * (0 if agnostic else 2 * radii.max(initial=0))
    points = np.column_stack([(low + high) / 2, layers])
    neighbours = KDTree(points).query_ball_point(points, radii, p=np.inf)
    a = np.repeat(np.arange(len(points)), [len(each) for each in neighbours])
    b = np.fromiter(chain.from_iterable(neighbours), np.intp)
    better, worse = np.minimum(a, b), np.maximum(a, b)

    areas = (high - low).prod(1)
    sides = np.minimum(high[a], high[b]) - np.maximum(low[a], low[b])
    shared = sides.clip(min=0).prod(1)
    is_same = shared > _SAME_IOU * (areas[a] + areas[b] - shared)
    is_part = candidates["is_cut"][worse] & (shared > _PART_INSIDE * areas[worse])
    chosen = (is_same | is_part) & (candidates["tile"][a] != candidates["tile"][b])
    return np.divmod(np.unique(better[chosen] * len(points) + worse[chosen]), len(points))


def _average_duplicates(candidates: Candidates, better: Indices, worse: Indices) -> Floats:
    """Return each box's corners, averaged by score with those of its duplicates that are whole."""
    corners, scores = candidates["corners"], candidates["score"].astype(np.float64)[:, None]
    votes = scores[worse] * ~candidates["is_cut"][worse, None]
    sums, totals = corners * scores, scores.copy()
    np.add.at(sums, better, corners[worse] * votes)
    np.add.at(totals, better, votes)
    return sums / totals


def _suppress(count: int, better: Indices, worse: Indices) -> NDArray[np.bool_]:
    """Return a mask of the boxes that greedy NMS keeps. The pairs are sorted by `better`."""
    keep = [True] * count
    for winner, loser in zip(better.tolist(), worse.tolist(), strict=True):
        if keep[winner]:
            keep[loser] = False
    return np.array(keep, np.bool_)
