import json
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dusknet.data.prefetch import BackgroundWorker, read_ahead
from dusknet.formats.boxes import Boxes
from dusknet.formats.images import read_image, write_image
from dusknet.formats.video import VideoReader, VideoWriter
from dusknet.metrics.coco import CocoAccumulator
from dusknet.metrics.detection import ConfusionMatrix, MapOptions

MODEL = "obj.data net.cfg net.weights"


@pytest.fixture
def video(project):
    with VideoWriter("in.avi", fps=10) as writer:
        for number in range(70):
            writer.write(read_image(f"images/{number % 6}.png"))
    return "in.avi"


def make_boxes(*rows):
    """Each row is a box, its score and its class."""
    rows = np.array(rows, np.float32)
    return Boxes(rows[:, :4], rows[:, 4], rows[:, 5].astype(int), np.arange(len(rows)), (100, 100))


def test_demo_finds_what_test_finds(video, run, device):
    flags = f"-thresh 0.26 -device {device} -precision fp32"
    result = run(
        f"detector demo {MODEL} {video} -out_filename o.mp4 -json_file_output o.json {flags}"
    )
    frames = json.loads(Path("o.json").read_text())
    assert [frame["frame_id"] for frame in frames] == list(range(1, 71))
    assert len(list(VideoReader("o.mp4"))) == result.out.count("Objects:") == 70
    write_image("last.png", Image.fromarray(list(VideoReader(video))[-1].pixels))
    run(f"detector test {MODEL} last.png -out t.json {flags}")
    got, want = (
        [each["confidence"] for each in frame["objects"]]
        for frame in (frames[-1], *json.loads(Path("t.json").read_text()))
    )
    assert got == pytest.approx(want, abs=1e-4) and got


def test_demo_skips_frames_and_saves_them(video, run):
    assert (
        run(f"detector demo {MODEL} {video} -s 29 -prefix f -dontdraw_bbox -thresh 0.1").code == 0
    )
    assert sorted(map(str, Path().glob("f_*"))) == [f"f_{n:08}.jpg" for n in (1, 31, 61)]
    assert abs(read_image("f_00000001.jpg") - read_image("images/0.png").astype(int)).mean() < 4


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("in.avi -out_filename in.avi", "would be lost"),
        ("in.avi -out_filename nowhere/o.avi", "cannot be written: no such file"),
        ("in.avi -out_filename o.txt", "cannot be written as a video"),
        ("in.avi -out_filename images", "it is a folder"),
        ("net.cfg", "cannot be opened as a video"),
    ],
)
def test_demo_refusals(video, run, rest, cause):
    result = run(f"detector demo {MODEL} {rest}")
    assert result.code == 1 and cause in result.err


def test_reading_and_writing_go_on_while_the_caller_works():
    read, written = threading.Event(), threading.Event()

    def groups():
        yield [1]
        read.set()
        yield [2]

    with BackgroundWorker(1) as worker:
        for _ in read_ahead(groups()):
            worker.submit(written.set)
            assert read.wait(30) and written.wait(30)


def test_a_folder_gets_a_picture_for_each_image(project, run):
    Path("images/.DS_Store").touch()
    assert run(f"detector test {MODEL} images -out all.json").code == 0
    assert (
        len(json.loads(Path("all.json").read_text()))
        == len(list(Path("predictions").iterdir()))
        == 6
    )


def test_coco_averages_over_ten_overlaps():
    accumulator = CocoAccumulator(1)
    accumulator.add(
        make_boxes([0.5, 0.5, 0.4, 0.288, 0.9, 0]), np.array([[0.5, 0.5, 0.4, 0.4, 0]])
    )  # IoU 0.72
    summary = accumulator.report().summarize()
    assert re.findall(r"\] = ([\d.]+)", summary)[:3] == ["0.500", "1.000", "0.000"]


def test_confusion():
    a, b, c, elsewhere = ([x, 0.5, 0.1, 0.1] for x in (0.1, 0.3, 0.5, 0.9))
    confusion = ConfusionMatrix(2, MapOptions())
    truth = np.array([[*a, 0], [*b, 0], [*c, 1]], np.float32)
    confusion.add(make_boxes([*a, 0.9, 0], [*b, 0.8, 1], [*elsewhere, 0.7, 1], [*c, 0.1, 1]), truth)
    assert confusion.counts.tolist() == [[1, 1, 0], [0, 0, 1], [0, 1, 0]]


def test_names_stay_text(project, run):
    Path("obj.names").write_text('$\\frac{ [/red] "x"\n../\x1b[2Jup\n')
    result = run(f"detector map {MODEL} -coco -plots")
    assert result.code == 0 and "\x1b" not in result.out and "IoU=0.50:0.95" in result.out
    assert Image.open("precision_recall.png") and Image.open("confusion.png")
    assert run(f"detector valid {MODEL}").code == 0 and len(list(Path("results").iterdir())) == 2
    run(f"detector test {MODEL} images/0.png -thresh 0.1 -out o.json")
    assert '$\\frac{ [/red] "x"' in {
        o["name"] for o in json.loads(Path("o.json").read_text())[0]["objects"]
    }
