"""Thresholding and NMS in standard ONNX operators. The reference is `ops.nms.select_boxes`."""

import math

from onnxscript import OpBuilder
from onnxscript.ir import DataType, Value, val

_END = 2**62  # A slice that ends here runs to the end of its axis.


def select_boxes(
    op: OpBuilder, boxes: Value, scores: Value, thresh: float, overlap: float, beta: float | None
) -> tuple[Value, Value, Value]:
    """Return the boxes, scores and class ids that pass `thresh` and survive NMS, best first.

    `boxes` is (boxes, 4) and `scores` is (boxes, classes). An `overlap` of 0 turns NMS off.
    """
    is_finite = op.Less(op.ReduceL1(boxes, [1]), math.inf)
    scores = op.Transpose(op.Where(is_finite, scores, 0.0))
    # Each branch gives one row of (class id, box index) for each detection, sorted by class.
    if overlap == 0:
        pairs = op.Transpose(op.NonZero(op.Greater(scores, thresh)))
    elif beta is None:
        pairs = _iou_nms(op, boxes, scores, thresh, overlap)
    else:
        pairs = _diou_nms(op, boxes, scores, thresh, overlap, beta)
    scores, order = sort_descending(op, op.GatherND(scores, pairs))
    pairs = op.Gather(pairs, order)
    return op.Gather(boxes, op.Gather(pairs, 1, axis=1)), scores, op.Gather(pairs, 0, axis=1)


def sort_descending(op: OpBuilder, values: Value) -> tuple[Value, Value]:
    """Return a vector's sorted values and their indices. Equal values keep their order."""
    return op.TopK(values, op.Shape(values), _outputs=2)


def _iou_nms(op: OpBuilder, boxes: Value, scores: Value, thresh: float, overlap: float) -> Value:
    batch = op.Unsqueeze(boxes, [0]), op.Unsqueeze(scores, [0])
    most = op.Shape(boxes, end=1)
    triples = op.NonMaxSuppression(*batch, most, [overlap], [thresh], center_point_box=1)
    return op.Gather(triples, [1, 2], axis=1)


def _diou_nms(
    op: OpBuilder, boxes: Value, scores: Value, thresh: float, overlap: float, beta: float
) -> Value:
    """ONNX's NonMaxSuppression knows only plain IoU, so DIoU-NMS is a loop within a loop."""
    present = _find_true(op, op.Greater(op.ReduceMax(scores, [1], keepdims=0), thresh))

    def add_class(op: OpBuilder, step: Value, go_on: Value, pairs: Value) -> tuple[Value, ...]:
        op.builder.push_module("class")  # A body must not reuse the names of outer values.
        class_id = op.Gather(present, step)
        own_scores = op.Gather(scores, class_id)
        rows = _find_true(op, op.Greater(own_scores, thresh))
        _, order = sort_descending(op, op.Gather(own_scores, rows))
        kept = _suppress(op, boxes, op.Gather(rows, order), overlap, beta)
        own_pairs = op.Concat(op.Expand(class_id, op.Shape(kept)), kept, axis=1)
        return op.Identity(go_on), op.Concat(pairs, own_pairs, axis=0)

    body = op.builder.subgraph(
        add_class,
        inputs=[*_declare_loop_inputs("class"), val("pairs", DataType.INT64, [None, 2])],
        outputs=[val("more_classes", DataType.BOOL, []), val("more_pairs", DataType.INT64)],
    )
    no_pairs = op.Cast(op.ConstantOfShape([0, 2]), to=DataType.INT64)
    return op.Loop(op.Size(present), True, no_pairs, body=body)


def _suppress(op: OpBuilder, boxes: Value, rows: Value, overlap: float, beta: float) -> Value:
    """Run greedy NMS on one or more `rows` of `boxes`, best first. Return a column of survivors."""

    def keep_best(op: OpBuilder, _step: Value, _go_on: Value, rows: Value) -> tuple[Value, ...]:
        op.builder.push_module("box")
        best, rest = op.Slice(rows, [0], [1]), op.Slice(rows, [1], [_END])
        overlaps = _compute_diou(op, op.Gather(boxes, best), op.Gather(boxes, rest), beta)
        rest = op.Compress(rest, op.Not(op.Greater(overlaps, overlap)), axis=0)
        return op.Greater(op.Size(rest), 0), rest, best

    body = op.builder.subgraph(
        keep_best,
        inputs=[*_declare_loop_inputs("box"), val("rows", DataType.INT64, [None])],
        outputs=[
            val("more_boxes", DataType.BOOL, []),
            val("rest", DataType.INT64),
            val("best", DataType.INT64, [1]),
        ],
    )
    _, kept = op.Loop(op.Size(rows), True, rows, body=body, _outputs=2)
    return kept


def _compute_diou(op: OpBuilder, a: Value, b: Value, beta: float) -> Value:
    """Return IoU - distance_penalty ** beta, as `ops.boxes` defines them, for rows of boxes."""
    (a_centre, a_size), (b_centre, b_size) = split_boxes(op, a), split_boxes(op, b)
    a_low, a_high = compute_edges(op, a_centre, a_size)
    b_low, b_high = compute_edges(op, b_centre, b_size)

    def area(size: Value) -> Value:
        return op.ReduceProd(size, [1], keepdims=0)

    def squared_distance(p: Value, q: Value) -> Value:
        return op.ReduceSumSquare(op.Sub(p, q), [1], keepdims=0)

    intersection = area(op.Relu(op.Sub(op.Min(a_high, b_high), op.Max(a_low, b_low))))
    union = op.Sub(op.Add(area(a_size), area(b_size)), intersection)
    diagonal = squared_distance(op.Max(a_high, b_high), op.Min(a_low, b_low))
    penalty = op.Div(squared_distance(a_centre, b_centre), diagonal)
    return op.Sub(op.Div(intersection, union), op.Pow(penalty, beta))


def split_boxes(op: OpBuilder, boxes: Value) -> tuple[Value, Value]:
    """Return the centres and the sizes."""
    return op.Split(boxes, axis=1, num_outputs=2, _outputs=2)


def compute_edges(op: OpBuilder, centre: Value, size: Value) -> tuple[Value, Value]:
    """Return the top left and bottom right corners."""
    half = op.Mul(size, 0.5)
    return op.Sub(centre, half), op.Add(centre, half)


def _find_true(op: OpBuilder, mask: Value) -> Value:
    return op.Squeeze(op.NonZero(mask), [0])


def _declare_loop_inputs(name: str) -> list[Value]:
    """Every loop's body starts with the number of the iteration and the loop's condition."""
    return [val(f"{name}_step", DataType.INT64, []), val(f"{name}_go_on", DataType.BOOL, [])]
