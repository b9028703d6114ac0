"""Making video files as devices save them, reading them without dusknet, and a camera's server."""

import socket
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction
from io import BytesIO
from pathlib import Path

import av
import numpy as np
from PIL import Image

from dusknet.formats.video import VideoReader, VideoWriter

QUARTERS = np.uint8([[(220, 30, 30), (30, 200, 30)], [(30, 30, 220), (220, 220, 40)]])
_OPTIONS = {
    "libx264": {"crf": "10", "g": "10", "bf": "0", "sc_threshold": "0"},
    "libx265": {"x265-params": "log-level=none", "crf": "10"},
}


def make_quarters(width=96, height=64):
    """A picture in four colours, which shows how it was turned."""
    return np.asarray(Image.fromarray(QUARTERS).resize((width, height), Image.Resampling.NEAREST))


def sample_quarters(pixels):
    height, width = pixels.shape[:2]
    return pixels[height // 4 :: height // 2, width // 4 :: width // 2][:2, :2].astype(int)


def make_greys(count):
    """Pictures whose brightness is five times their number."""
    return [np.full((64, 96, 3), 5 * number, np.uint8) for number in range(1, count + 1)]


def film(
    path, pictures, times=None, codec="libx264", sound=None, turn=None, options=(), **settings
):
    """Write ten pictures a second, or at `times`. `sound` is a codec, its seconds and its layout.

    `turn` is degrees and mirroring. `settings` are attributes of the codec.
    """
    with av.open(str(Path(path).absolute()), "w") as file:
        video = file.add_stream(codec, 10, _OPTIONS.get(codec, {}) | dict(options))
        coder = video.codec_context
        coder.height, coder.width = pictures[0].shape[:2]
        coder.time_base = Fraction(1, 1000 if times else 10)
        for name, value in settings.items():
            setattr(coder, name, value)
        if turn:
            video.set_display_rotation(turn[0], hflip=turn[1])
        packets = _encode_tone(file, *sound) if sound else []
        for number, pixels in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame.colorspace, frame.color_range = coder.colorspace, 0
            frame = frame.reformat(format=coder.pix_fmt, dst_color_range=coder.color_range or 1)
            frame.time_base = coder.time_base
            frame.pts = round(1000 * times[number]) if times else number
            packets += video.encode(frame)
        packets += video.encode()
        for packet in packets:
            packet.duration = packet.duration or round(0.1 / packet.time_base)
        file.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def blank_packets(path, indices):
    """Overwrite these video packets with zeros, as a failing memory card does."""
    data = bytearray(Path(path).read_bytes())
    with av.open(str(path)) as file:
        for index, packet in enumerate(file.demux(video=0)):
            if index in indices:
                data[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    Path(path).write_bytes(data)
    return path


def rewrite(source, path="out.mp4"):
    """Pass a video through dusknet's reader and writer."""
    with VideoReader(source) as video, VideoWriter(path, source=video) as writer:
        for frame in video:
            writer.write(frame.pixels, frame.time)
    return path


def read_times(path):
    with av.open(path) as file:
        return [frame.time for frame in file.decode(video=0)]


def find_sound(path):
    """Return the codec of the sound, and the times at which it starts and stops being loud."""
    with av.open(path) as file:
        loud = [frame for frame in file.decode(audio=0) if abs(frame.to_ndarray()).max() > 0.1]
        end = loud[-1].time + loud[-1].samples / loud[-1].sample_rate
        return file.streams.audio[0].codec_context.name, loud[0].time, end


@contextmanager
def serve(respond):
    """Call `respond(send, request)` for each connection, one at a time. Yield host:port."""

    def accept():
        with suppress(OSError):  # The listener has been shut down.
            while True:
                with listener.accept()[0] as connection, suppress(OSError):
                    respond(connection.sendall, connection.recv(4096))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            with suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)


def send_mjpeg(send, pictures, pause=0.005):
    """Answer as a network camera does."""
    send(b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=b\r\n\r\n")
    for pixels in pictures:
        Image.fromarray(pixels).save(jpeg := BytesIO(), "JPEG")
        head = b"--b\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % jpeg.tell()
        send(head + jpeg.getvalue() + b"\r\n")
        time.sleep(pause)


def _encode_tone(file, codec, seconds, layout="mono", rate=48000, start=0):
    audio = file.add_stream(codec, rate, layout=layout)
    wave = np.sin(np.arange(round(rate * seconds), dtype=np.float32) / 20) / 2
    tone = av.AudioFrame.from_ndarray(
        np.tile(wave, (audio.codec_context.channels, 1)), "fltp", layout
    )
    tone.sample_rate, tone.time_base, tone.pts = rate, Fraction(1, rate), round(start * rate)
    packets = []
    for piece in av.AudioResampler("fltp", layout, rate, 1024).resample(tone):
        packets += audio.encode(piece)
    return packets + audio.encode()
