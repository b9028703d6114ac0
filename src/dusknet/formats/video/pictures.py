"""Turning decoded frames into what a player shows: upright, progressive RGB with square pixels."""

import struct
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain, groupby
from typing import NamedTuple, cast

import av
import numpy as np
from av.filter import Graph
from av.sidedata.sidedata import Type as SideDataType
from av.video.reformatter import Colorspace, VideoReformatter

from dusknet.formats.images import Pixels
from dusknet.formats.video.decoder import Decoded, Decoder
from dusknet.formats.video.hdr import HDR_CURVES, tone_map

_UNSPECIFIED_MATRIX = 2
_LARGEST_SD_SIDE = 1024
_MAX_PIXEL_ASPECT = 10
_Filter = tuple[str, str | None]
_DEINTERLACE: _Filter = "bwdif", "mode=send_frame:deint=interlaced"


class Picture(NamedTuple):
    """An upright frame that is still in the codec's pixel format."""

    number: int
    time: float
    frame: av.VideoFrame
    pixel_aspect: float


class RgbConverter(threading.local):
    """Converts pictures to RGB. Threads can share it, because each gets its own scaler."""

    def __init__(self) -> None:
        self._scaler = VideoReformatter()

    def convert(self, picture: Picture) -> Pixels:
        frame = picture.frame
        # Like players, assume that untagged high-definition video is BT.709 rather than BT.601.
        is_hd = max(frame.width, frame.height) > _LARGEST_SD_SIDE
        assume_709 = is_hd and frame.colorspace == _UNSPECIFIED_MATRIX
        rgb = self._scaler.reformat(
            frame,
            width=round(frame.width * max(picture.pixel_aspect, 1)),
            height=round(frame.height / min(picture.pixel_aspect, 1)),
            format="rgb24",
            src_colorspace=Colorspace.ITU709 if assume_709 else None,
            threads=1,
        )
        pixels = cast(Pixels, rgb.to_ndarray())
        if frame.color_trc in HDR_CURVES:
            return tone_map(pixels, frame.color_trc)
        # A frame that was RGB already still belongs to the decoder, so it must not be drawn on.
        return pixels.copy() if rgb is frame else np.ascontiguousarray(pixels)


def read_pictures(decoder: Decoder) -> Iterator[Picture]:
    """Decode, deinterlace and turn the frames. Their size and format may change midway."""
    codec, seen_interlaced = decoder.stream.codec_context, False
    first_size, first_aspect = (codec.width, codec.height), decoder.stream.sample_aspect_ratio

    def describe(decoded: Decoded) -> tuple[int, int, str, bool]:
        nonlocal seen_interlaced
        frame = decoded.frame
        seen_interlaced |= frame.interlaced_frame
        return frame.width, frame.height, frame.format.name, seen_interlaced

    turns: list[_Filter] | None = None
    for (width, height, _, interlaced), run in groupby(decoder.decode(), describe):
        first = next(run)
        turns = _list_turns(first.frame) if turns is None else turns
        same_size = (width, height) == first_size
        aspect = first_aspect if same_size else codec.sample_aspect_ratio
        if not aspect or not 1 / _MAX_PIXEL_ASPECT <= aspect <= _MAX_PIXEL_ASPECT:
            aspect = Fraction(1)
        if any(name == "transpose" for name, _ in turns):
            aspect = 1 / aspect
        frames: Iterator[Decoded] = chain([first], run)  # noqa: B031
        if filters := [_DEINTERLACE] * interlaced + turns:
            frames = _apply(_build_graph(first.frame, filters), frames)
        for decoded in frames:
            yield Picture(*decoded, float(aspect))


def _list_turns(frame: av.VideoFrame) -> list[_Filter]:
    """Return the filters that rotate and mirror a frame as its display matrix says."""
    matrix = frame.side_data.get(SideDataType.DISPLAYMATRIX)
    if matrix is None:
        return []
    # The point (x, y) is shown at (a x + c y, b x + d y).
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    swaps_axes = abs(b) > abs(a)
    across, down = (c, b) if swaps_axes else (a, d)
    wanted = {"transpose": swaps_axes, "hflip": across < 0, "vflip": down < 0}
    return [(name, None) for name, needed in wanted.items() if needed]


def _build_graph(frame: av.VideoFrame, filters: list[_Filter]) -> Graph:
    graph = Graph()
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        colorspace=str(frame.colorspace),
        range=str(frame.color_range),
        time_base="1/1",
    )
    steps = [graph.add(name, options) for name, options in filters]
    graph.link_nodes(source, *steps, graph.add("buffersink")).configure()
    return graph


def _apply(graph: Graph, frames: Iterator[Decoded]) -> Iterator[Decoded]:
    """Filter the frames. Each gives one frame, but the deinterlacer gives it one frame late."""
    inside: deque[Decoded] = deque()
    for decoded in chain(frames, [None]):
        if decoded:
            inside.append(decoded)
        graph.vpush(decoded.frame if decoded else None)
        with suppress(av.BlockingIOError, av.EOFError):
            while inside:
                filtered = graph.vpull()
                yield inside.popleft()._replace(frame=filtered)
