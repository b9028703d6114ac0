"""Encoding RGB frames as H.264 that browsers play: 8-bit 4:2:0, tagged as BT.709."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import (
    ColorPrimaries,
    ColorRange,
    Colorspace,
    ColorTrc,
    Interpolation,
    VideoReformatter,
)
from PIL import Image, ImageOps

from dusknet.formats.images import Pixels
from dusknet.formats.video.reader import VideoReader
from dusknet.formats.video.sound import open_soundtrack

# CABAC and deblocking cost the fastest preset little, and it stays twice as fast as veryfast.
# It has no B-frames, so packets are in display order, which AVI and variable frame rates need.
_X264_OPTIONS = {"preset": "ultrafast", "crf": "23", "x264-params": "cabac=1:deblock=0,0"}
_MAX_SOUND_OVERRUN = 600  # Sound this many seconds after the last frame has a damaged timestamp.
_BT709_MATRIX = 1
_LEAST_TICKS_A_SECOND = 90_000
_MAX_AVI_GAP, _MAX_GAP = 60_000, 2**31 - 2  # Muxers refuse more ticks than this between frames.
_MAX_RATE_DENOMINATOR = 1001  # As in NTSC's 30000/1001.


@contextmanager
def _raise_os_errors() -> Iterator[None]:
    """Turn FFmpeg's errors into the type that the writer reports."""
    try:
        yield
    except av.FFmpegError as error:
        raise OSError(error.errno, error.strerror) from error


class Encoder:
    def __init__(
        self,
        path: Path,
        container: str,
        size: tuple[int, int],
        fps: float,
        source: VideoReader | None,
    ) -> None:
        self._size, self._scalers = size, _Scalers()
        rate = _to_fraction(fps) if fps >= 1 else 1 / _to_fraction(1 / fps)
        # A whole number of ticks for each frame keeps a constant frame rate exact.
        ticks = rate.numerator * math.ceil(_LEAST_TICKS_A_SECOND / rate.numerator)
        self._tick = 1 / rate if container == "avi" else Fraction(1, ticks)
        self._frame_ticks = round(1 / (rate * self._tick))
        self._max_gap = _MAX_AVI_GAP if container == "avi" else _MAX_GAP
        self._last_pts = -1

        # With its index at the start, a video plays while it downloads.
        options = {"movflags": "+faststart"} if container in ("mp4", "mov") else {}
        self._output = av.open(str(path), "w", container, container_options=options)
        self._stream = self._output.add_stream("libx264", rate, _X264_OPTIONS, time_base=self._tick)
        codec = self._stream.codec_context
        codec.width, codec.height = (side + side % 2 for side in size)
        codec.colorspace, codec.color_range = _BT709_MATRIX, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        codec.thread_type = "FRAME"
        self._sound = open_soundtrack(source, self._output) if source else None

    def convert(self, pixels: Pixels) -> av.VideoFrame:
        """Return the frame as YUV, at the video's size. Several threads may call this at once."""
        width, height = self._size
        if pixels.shape[:2] != (height, width):
            pixels = np.asarray(ImageOps.pad(Image.fromarray(pixels), self._size))
        if width % 2 or height % 2:  # 4:2:0 needs an even size, so repeat the last row or column.
            pixels = np.pad(pixels, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        return self._scalers.scaler.reformat(
            av.VideoFrame.from_numpy_buffer(pixels),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            interpolation=Interpolation.AREA,
            threads=1,
        )

    @_raise_os_errors()
    def encode(self, frame: av.VideoFrame, time: float) -> None:
        self._last_pts += min(max(1, round(time / self._tick) - self._last_pts), self._max_gap)
        frame.pts, frame.time_base = self._last_pts, self._tick
        self._mux(frame)

    @_raise_os_errors()
    def finish(self, all_sound: bool) -> None:
        """Complete the file. Unless `all_sound` is set, the sound ends with the last frame."""
        self._mux(None)
        if self._sound:
            end = float((self._last_pts + self._frame_ticks) * self._tick)
            self._sound.copy_until(end + _MAX_SOUND_OVERRUN if all_sound else end)
        self._output.close()

    def abandon(self) -> None:
        """Close the files, whether or not the video was finished."""
        if self._sound:
            self._sound.close()
        with suppress(av.FFmpegError):
            self._output.close()

    def _mux(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._frame_ticks
            if self._sound and packet.pts is not None:
                self._sound.copy_until(float(packet.pts * self._tick))
            self._output.mux(packet)


class _Scalers(threading.local):
    def __init__(self) -> None:
        self.scaler = VideoReformatter()


def _to_fraction(number: float) -> Fraction:
    return Fraction(number).limit_denominator(_MAX_RATE_DENOMINATOR)
