"""No command loses an input, an earlier result, or the work that it has done so far."""

import io
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.projects import cfg_text, edit
from support.runs import spawn
from support.video import blank_packets, film, make_greys

from dusknet import Network
from dusknet.formats.video import VideoReader, VideoWriter

MODEL = "obj.data net.cfg net.weights"
TEST, DEMO = f"detector test {MODEL}", f"detector demo {MODEL}"


@pytest.fixture
def with_stdin(run, monkeypatch):
    def run_with(line, *paths):
        Path("paths.txt").write_text("".join(f"{path}\n" for path in paths))
        with Path("paths.txt").open() as file:
            monkeypatch.setattr("sys.stdin", file)
            return run(line)

    return run_with


@pytest.fixture
def video(project):
    noise = np.random.default_rng(0).integers(256, size=(70, 64, 64, 3), dtype=np.uint8)
    with VideoWriter("in.avi", fps=10) as writer:
        for frame in noise:
            writer.write(frame)
    return "in.avi"


def count_frames(path):
    return len(list(VideoReader(path)))


@pytest.mark.parametrize(
    ("line", "victim"),
    [
        (f"{TEST} dog.jpg -dialect pjreddie -out dog", "dog.jpg"),
        (f"{TEST} -dialect pjreddie -out dog", "dog.jpg"),
        (f"{TEST} predictions.jpg", "predictions.jpg"),
        (f"{TEST} dog.jpg -out classes.txt", "classes.txt"),
        (f"{TEST} -out paths.txt", "paths.txt"),
        (f"{TEST} dog.jpg -out paths.txt", "paths.txt"),
        (f"{TEST} images/0.png -out images/0.txt", "images/0.txt"),
        (f"{TEST} dog.jpg -out images/2.png", "images/2.png"),
        (f"{TEST} dog.jpg -out other.conv.2", "other.conv.2"),
        (f"{DEMO} in.avi -json_file_output classes.txt", "classes.txt"),
        ("partial net.cfg net.weights other.weights 2", "other.weights"),
        ("partial net.cfg net.weights other.conv.2 2", "other.conv.2"),
        ("reset net.cfg net.weights other.weights", "other.weights"),
        ("export net.cfg net.weights other.weights", "other.weights"),
    ],
)
def test_an_output_replaces_no_input_and_no_weights(video, with_stdin, line, victim):
    Path("obj.names").rename("classes.txt")
    edit(Path("obj.data"), "obj.names", "classes.txt")
    for photo in "dog.jpg", "predictions.jpg":
        Image.open("images/0.png").save(photo)
    for weights in "other.weights", "other.conv.2":
        Network.from_cfg("net.cfg").save_weights(weights)
    Path("paths.txt").write_text("images/1.png\ndog.jpg\n")
    before = Path(victim).read_bytes()
    result = with_stdin(line, "images/1.png", "dog.jpg")
    assert result.code == 1 and victim in result.err
    assert Path(victim).read_bytes() == before and not [*Path().glob(".*.part")]


@pytest.mark.parametrize(("source", "out"), [("images/0.png", "mine/0.png"), ("images", "mine")])
def test_a_picture_does_not_destroy_a_photo(project, run, source, out):
    Path("mine").mkdir()
    Image.open("images/1.png").save(photo := Path("mine/0.png.jpg"))
    before = photo.read_bytes()
    for _ in range(2):
        assert run(f"{TEST} {source} -dialect pjreddie -out {out}").code == 0
    assert [path.read_bytes() for path in Path("mine").glob("*.bak")] == [before]


def test_a_command_may_be_repeated(project, run, with_stdin):
    for _ in range(2):
        assert run("partial net.cfg net.weights net.conv.2 2").code == 0
        assert run(f"{TEST} images/0.png -out result.txt").code == 0
        assert with_stdin(f"{TEST} -dialect pjreddie -out mine", "images/0.png").code == 0
        assert with_stdin(TEST, "predictions.jpg", "images/0.png", "predictions.jpg").code == 0


