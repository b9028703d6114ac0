"""Opening a file, stream or camera with FFmpeg, and decoding its frames past any damage."""

import heapq
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from time import sleep
from typing import Any, NamedTuple, cast

import av
from av.container import InputContainer
from av.format import Flags
from av.stream import Disposition, Stream

from dusknet import limits
from dusknet.errors import DusknetError, describe_os_error
from dusknet.formats.video.sources import is_url
from dusknet.formats.video.timeline import Timeline

_DEFAULT_FPS = 25
_TIMEOUT_SECONDS, _CAMERA_POLL_SECONDS = 10, 0.005
_NETWORK_OPTIONS = {"analyzeduration": "1000000"}
_RTSP_OPTIONS = _NETWORK_OPTIONS | {"rtsp_flags": "prefer_tcp"}
_MAX_BROADCAST_GAP = 10  # In MPEG streams, a longer gap in seconds is a jump of the clock.
_MAX_SOUND_LEAD = 0.25  # Sound that starts less early than this is only the encoder's priming.
_MIN_FRACTION_READ = 0.95
_FORMATS_WITH_DURATION = "mov", "matroska", "avi", "flv"  # FFmpeg only estimates the others'.
_PLAYLIST_FORMATS = "hls", "dash"


class Decoded(NamedTuple):
    number: int
    time: float
    frame: av.VideoFrame


