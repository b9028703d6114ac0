"""Video as devices save it is read as a player shows it."""

import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from support.video import (
    QUARTERS,
    blank_packets,
    film,
    make_greys,
    make_quarters,
    sample_quarters,
)

from dusknet.errors import DusknetError
from dusknet.formats.video import VideoReader, is_video

BT709, BT601, BT2020, FULL_RANGE, HLG, PQ = 1, 6, 9, 2, 18, 16
B_FRAMES = {"bf": "2", "b_strategy": "0"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path):
    return list(VideoReader(path))


def check_greys(frames):
    """Check that each frame has the number and the time of the picture that it shows."""
    numbers = [frame.number for frame in frames]
    assert [round(frame.pixels.mean() / 5) for frame in frames] == numbers
    assert [10 * frame.time + 1 for frame in frames] == pytest.approx(numbers, abs=0.01)
    return numbers


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("2024-05-01T12:30:00.mp4", {}),
        ("100%d ż.MOV", {"options": B_FRAMES, "sound": ("aac", 1.2)}),
        ("a.mkv", {"options": B_FRAMES, "sound": ("aac", 3)}),
        ("a.avi", {"options": B_FRAMES}),
        ("a.avi", {"codec": "mpeg4", "qmax": 2, "sound": ("pcm_s16le", 1.2)}),
        ("a.ts", {"options": B_FRAMES, "sound": ("ac3", 1.2)}),
        ("a.flv", {"options": B_FRAMES}),
        ("a.mpg", {"codec": "mpeg2video"}),
        ("a.webm", {"codec": "libvpx-vp9", "sound": ("libopus", 1.2)}),
        ("ten_bit.mp4", {"codec": "libx265", "pix_fmt": "yuv420p10le"}),
        ("no_timestamps.h264", {"options": B_FRAMES}),
        ("rgb.mov", {"codec": "qtrle", "pix_fmt": "rgb24"}),
    ],
)
def test_a_whole_file_gives_every_frame_and_no_warning(name, settings, caplog):
    assert is_video(film(name, make_greys(12), **settings))
    with VideoReader(name) as video:
        assert not video.live and video.fps == pytest.approx(10)
        assert check_greys(list(video)) == [*range(1, 13)]
    assert not caplog.text


def test_a_trimmed_clip_hides_the_frames_before_its_start(caplog):
    times = [number / 10 for number in range(-6, 10)]
    with VideoReader(film("a.mp4", make_greys(6) + make_greys(10), times)) as video:
        assert len(check_greys(list(video))) == video.frame_count == 10
    assert not caplog.text