def test_a_replaced_file_stays_private(video, run):
    outputs = [Path(name) for name in ("o.json", "o.avi", "backup/net_last.weights")]
    for _ in range(2):
        assert run(f"{DEMO} {video} -json_file_output o.json -out_filename o.avi").code == 0
        assert run("detector train obj.data net.cfg").code == 0
        modes = [path.stat().st_mode & 0o777 for path in outputs]
        for path in outputs:
            path.chmod(0o600)
    assert modes == [0o600] * 3


def test_a_read_only_file_is_not_replaced(project, run, monkeypatch):
    Path("o.json").write_text("[]")
    monkeypatch.setattr(os, "access", lambda path, _: Path(path).name != "o.json")  # Even for root.
    assert "o.json: is read-only" in run(f"{TEST} images/0.png -out o.json").err
    assert Path("o.json").read_text() == "[]"


def test_save_labels_keeps_every_earlier_version(project, run):
    versions = {Path("images/0.txt").read_text(), "1 0.5 0.5 0.25 0.25\n", "0 0.1 0.1 0.1 0.1\n"}
    for text in versions:
        Path("images/0.txt").write_text(text)
        assert run(f"{TEST} images/0.png -save_labels").code == 0
    assert {path.read_text() for path in Path("images").glob("0.txt*.bak")} == versions


def test_saved_labels_are_valid_and_leave_out_hidden_classes(project, run):
    edit(project / "net.cfg", "10,10, 24,16", "90,90, 24,16")
    edit(project / "obj.names", "red", "dont_show_red")
    assert run(f"{TEST} images -save_labels -thresh 0.1").code == 0
    assert {line[0] for line in Path("images/0.txt").read_text().splitlines()} == {"1"}
    result = run(f"detector map {MODEL}")
    assert (result.code, result.err) == (0, "")


def test_two_images_do_not_share_saved_labels(project, run):
    Image.open("images/1.png").save("images/0.jpg")
    assert "labels of both images/0.jpg and images/0.png" in run(f"{TEST} images -save_labels").err


def test_each_image_of_a_folder_gets_its_own_picture(project, run):
    Image.open("images/1.png").save("images/0.png.jpg")
    assert run(f"{TEST} images").code == 0 and len([*Path("predictions").iterdir()]) == 7


@pytest.mark.parametrize("command", ["lsd test", "super test"])
def test_a_generator_keeps_every_picture(project, run, with_stdin, command):
    net = "[net] width=8 height=8 channels=3", "[convolutional] filters=3"
    Path("g.cfg").write_text(cfg_text(*net))
    assert run(f"{command} g.cfg - images").code == 0 and len([*Path("out").iterdir()]) == 6
    assert with_stdin(f"{command} g.cfg -out piped", "images/0.png", "images/1.png").code == 0
    assert Path("piped.jpg").read_bytes() == Path("piped/1.png.jpg").read_bytes()
    assert Path("piped/0.png.jpg").exists()


def test_valid_tells_apart_images_and_classes_of_like_names(project, run):
    for day, image in ("monday", "images/0.png"), ("friday", "images/1.png"):
        Path(day).mkdir()
        shutil.copy(image, f"{day}/7.png")
    Path("list.txt").write_text("monday/7.png\nfriday/7.png\nimages/2.png\n")
    Path("obj.names").write_text("a/b\na:b\n")
    assert run(f"detector valid {MODEL}").code == 0
    files = [path.read_text().splitlines() for path in Path("results").iterdir()]
    ids = [{line.split()[0] for line in lines} for lines in files]
    assert ids == [{"monday/7.png", "friday/7.png", "2"}] * 2

    edit(project / "obj.data", "classes=2", "eval=coco")
    result = run(f"detector valid {MODEL}")
    assert result.code == 1 and "friday/7.png: has the same id, 7, as monday/7.png" in result.err


@pytest.mark.parametrize("own", [True, False])
def test_only_cocos_classes_get_cocos_ids(project, run, own):
    names = [f"class{number}" for number in range(80)]
    if not own:
        names[0], names[22], names[79] = "person", "zebra", "toothbrush"
    Path("obj.names").write_text("\n".join(names))
    edit(project / "obj.data", "classes=2", "eval=coco")
    edit(project / "net.cfg", "classes=2", "classes=80")
    edit(project / "net.cfg", "filters=14", "filters=170")
    Path("list.txt").write_text("images/0.png")
    assert run("detector valid obj.data net.cfg").code == 0
    ids = {
        each["category_id"] for each in json.loads(Path("results/coco_results.json").read_text())
    }
    assert (len(ids), max(ids)) == (80, 80 if own else 90)


