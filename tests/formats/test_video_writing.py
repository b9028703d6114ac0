"""Written video plays in browsers, with its source's timing and sound."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from support.video import (
    QUARTERS,
    film,
    find_sound,
    make_greys,
    make_quarters,
    read_times,
    rewrite,
    sample_quarters,
)

from dusknet.errors import DusknetError
from dusknet.formats.video import VideoReader, VideoWriter

OUTPUTS = "out.mp4", "out.MOV", "out.mkv", "out.avi"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(pictures, path="out.mp4", **options):
    with VideoWriter(path, **options) as writer:
        for pixels in pictures:
            writer.write(pixels)
    return path


def decode(path):
    with av.open(path) as file:
        return [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]


@pytest.mark.parametrize("path", OUTPUTS)
def test_the_output_is_h264_in_the_right_colours(path):
    with av.open(write([make_quarters()] * 3, path)) as file:
        codec = file.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    assert [abs(sample_quarters(each) - QUARTERS).max() < 6 for each in decode(path)] == [True] * 3
    assert [*Path().iterdir()] == [Path(path)]


def test_a_browser_plays_it(browser_page):
    source = film("a.mkv", [make_quarters()] * 10, sound=("pcm_s16le", 1))
    Path("page.html").write_text(f'<video src="{rewrite(source)}" muted></video>')
    browser_page.goto(Path("page.html").absolute().as_uri())
    played = browser_page.locator("video").evaluate(
        """async (video) => {
            await video.play();
            await new Promise((resolve) => (video.onended = resolve));
            return [video.videoWidth, video.duration, Math.sign(video.webkitAudioDecodedByteCount)];
        }"""
    )
    assert played == pytest.approx([96, 1, 1], abs=0.05)


@pytest.mark.parametrize("fps", [1 / 3600, 0.4, 24000 / 1001, 12.3456789, 240, 10_000])
def test_any_frame_rate(fps):
    with av.open(write(make_greys(5), fps=fps)) as file:
        assert file.duration / 1e6 == pytest.approx(5 / fps, abs=1e-3)
    assert read_times("out.mp4") == pytest.approx(np.arange(5) / fps, rel=1e-5)


@pytest.mark.parametrize("path", OUTPUTS)
def test_a_variable_frame_rate_is_kept(path):
    times = [n / 30 for n in range(15)] + [0.5 + n / 5 for n in range(10)]
    rewrite(film("a.mp4", make_greys(25), times), path)
    assert [frame.time for frame in VideoReader(path)] == pytest.approx(times, abs=0.002)


@pytest.mark.parametrize("size", [(1, 1), (97, 64), (96, 65), (2, 301)])
def test_an_odd_size_gains_a_row_or_column(size):
    (pixels,) = decode(write([np.full((*size[::-1], 3), 200, np.uint8)]))
    assert pixels.shape[1::-1] == tuple(side + side % 2 for side in size)
    assert abs(pixels.astype(int) - 200).max() < 4


def test_a_frame_of_another_size_is_letterboxed():
    pixels = decode(write([make_quarters()] * 9 + [make_quarters(24, 32)] * 9))[-1]
    assert pixels[:, :20].max() < 20 and abs(sample_quarters(pixels[:, 24:72]) - QUARTERS).max() < 9


def test_a_turned_video_with_wide_pixels_plays_as_its_source_does():
    film("a.mp4", [make_quarters(48)], turn=(90, False), sample_aspect_ratio=Fraction(2))
    with av.open(rewrite("a.mp4")) as file:
        frame = next(file.decode(video=0))
        assert (frame.width, frame.height, frame.rotation) == (64, 96, 0)
        assert (file.streams.video[0].sample_aspect_ratio or 1) == 1


@pytest.mark.parametrize("path", ["out.mp4", "out.mkv", "out.avi"])
@pytest.mark.parametrize(
    ("name", "sound"),
    [
        ("a.mp4", ("aac", 1)),
        ("a.mp4", ("aac", 2.5, "stereo", 44100)),
        ("a.ts", ("aac", 1)),
        ("a.ts", ("ac3", 1, "5.1(side)")),
        ("a.mkv", ("libopus", 1)),
        ("a.mov", ("pcm_mulaw", 2, "mono", 8000)),
        ("a.avi", ("pcm_s16le", 1, "stereo", 22050)),
    ],
)
def test_the_sound_is_kept_as_aac(name, sound, path):
    codec, *span = find_sound(rewrite(film(name, make_greys(10), sound=sound), path))
    assert codec == "aac" and span == pytest.approx([0, sound[1]], abs=0.11)
    assert [frame.time for frame in VideoReader(path)] == pytest.approx(np.arange(10) / 10)


@pytest.mark.parametrize("codec", ["aac", "flac"])
@pytest.mark.parametrize(("picture_start", "sound_start"), [(0, 0.6), (0.6, 0), (5, 5)])
def test_sound_and_picture_stay_in_step(codec, picture_start, sound_start):
    times = [picture_start + number / 10 for number in range(10)]
    rewrite(film("a.mkv", make_greys(10), times, sound=(codec, 1, "mono", 48000, sound_start)))
    lag = find_sound("out.mp4")[1] - read_times("out.mp4")[0]
    assert lag == pytest.approx(sound_start - picture_start, abs=0.03)


def test_ctrl_c_keeps_a_video_whose_sound_ends_with_it():
    with (
        pytest.raises(KeyboardInterrupt),
        VideoReader(film("a.mp4", make_greys(30), sound=("aac", 3))) as video,
        VideoWriter("out.mp4", source=video) as writer,
    ):
        for frame in video:
            writer.write(frame.pixels, frame.time)
            if frame.number == 12:
                raise KeyboardInterrupt
    assert len(decode("out.mp4")) == 12 and find_sound("out.mp4")[2] == pytest.approx(1.2, abs=0.05)


def test_the_caller_may_reuse_its_array():
    pixels = np.zeros((64, 96, 3), np.uint8)
    with VideoWriter("out.mp4") as writer:
        for number in range(40):
            pixels[:] = 6 * number
            writer.write(pixels[:, ::-1], time=0)
    assert [round(each.mean() / 6) for each in decode("out.mp4")] == [*range(40)]


@pytest.mark.parametrize(
    ("pixels", "time", "cause"),
    [
        (np.zeros((8, 8), np.uint8), 0, "must be uint8 of shape"),
        (np.zeros((8, 8, 3)), 0, "not float64"),
        (np.zeros((8, 8, 3), np.uint8), float("nan"), "time must be"),
        (np.zeros((2, 20_000, 3), np.uint8), 0, "16384"),
    ],
)
def test_a_bad_frame_is_refused_and_leaves_no_file(pixels, time, cause):
    with pytest.raises(DusknetError, match=cause), VideoWriter("out.mp4") as writer:
        writer.write(pixels, time)
    assert not [*Path().iterdir()]


def test_the_writer_takes_any_pil_image_and_can_be_closed_without_a_with_block():
    writer = VideoWriter("out.mp4", 5)
    for mode in "RGBA", "P", "L":
        writer.write(Image.new("RGB", (32, 32), (102, 102, 102)).convert(mode))
    writer.close()
    writer.close()
    with pytest.raises(DusknetError, match="is closed"):
        writer.write(make_quarters())
    assert read_times("out.mp4") == pytest.approx([0, 0.2, 0.4])
    assert [frame.mean() for frame in decode("out.mp4")] == pytest.approx([102] * 3, abs=3)
