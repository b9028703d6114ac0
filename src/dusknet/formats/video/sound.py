"""Carrying a video's sound over to its annotated copy, as AAC, which every browser plays."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction

import av
from av.container import InputContainer, OutputContainer
from av.stream import Discard

from dusknet.errors import add_location
from dusknet.formats.video.decoder import Decoder, can_reopen, demux, open_container
from dusknet.formats.video.reader import VideoReader
from dusknet.log import log

_SAMPLE_RATE = 48_000
_PACKET_SECONDS, _PRIMING_SECONDS = 1024 / _SAMPLE_RATE, 0.05
_MAX_DRIFT_SAMPLES = _SAMPLE_RATE // 10


class Soundtrack:
    """Reads the source's sound through a container of its own, in step with the video written."""

    def __init__(
        self, sound: av.AudioStream, source: InputContainer, video: Decoder, output: OutputContainer
    ) -> None:
        self._sound, self._source, self._output = sound, source, output
        self._timeline = video.make_timeline(_PACKET_SECONDS)
        for stream in source.streams:
            if stream is not sound:
                stream.discard = Discard.all
        # AVI has no timestamps for sound. AAC from an MPEG stream has no global header, and one
        # damaged packet of it would stop the muxer. Both are encoded again.
        in_avi = "avi" in (source.format.name, output.format.name)
        if sound.codec_context.name == "aac" and sound.codec_context.extradata and not in_avi:
            self._stream = output.add_stream_from_template(sound)
            self._packets = self._copy()
        else:
            layout = "mono" if sound.codec_context.channels == 1 else "stereo"
            self._stream = output.add_stream("aac", _SAMPLE_RATE, layout=layout)
            self._packets = self._transcode()
        # A packet just before time 0 primes the decoder, but in AVI it would delay the picture.
        self._start = 0 if output.format.name == "avi" else -_PRIMING_SECONDS
        self._next = next(self._packets, None)

    def copy_until(self, end: float) -> None:
        while (packet := self._next) is not None:
            time = (packet.pts or 0) * packet.time_base
            if time >= end:
                return
            if time >= self._start:
                self._output.mux(packet)
            self._next = next(self._packets, None)

    def close(self) -> None:
        self._source.close()

    def _read_packets(self) -> Iterator["av.Packet[av.AudioStream]"]:
        with suppress(av.FFmpegError):  # The video's reader reports a damaged file.
            yield from demux(self._source, self._sound)

    def _copy(self) -> Iterator["av.Packet[av.AudioStream]"]:
        for packet in self._read_packets():
            stamp = None if packet.pts is None else float(packet.pts * packet.time_base)
            time = self._timeline.place(stamp)
            seconds = (packet.duration or 0) * packet.time_base
            rate = self._sound.codec_context.sample_rate
            packet.stream, packet.time_base = self._stream, Fraction(1, rate)
            packet.pts = packet.dts = round(time * rate)
            packet.duration = round(seconds * rate)
            yield packet

    def _transcode(self) -> Iterator["av.Packet[av.AudioStream]"]:
        position: int | None = None
        for time, frame in self._decode():
            # Count samples, which is exact, except across a gap in the sound.
            stamped = round(time * _SAMPLE_RATE)
            if position is None or stamped > position + _MAX_DRIFT_SAMPLES:
                position = stamped
            frame.pts, frame.time_base = position, Fraction(1, _SAMPLE_RATE)
            position += frame.samples
            yield from self._stream.encode(frame)
        yield from self._stream.encode(None)

    def _decode(self) -> Iterator[tuple[float, av.AudioFrame]]:
        """Yield the sound in the encoder's format. A broadcast can change its own midway."""
        resamplers: dict[tuple[str, str, int], av.AudioResampler] = {}
        encoder = self._stream.codec_context
        target = encoder.format, encoder.layout, _SAMPLE_RATE
        for packet in self._read_packets():
            with suppress(av.FFmpegError):  # Skip a damaged packet.
                for frame in packet.decode():
                    time, frame.pts = self._timeline.place(frame.time), None
                    kind = frame.format.name, frame.layout.name, frame.sample_rate
                    if kind not in resamplers:
                        resamplers[kind] = av.AudioResampler(*target)
                    yield from ((time, each) for each in resamplers[kind].resample(frame))


def open_soundtrack(video: VideoReader, output: OutputContainer) -> Soundtrack | None:
    """Add the video's sound to `output`, if it has any. A live source's sound is not recorded."""
    decoder = video.decoder
    if not decoder.has_sound or video.live:
        return None
    if can_reopen(decoder.source):
        with suppress(av.FFmpegError):
            source = open_container(decoder.source)
            for sound in source.streams.best("audio"), *source.streams.audio:
                if isinstance(sound, av.AudioStream) and _can_decode(sound):
                    return Soundtrack(sound, source, decoder, output)
            source.close()
    log.warning(add_location("its sound cannot be read, so the output has none", video.name))
    return None


def _can_decode(sound: av.AudioStream) -> bool:
    codec = sound.codec_context
    return bool(codec and codec.sample_rate and codec.channels)
