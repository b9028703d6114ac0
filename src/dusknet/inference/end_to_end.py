"""Exporting all of `detect` or `classify`, from an image's pixels to the results, as an ONNX file.

PyTorch exports the network, and this module adds operators before and after it. They follow
`data/resize.py`, and each size is a vector of a width and a height.
"""

from typing import Literal

from onnxscript import GraphBuilder, OpBuilder
from onnxscript.ir import DataType, Shape, TensorType, Value

from dusknet.data.resize import LETTERBOX_GREY, check_takes_images
from dusknet.errors import DusknetError, StrPath
from dusknet.graph import onnx_nms
from dusknet.graph.onnx_export import convert_to_onnx, is_classifier, write_onnx
from dusknet.inference.detector import DetectOptions, get_head_options
from dusknet.inference.engine import Engine
from dusknet.model.network import Network
from dusknet.model.settings import Settings

Fit = Literal["stretch", "letterbox", "cover"]

# The shares of red, green and blue in a gray pixel, exactly as `convert_channels` has them.
_LUMA = [weight / 2**16 for weight in (19595, 38470, 7471)]


def export_end_to_end(
    engine: Engine, names: list[str], path: StrPath, options: DetectOptions
) -> None:
    """Write an ONNX file that takes one RGB image of any size, as (H, W, 3) bytes."""
    net, fit = engine.net, _choose_fit(engine.net)
    program = convert_to_onnx(net, engine.target.xnor_padding, single_image=True)
    graph = program.model.graph
    op = GraphBuilder(graph).op
    network_input, network_outputs = graph.inputs.pop(), list(graph.outputs)
    graph.outputs.clear()
    for output in network_outputs:
        output.name = f"network_{output.name}"

    image = op.builder.input("image", DataType.UINT8, ["height", "width", 3])
    size = op.Gather(op.Shape(image), [1, 0])
    outer = op.Constant(value_ints=[net.settings.width, net.settings.height])
    inner = outer if fit == "stretch" else _scale_to_fit(op, size, outer, fit)
    network_input.replace_all_uses_with(_resize(op, image, size, inner, net.settings))

    outputs = [op.Squeeze(output, [0]) for output in network_outputs]
    metadata: dict[str, object] = {"names": names}
    if net.heads:
        boxes, scores = outputs
        if fit == "letterbox":
            boxes = _unletterbox(op, boxes, inner, outer)
        thresh, nms = float(options.thresh), float(options.nms)
        beta = get_head_options(net).nms_beta
        boxes, scores, class_ids = onnx_nms.select_boxes(op, boxes, scores, thresh, nms, beta)
        _add_output(op, "boxes", _to_corners(op, boxes, size), DataType.FLOAT, 4)
        metadata |= {"thresh": thresh, "nms": nms}
    else:
        scores, class_ids = onnx_nms.sort_descending(op, *outputs)
    _add_output(op, "scores", scores, DataType.FLOAT)
    _add_output(op, "class_ids", class_ids, DataType.INT64)
    graph.sort()  # The operators that prepare the input were appended after the network's.
    write_onnx(program, metadata, path)


def _choose_fit(net: Network) -> Fit:
    """Return how `detect` or `classify` resizes images. Raise if the network suits neither."""
    check_takes_images(net)
    if net.heads:
        return "letterbox" if net.settings.letter_box or net.dialect.letter_box else "stretch"
    if not is_classifier(net):
        cause = "is neither a detector nor a classifier, so it cannot be exported end to end"
        raise DusknetError(cause, net.net_section.path)
    return "letterbox" if net.dialect.letter_box else "cover"


def _scale_to_fit(op: OpBuilder, size: Value, outer: Value, fit: Fit) -> Value:
    """Scale `size`, keeping its aspect ratio, until it just fits in `outer` or just covers it."""
    # This is the width that suits the input's height, and the height that suits the input's width.
    scaled = op.Div(op.Mul(size, op.Gather(outer, [1, 0])), op.Gather(size, [1, 0]))
    return op.Max(scaled, outer) if fit == "cover" else op.Max(op.Min(scaled, outer), 1)


def _resize(op: OpBuilder, image: Value, size: Value, inner: Value, s: Settings) -> Value:
    """Resize the image to `inner`, and centre it in the network's input, which pads or crops it.

    ONNX's Resize would need every pixel as a float, which for a large photo takes longer than a
    small network does. Like `kernels/cpu/resize.py`, this reads only the pixels that it needs.
    """
    columns, across, in_columns = _find_neighbours(op, size, inner, s.width, axis=0)
    rows, down, in_rows = _find_neighbours(op, size, inner, s.height, axis=1)
    x = op.Gather(op.Gather(image, rows), columns, axis=2)
    x = _to_float(op, op.Transpose(x, perm=[4, 0, 1, 2, 3]))  # This is (C, 2, H, 2, W).
    if s.channels == 1:
        luma = op.ReduceSum(op.Mul(x, op.Reshape(_LUMA, [3, 1, 1, 1, 1])), [0])
        x = op.Floor(op.Add(luma, 0.5))
    for axis, weight in (3, across), (1, op.Unsqueeze(down, [1, 2])):
        first, second = op.Split(x, axis=axis, num_outputs=2, _outputs=2)
        x = op.Add(op.Mul(first, op.Sub(1.0, weight)), op.Mul(second, weight))
    x = op.Div(op.Reshape(x, [1, s.channels, s.height, s.width]), 255.0)
    return op.Where(op.And(op.Unsqueeze(in_rows, [1]), in_columns), x, LETTERBOX_GREY)


def _find_neighbours(
    op: OpBuilder, size: Value, inner: Value, length: int, axis: int
) -> tuple[Value, Value, Value]:
    """Describe the `length` pixels along one axis of the network's input.

    Return each one's two source pixels as (2, length), the weight of the second, and whether it
    lies within the image.
    """
    last, inner = op.Sub(op.Gather(size, axis), 1), op.Gather(inner, axis)
    index = op.Sub(op.Range(0, length, 1), op.Div(op.Sub(length, inner), 2))
    scale = op.Div(_to_float(op, last), _to_float(op, op.Max(op.Sub(inner, 1), 1)))
    exact = op.Mul(scale, _to_float(op, index))
    before = op.Floor(exact)
    neighbours = op.Add(op.Cast(before, to=DataType.INT64), op.Reshape([0, 1], [2, 1]))
    is_inside = op.And(op.GreaterOrEqual(index, 0), op.Less(index, inner))
    return op.Clip(neighbours, 0, last), op.Sub(exact, before), is_inside


def _unletterbox(op: OpBuilder, boxes: Value, inner: Value, outer: Value) -> Value:
    """Convert boxes from fractions of the network's input to fractions of the image."""
    scale = op.Tile(op.Div(_to_float(op, inner), _to_float(op, outer)), [2])
    centre = [0.5, 0.5, 0.0, 0.0]
    return op.Add(op.Div(op.Sub(boxes, centre), scale), centre)


def _to_corners(op: OpBuilder, boxes: Value, size: Value) -> Value:
    corners = op.Concat(*onnx_nms.compute_edges(op, *onnx_nms.split_boxes(op, boxes)), axis=1)
    return op.Mul(corners, op.Tile(_to_float(op, size), [2]))


def _to_float(op: OpBuilder, x: Value) -> Value:
    return op.Cast(x, to=DataType.FLOAT)


def _add_output(op: OpBuilder, name: str, rows: Value, dtype: DataType, *row_shape: int) -> None:
    rows.type, rows.shape = TensorType(dtype), Shape(["count", *row_shape])
    op.builder.add_output(rows, name)