class Decoder:
    """One pass over a file, or one connection to a stream or camera."""

    def __init__(self, source: str | int, name: str) -> None:
        """Open `source`, which messages call `name`."""
        self.source = source
        try:
            self._container = open_container(source)
        except (av.FFmpegError, OSError, ValueError) as error:
            # FFmpeg's exception holds the whole URL, so it must not be chained.
            cause = f"cannot be opened as a video: {_explain_failure(error, source)}"
            raise DusknetError(cause, name) from None
        stream = _find_video(self._container)
        if stream is None:
            self.close()
            raise DusknetError("cannot be opened as a video: it has no pictures to decode", name)
        self.stream = stream
        self._format = self._container.format.name.partition(",")[0]
        self.has_timestamps = not self._has_flag(Flags.no_timestamps)
        self._is_broadcast = self._has_flag(Flags.ts_discont)
        self.is_playlist = self._format in _PLAYLIST_FORMATS
        self.live = self._is_live()
        self.has_sound = bool(self._container.streams.audio)

        stated = stream.average_rate if self.has_timestamps else stream.codec_context.framerate
        self.fps = float(stated or stream.guessed_rate or _DEFAULT_FPS)
        self.peak_fps = max(self.fps, float((self.has_timestamps and stream.guessed_rate) or 0))
        self._origin = None if self.live else self._find_origin()
        self._duration = None if self.live else self._find_duration()
        self.frame_count = round(self._duration * self.fps) if self._duration else None

        self._waiting: list[int] = []  # A heap of the timestamps of packets not yet decoded.
        self._number = self._errors = self._skipped = self._flawed = 0
        self._last_pts, self._end = 0, 0.0
        self._read_error: str | None = None

    def decode(self) -> Iterator[Decoded]:
        """Yield the frames in order. Those that cannot be decoded leave gaps in the numbers."""
        timeline = self.make_timeline(1 / self.fps)
        # AVI stores only decoding times, and FFmpeg guesses the presentation times badly.
        use_dts = self._format == "avi"
        if use_dts and self.stream.codec_context.has_b_frames:
            timeline = Timeline(None, 1 / self.fps)
        time_base = self.stream.time_base if self.has_timestamps else None
        for frame in self._decode_frames():
            self._count(frame)
            ticks = frame.dts if use_dts else frame.pts
            stamp = float(ticks * time_base) if ticks is not None and time_base else None
            yield Decoded(self._number, max(0.0, timeline.place(stamp)), frame)

    def make_timeline(self, step: float) -> Timeline:
        """Return a timeline for the picture or the sound. They share an origin, to stay in sync."""
        can_jump = self.live or self._is_broadcast
        return Timeline(self._origin, step, _MAX_BROADCAST_GAP if can_jump else math.inf)

    def list_problems(self) -> list[str]:
        """After decoding, describe the damage that was found."""
        problems = []
        if skipped := self._skipped or self._errors:
            problems.append(f"{skipped} of its frames are damaged, and were skipped")
        if self._flawed:
            problems.append(f"{self._flawed} of its frames are damaged, and were decoded in part")
        read, whole = self._end - (self._origin or 0), self._duration or 0
        is_short = read < min(_MIN_FRACTION_READ * whole, whole - 2 / self.fps)
        if is_short and self._format in _FORMATS_WITH_DURATION:
            problems.append(f"ends after {self._number} of its {self.frame_count} frames")
        elif self._read_error:
            problems.append(f"cannot be read past frame {self._number}: {self._read_error}")
        return problems

    def close(self) -> None:
        self._container.close()

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        # Frame threads are far faster, but each adds a frame of latency. Also, when one of the last
        # packets is damaged, PyAV drops the good frames that the other threads still hold.
        can_seek = self.has_timestamps and not self.live and can_reopen(self.source)
        self.stream.codec_context.thread_type = "AUTO" if can_seek else "SLICE"
        yield from self._decode_packets(self.stream, self._read_packets())
        if self._waiting and can_seek:
            yield from self._recover_last_frames()

    def _decode_packets(
        self, stream: av.VideoStream, packets: Iterator["av.Packet[Any]"]
    ) -> Iterator[av.VideoFrame]:
        stream.codec_context.options = {"max_pixels": str(limits.IMAGE_PIXELS)}
        for packet in chain(packets, [None]):  # None flushes the decoder.
            try:
                yield from stream.decode(packet)
            except av.FFmpegError:
                self._errors += 1

    def _read_packets(self) -> Iterator["av.Packet[Any]"]:
        try:
            for packet in demux(self._container):
                is_video = packet.stream is self.stream
                # The container's duration is that of its longest stream, which may be the sound.
                if packet.pts is not None and (is_video or not self.stream.duration):
                    end = (packet.pts + (packet.duration or 0)) * packet.time_base
                    self._end = max(self._end, float(end))
                if is_video:
                    if packet.pts is not None and not packet.is_discard and not self.live:
                        heapq.heappush(self._waiting, packet.pts)
                    yield packet
        except av.FFmpegError as error:
            self._read_error = _explain_failure(error, self.source)

    def _recover_last_frames(self) -> Iterator[av.VideoFrame]:
        """Decode the end again without frame threads, and yield the frames that are missing."""
        errors = self._errors
        with suppress(av.FFmpegError), open_container(self.source) as container:
            stream = container.streams[self.stream.index]
            assert isinstance(stream, av.VideoStream)
            container.seek(self._last_pts, stream=stream)
            for frame in self._decode_packets(stream, demux(container, stream)):
                if frame.pts in self._waiting:
                    yield frame
        self._errors = max(errors, self._errors - errors)

    def _count(self, frame: av.VideoFrame) -> None:
        """Advance the frame number, past any packets before this frame that gave no picture."""
        passed = 0
        while self._waiting and (frame.pts is None or self._waiting[0] <= frame.pts):
            passed += heapq.heappop(self._waiting) != frame.pts
        # Whole files have such packets too: second fields, and hidden reference frames.
        skipped = passed if self._errors and not frame.interlaced_frame else 0
        self._skipped += skipped
        self._flawed += frame.is_corrupt
        self._number += skipped + 1
        self._last_pts = frame.pts or 0

    def _has_flag(self, flag: Flags) -> bool:
        return bool(self._container.format.flags & cast(int, flag.value))

    def _is_live(self) -> bool:
        if isinstance(self.source, int) or self._format == "video4linux2":
            return True
        has_end = self._container.duration or (not self.is_playlist and self._container.size)
        return is_url(self.source) and not has_end

    def _find_origin(self) -> float | None:
        if self.stream.start_time is None or not self.stream.time_base:
            return None
        picture = float(self.stream.start_time * self.stream.time_base)
        earliest = self._container.start_time
        lead = 0 if earliest is None else picture - earliest / av.time_base
        return picture - lead if lead > _MAX_SOUND_LEAD else picture

    def _find_duration(self) -> float | None:
        # FFmpeg shortens the duration of a truncated AVI, but keeps the header's frame count.
        ticks = self.stream.frames if self._format == "avi" else self.stream.duration
        if ticks and self.stream.time_base:
            return float(ticks * self.stream.time_base)
        if not self._container.duration:
            return None
        # Matroska's duration counts from 0, even if the first frame comes later.
        start = (self._origin or 0) if self._format == "matroska" else 0
        return max(0, self._container.duration / av.time_base - start)