def test_an_animated_gif_is_a_video_whose_frames_can_be_drawn_on():
    first, *rest = map(Image.fromarray, make_greys(3))
    first.save("still.gif")
    first.save("a.gif", save_all=True, append_images=rest, duration=[100, 500, 100])
    assert is_video("a.gif") and not any(map(is_video, ["still.gif", "gone.gif", "a.jpg"]))
    frames = read("a.gif")
    frames[0].pixels[:] = 0
    assert [(f.time, f.pixels.mean()) for f in frames] == [(0, 0), (0.1, 10), (0.6, 15)]


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_frames_are_upright_with_square_pixels(degrees, mirror):
    film("a.mp4", [make_quarters(48)] * 2, turn=(degrees, mirror), sample_aspect_ratio=Fraction(2))
    turned = np.rot90(make_quarters(), degrees // 90)[:, :: -1 if mirror else 1]
    for frame in read("a.mp4"):
        assert frame.pixels.shape == turned.shape
        assert frame.pixels.flags.c_contiguous and frame.pixels.flags.writeable
        assert abs(sample_quarters(frame.pixels) - sample_quarters(turned)).max() < 6


@pytest.mark.parametrize(
    "settings",
    [
        {"colorspace": BT709},
        {"colorspace": BT709, "color_range": FULL_RANGE, "turn": (360, False)},
        {"colorspace": BT601, "pix_fmt": "yuv422p"},
        {"colorspace": BT2020, "codec": "libx265", "pix_fmt": "yuv420p10le"},
        {"codec": "mjpeg", "pix_fmt": "yuvj420p", "color_range": FULL_RANGE},
    ],
)
def test_colours_follow_the_tags(settings):
    # With fewer than three pictures, x265 can give decoding times that the muxer refuses.
    frame = read(film("a.mov", [make_quarters()] * 3, **settings))[0]
    assert abs(sample_quarters(frame.pixels) - QUARTERS).max() < 6


@pytest.mark.parametrize(("curve", "levels"), [(PQ, [104, 148, 192]), (HLG, [108, 191, 255])])
def test_hdr_is_tone_mapped(curve, levels):
    """The levels are 18 % grey, white paper and a highlight of 1,000 nits."""
    pictures = [np.full((64, 96, 3), level, np.uint8) for level in levels]
    tags = {"colorspace": BT2020, "color_primaries": BT2020, "color_trc": curve}
    frames = read(film("a.mov", pictures, pix_fmt="yuv420p10le", **tags))
    grey, white, highlight = (frame.pixels.mean() for frame in frames)
    assert abs(grey - 255 * 0.18 ** (1 / 2.4)) < 8 and 225 < white < highlight - 10


def test_a_colour_space_that_ffmpeg_lacks_is_reported():
    with pytest.raises(DusknetError, match="frame 1 cannot be converted to RGB"):
        read(film("a.mkv", make_greys(1), options={"x264-params": "colormatrix=YCgCo"}))


def test_interlaced_video_is_not_combed():
    pictures = np.zeros((6, 64, 96, 3), np.uint8)
    for number, picture in enumerate(pictures):  # A bar moves 8 pixels from field to field.
        for field in 0, 1:
            picture[field::2, 16 * number + 8 * field :][:, :8] = 255
    frames = read(film("a.ts", pictures, options={"flags": "+ildct+ilme"}))
    assert [frame.time for frame in frames] == pytest.approx(np.arange(6) / 10)
    for frame in frames[1:-1]:
        assert abs(np.diff(frame.pixels[8:-8].astype(int), axis=0)).mean() < 3


def test_joined_recordings_change_size_and_restart_their_clock(caplog):
    parts = [film(f"{w}.ts", [make_quarters(w, 64)] * 8) for w in (96, 48)]
    Path("a.ts").write_bytes(b"".join(Path(part).read_bytes() for part in parts))
    frames = read("a.ts")
    assert [frame.pixels.shape[1] for frame in frames] == [96] * 8 + [48] * 8
    assert [frame.time for frame in frames] == pytest.approx(np.arange(16) / 10)
    assert not caplog.text


@pytest.mark.parametrize("threads", [1, 3, 16])
@pytest.mark.parametrize("options", [{}, B_FRAMES])
@pytest.mark.parametrize("damaged", [14, 28, 38])
def test_a_damaged_frame_leaves_a_gap_in_the_numbers(damaged, options, threads, caplog):
    blank_packets(film("a.mp4", make_greys(42), options=options), [damaged])
    with VideoReader("a.mp4") as video:
        video.decoder.stream.codec_context.thread_count = threads
        frames = list(video)
    assert [10 * frame.time + 1 for frame in frames] == pytest.approx([f.number for f in frames])
    assert check_greys(frames[-2:]) == [41, 42] and len(frames) >= 39
    assert caplog.messages[0].startswith(f"a.mp4: {42 - len(frames)} of its frames are damaged")


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.flv"])
def test_a_truncated_file_gives_its_frames_and_a_warning(name, caplog):
    noise = np.random.default_rng(0).integers(256, size=(20, 64, 96, 3), dtype=np.uint8)
    data = Path(film(name, noise)).read_bytes()
    Path(name).write_bytes(data[: len(data) // 2])
    count = len(read(name))
    assert 7 <= count <= 10 and f"{name}: ends after {count} of its 20 frames" in caplog.text


def test_what_holds_no_video_is_refused():
    Path("empty.mp4").touch()
    Path("notes.txt").write_text("words\n" * 999)
    Path("unfinished.mp4").write_bytes(Path(film("a.mp4", make_greys(9))).read_bytes()[:900])
    with av.open("sound.m4a", "w") as file:
        tone = av.AudioFrame.from_ndarray(np.zeros((2, 4096), np.float32), "fltp")
        tone.sample_rate, audio = 48000, file.add_stream("aac")
        file.mux(audio.encode(tone) + audio.encode())
    for name in "empty.mp4", "notes.txt", "unfinished.mp4", "sound.m4a", ".":
        with pytest.raises(DusknetError, match=f"^{name}: cannot be opened as a video"):
            VideoReader(name)
    with pytest.raises(DusknetError, match="has no frame that can be decoded"):
        read(blank_packets("a.mp4", range(9)))


def test_pyav_loads_on_first_use():
    code = "import sys, dusknet.formats.video; sys.exit('av' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_metadata_need_not_be_utf_8():
    film("a.mp4", make_greys(3))
    data = Path("a.mp4").read_bytes()
    assert b"VideoHandler" in data
    Path("a.mp4").write_bytes(data.replace(b"VideoHandler", "Caméra vidéo".encode("latin-1")))
    assert check_greys(read("a.mp4")) == [1, 2, 3]