@pytest.mark.parametrize("output", ["o.avi", "o.mp4"])
@pytest.mark.parametrize("bytes_short", [10, 20_000])
def test_a_full_disk_replaces_no_video(video, run, output, bytes_short):
    line = f"{DEMO} {video} -out_filename {output} -thresh 1"
    assert run(line).code == 0
    good, limits = Path(output).read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(good) - bytes_short, limits[1]))
    try:
        result = run(line)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.code == 1 and f"{output}: cannot be written" in result.err
    assert Path(output).read_bytes() == good


def test_an_error_replaces_no_whole_video_with_a_part(video, run):
    assert run(f"{DEMO} {video} -out_filename o.avi").code == 0
    Path("f_00000009.jpg").mkdir()
    assert run(f"{DEMO} {video} -out_filename o.avi -prefix f").code == 1
    assert count_frames("o.avi") == 70 and count_frames("o.partial.avi") >= 9


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_keeps_the_video_and_the_json(video, number):
    outputs = "-out_filename o.mp4 -json_file_output o.json"
    with spawn(f"{DEMO} {video} {outputs} -thresh 0 -ext_output") as process:
        process.stdout.readline()  # The rest fills the pipe, so the command cannot finish yet.
        process.send_signal(number)
        process.communicate()
    assert process.returncode == 128 + number
    assert count_frames("o.mp4") == len(json.loads(Path("o.json").read_text())) > 0


def test_a_signal_keeps_the_json_of_a_command_that_waits_for_paths(project):
    words = [sys.executable, "-m", "dusknet", *TEST.split(), "-out", "o.json", "-thresh", "1"]
    with subprocess.Popen(
        words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:
        process.stdin.write(b"images/0.png\n")
        process.stdout.readline()
        process.stdout.read(1)  # The next prompt.
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    assert len(json.loads(Path("o.json").read_text())) == 1


def test_demo_goes_on_past_a_damaged_frame(project, run):
    blank_packets(film("in.avi", make_greys(6), codec="mjpeg", pix_fmt="yuvj420p"), [2])
    result = run(f"{DEMO} in.avi -json_file_output o.json")
    assert result.code == 0 and "1 of its frames are damaged" in result.err
    assert [each["frame_id"] for each in json.loads(Path("o.json").read_text())] == [1, 2, 4, 5, 6]


@pytest.mark.parametrize("line", [f"{TEST} images/0.png", "detector train obj.data net.cfg"])
def test_a_closed_standard_output_is_no_error(project, run, monkeypatch, line):
    monkeypatch.setattr("sys.stdout", None)
    result = run(line)
    assert (result.code, result.err) == (0, "")


def test_windows_running_out_of_memory_is_reported(project, run, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes.")

    monkeypatch.setattr("dusknet.inference.detector.select_boxes", fail)
    assert "error: out of memory" in run(f"{TEST} images/0.png -nogpu").err


def test_windows_may_hold_a_file_open_for_a_moment(project, run, monkeypatch):
    assert run(f"{TEST} images/0.png").code == 0
    replace, attempts = Path.replace, count()

    def replace_at_second_attempt(draft, target):
        if next(attempts) == 0:
            raise PermissionError(13, "Access is denied")
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", replace_at_second_attempt)
    monkeypatch.setattr("sys.platform", "win32")
    assert run("detector calc_anchors obj.data -width 64 -height 32").code == 0


def test_windows_writes_any_name_to_a_pipe(project, run, monkeypatch):
    Path("obj.names").write_text("猫\n犬\n", "utf-8")
    monkeypatch.setattr("sys.stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    run(f"detector map {MODEL}")  # Libraries must not see the fake platform as they are imported.
    monkeypatch.setattr("sys.platform", "win32")
    run(f"detector map {MODEL}")
    assert "name = 猫" in pipe.buffer.getvalue().decode()