def open_container(source: str | int) -> InputContainer:
    if isinstance(source, int):
        return _open_camera(source)
    if is_url(source):
        options = _RTSP_OPTIONS if source.startswith("rtsp") else _NETWORK_OPTIONS
        return _open(source, container_options=options, timeout=_TIMEOUT_SECONDS)
    # FFmpeg would take the start of a relative name such as 12:30.mp4 for a protocol.
    return _open(str(Path(source).absolute()))


def demux(container: InputContainer, *streams: Stream) -> Iterator["av.Packet[Any]"]:
    """Yield the packets of `streams`, or of all streams, except the empty ones."""
    while True:
        try:
            yield from (packet for packet in container.demux(*streams) if packet.size)
            return
        except IndexError:  # PyAV raises this at the end, if a stream first appeared midway.
            return
        except av.BlockingIOError:  # A camera on macOS has no frame ready yet.
            sleep(_CAMERA_POLL_SECONDS)


def can_reopen(source: str | int) -> bool:
    """Return whether opening the source again gives the same data, unlike a pipe or a camera."""
    return isinstance(source, str) and (is_url(source) or Path(source).is_file())


def _open(location: str, **options: Any) -> InputContainer:
    # PyAV 18 refuses metadata that is not UTF-8 without this option. PyAV 19 has no such option.
    if av.__version__.startswith("18."):
        options["metadata_errors"] = "replace"
    return av.open(location, "r", **options)


def _open_camera(number: int) -> InputContainer:
    if sys.platform == "darwin":
        # Most cameras refuse AVFoundation's default of 29.97 frames a second.
        options = {"framerate": "30"}
        return av.open(f"{number}:none", format="avfoundation", container_options=options)
    if sys.platform == "win32":
        devices = av.enumerate_input_devices("dshow")
        cameras = [device.name for device in devices if "video" in device.media_types]
        if number >= len(cameras):
            raise OSError("no such camera")
        return av.open(f"video={cameras[number]}", format="dshow")
    return av.open(f"/dev/video{number}", format="v4l2")


def _find_video(container: InputContainer) -> av.VideoStream | None:
    """Return the main video stream. FFmpeg also offers cover art and text files as video."""
    best = container.streams.best("video")
    if not isinstance(best, av.VideoStream) or best.codec_context is None:
        return None
    is_cover = Disposition.attached_pic in best.disposition
    return None if is_cover or container.format.name == "tty" else best


def _explain_failure(error: Exception, source: str | int) -> str:
    if isinstance(error, av.ExitError):
        return f"no answer for {_TIMEOUT_SECONDS} seconds"
    if isinstance(error, FileNotFoundError) and isinstance(source, int):
        return "no such camera"
    if isinstance(error, av.InvalidDataError | EOFError):
        return "it is damaged, unfinished or in an unknown format"
    return describe_os_error(error)
