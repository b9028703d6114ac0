"""`dusknet predict`, and through it `Model.predict`."""

import csv
import json
import shutil
import signal
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
from PIL import Image
from support.clips import draw_frame, find_red_box, write_clip

import dusknet
from dusknet.formats.predictions import JsonRecords
from dusknet.formats.video import VideoReader
from dusknet.inference.detector import Detector
from dusknet.viz.live import LiveView

PREDICT = "predict net.cfg net.weights -names obj.names"


def list_tree(folder):
    paths = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def read_frames(path="found.json"):
    return json.loads(Path(path).read_text(encoding="utf-8"))["frames"]


def read_rows(path="found.csv"):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def exact(project, monkeypatch):
    monkeypatch.setattr(Detector, "predict", find_red_box)


def test_photos_and_videos_are_drawn_by_default(project, run):
    write_clip("images/clip.mov")
    result = run(f"{PREDICT} images")
    assert result.code == 0 and len(result.out.splitlines()) == 6
    assert "6 photos and 5 frames in" in result.err
    assert list_tree("predictions") == [*(f"{n}.png.jpg" for n in range(6)), "clip.mov.mp4"]
    frames = list(VideoReader("predictions/clip.mov.mp4"))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.1, 0.2, 0.3, 0.4])
    assert np.abs(frames[0].pixels.astype(int) - draw_frame(0)).mean() > 10


def test_json_and_csv_hold_what_stream_gives_and_draw_nothing(project, run):
    sources = ["images/0.png", write_clip("clip.mp4")]
    assert run(f"{PREDICT} -json found.json -csv found.csv -classes green", *sources).code == 0
    model = dusknet.load("net.cfg", "net.weights", "obj.names")
    wanted = [found.to_dict() for found in model.stream(sources, classes="green")]
    assert read_frames() == wanted and not Path("predictions").exists()
    assert [(x["frame"], x["time"]) for x in wanted[:3]] == [(1, None), (1, 0), (2, 0.1)]
    rows, last = read_rows(), wanted[-1]["detections"][-1]
    assert len(rows) == sum(len(frame["detections"]) for frame in wanted)
    values = "clip.mp4", 5, 0.4, "green", 1, last["confidence"], *last["box"]
    assert list(rows[-1].values()) == [*map(str, values)]


def test_names_and_paths_stay_text(exact, run):
    shutil.copy("images/0.png", "=1+1, é.png")
    Path("obj.names").write_text("@red\ngreen\n")
    assert run(f"{PREDICT} -csv found.csv -json found.json", "=1+1, é.png").code == 0
    assert [(row["source"], row["name"]) for row in read_rows()] == [("'=1+1, é.png", "'@red")]
    assert read_frames()[0]["source"] == "=1+1, é.png"


def test_a_bad_file_is_passed_over(project, run):
    Path("images/2.png").write_text("no picture")
    result = run(f"{PREDICT} images missing.mp4 -json found.json")
    assert result.code == 1 and len(read_frames()) == 5
    assert all(
        x in result.err for x in ("2.png: is not", "missing.mp4: cannot", "2 of the sources")
    )


def test_a_run_that_reads_nothing_leaves_earlier_output(project, run):
    Path("found.json").write_text("[]")
    before = sorted(Path().iterdir())
    result = run(f"{PREDICT} missing.jpg -json found.json -out pictures")
    assert result.code == 1 and "missing.jpg: cannot be read" in result.err
    assert Path("found.json").read_text() == "[]" and sorted(Path().iterdir()) == before


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_stopped_run_keeps_whole_files(exact, run, monkeypatch, number, code):
    add = JsonRecords.add

    def add_and_signal(self, record):
        if record["frame"] == 3:
            signal.raise_signal(number)
        add(self, record)

    monkeypatch.setattr(JsonRecords, "add", add_and_signal)
    write_clip("clip.mp4", 20)
    assert run(f"{PREDICT} clip.mp4 -json found.json -csv found.csv -out out").code == code
    assert len(read_frames()) == len(read_rows()) == len(list(VideoReader("out/clip.mp4"))) == 3
    assert json.loads(Path("found.json").read_text())["complete"] is False


def test_sources_of_one_name_get_their_own_outputs(project, run):
    shutil.copytree("images", "more")
    assert run(f"{PREDICT} images/0.png more/0.png -out out -labels set").code == 0
    assert list_tree("out") == ["0.png.jpg", "0.png_2.jpg"]
    assert list_tree("set") == ["0.png", "0.txt", "0_2.png", "0_2.txt", "classes.txt"]


def test_a_second_run_does_not_read_the_first_ones_output(project, run):
    write_clip("images/clip.mp4", 1)
    for flags in "-out images/out -labels images/set", "-out images/out", "":
        assert run(f"{PREDICT} images -json found.json {flags}").code == 0
        assert len(read_frames()) == 7
    expanded = [*Path("images").glob("[0-9co]*")]  # These are photos, labels, the clip and `out`.
    assert run(f"{PREDICT} -json found.json -out images/out", *expanded).code == 0
    assert len(read_frames()) == 7 and not list(Path().rglob("*.bak"))
    assert run(f"{PREDICT} images/out -json found.json").code == 0 and len(read_frames()) == 7


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("images -out images", "holds some of the sources"),
        ("images/0.png -out images/0.png", "is an input too"),
        ("images -out one.jpg", "name a folder"),
        ("images/0.png -out one.mp4", "must be a folder, or a picture"),
        ("-json images/0.png images/1.png", "is not JSON"),
        ("-csv images/0.png images/1.png", "is not CSV"),
        ("images -json same -csv same", "a path of their own"),
        ("images -out list.txt", "cannot be used as a folder"),
        ("images -classes cat", "no class 'cat'"),
        ("images -line 1,2,3", "four numbers"),
        ("images -tile 640", "use -tile_size 640"),
        ("images -out found.json", "give this path to json"),
    ],
)
def test_bad_flags_lose_nothing(project, run, flags, cause):
    def read_tree():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before, result = read_tree(), run(f"{PREDICT} {flags}")
    assert result.code == 1 and cause in result.err and read_tree() == before


def test_random_weights_give_a_warning(project, run):
    assert "random" in run("predict net.cfg - images/0.png").err
    assert "random" not in run(f"{PREDICT} images/0.png").err


def test_a_users_files_in_the_output_folder_are_backed_up(project, run):
    Path("mine").mkdir()
    for name in "0.png.jpg", "clip.mp4":
        Path("mine", name).write_text("mine")
    assert run(f"{PREDICT} images/0.png -out mine", write_clip("clip.mp4")).code == 0
    assert [path.read_text() for path in Path("mine").glob("*.bak")] == ["mine"] * 2


def test_one_source_may_go_to_a_named_file(project, run):
    assert run(f"{PREDICT} -out boxed.mkv -s 1", write_clip("clip.mp4")).code == 0
    assert len(list(VideoReader("boxed.mkv"))) == 3


def test_labels_make_a_set_that_trains_and_keep_corrections(exact, run):
    shutil.copy("images/2.png", "images/train.png")
    write_clip("images/clip.mp4", 2)
    assert run(f"{PREDICT} images -labels set -out out").code == 0
    assert np.allclose(np.loadtxt("set/0.txt"), np.loadtxt("images/0.txt"), atol=0.02)
    assert Path("set/0.png").read_bytes() == Path("images/0.png").read_bytes()
    assert np.abs(np.array(Image.open("set/clip_00000001.jpg"), int) - draw_frame(0)).mean() < 4

    Path("set/0.txt").write_text(corrected := "1 0.5 0.5 0.3 0.3\n")
    files = list_tree("set")
    assert "9 of the images were labelled already" in run(f"{PREDICT} images -labels set").err
    assert list_tree("set") == files and Path("set/0.txt").read_text() == corrected

    model = dusknet.load(dusknet.train("set", model="net.cfg", epochs=1, quiet=True))
    assert model.names == ["red", "green"]
    Path("obj.names").write_text("cat\ndog\n")
    assert "names other classes" in run(f"{PREDICT} images -labels set").err


def test_a_folder_can_be_labelled_in_place(exact, run):
    Path("images/0.txt").unlink()
    before = Path("images/1.txt").read_text()
    assert run(f"{PREDICT} images -labels images").code == 0
    assert len(list_tree("images")) == 13 and Path("images/1.txt").read_text() == before


def test_a_photo_that_is_labelled_in_another_format_gets_no_predicted_labels(exact, run):
    Path("images/0.txt").rename("images/0.xml")
    assert run(f"{PREDICT} images -labels images").code == 0
    assert not Path("images/0.txt").exists()


def test_a_classifier_sorts_photos_into_folders(classifier_project, run):
    dusknet.Network.from_cfg("c.cfg").save_weights("c.weights")
    Path("labels.txt").write_text("../up\na/b\n..\n")
    line = (
        "predict c.cfg c.weights classification -names labels.txt -labels set -csv found.csv -t 2"
    )
    assert run(line).code == 0 and len(read_rows()) == 24
    files = list_tree("set")
    assert {file.partition("/")[0] for file in files} <= {"_up", "a_b", "2"}
    Path("set/moved").mkdir()
    Path("set", files[0]).rename(Path("set/moved", Path(files[0]).name))
    assert run(line).code == 0 and len(list_tree("set")) == 12


def test_a_line_is_counted(exact, run):
    write_clip("clip.mp4", 28)
    result = run(f"{PREDICT} clip.mp4 -line 40,0,40,60 -json found.json -csv found.csv -out out")
    assert result.out == "clip.mp4: red: 0 left, 1 right\n"
    assert read_frames()[-1]["crossings"] == {"red": {"left": 0, "right": 1}}
    assert {row["track_id"] for row in read_rows()} == {"1"}


def test_a_video_among_photos_does_not_reset_their_count(exact, run):
    Path("trap").mkdir()
    for number in range(28):
        Image.fromarray(draw_frame(number)).save(f"trap/{number}.png")
    write_clip("trap/25_clip.mp4", 2)
    result = run(f"{PREDICT} trap -line 40,0,40,60 -csv found.csv")
    assert result.out.splitlines()[0] == "trap: red: 0 left, 1 right"


def test_tiles_find_more_in_a_large_photo(project, run):
    Image.open("images/0.png").resize((400, 300)).save("large.png")
    counts = []
    for flags in "", "-tile_size 200":
        assert run(f"{PREDICT} large.png -json found.json {flags}").code == 0
        counts.append(len(read_frames()[0]["detections"]))
    assert counts[1] > 2 * counts[0] > 0


def test_show_serves_the_results_on_this_machine(exact, run, monkeypatch):
    publish, seen = LiveView.publish, []

    def publish_and_look(view, pixels, record):
        publish(view, pixels, record)
        with urlopen(f"{view.url}latest.json", timeout=10) as response:
            seen.append(json.load(response)["record"]["frame"])

    monkeypatch.setattr(LiveView, "publish", publish_and_look)
    result = run(f"{PREDICT} -show", write_clip("clip.mp4", 2))
    assert "http://127.0.0.1:" in result.err and seen == [1, 2] and not Path("predictions").exists()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_job_shows_progress(project, run, monkeypatch, is_terminal):
    monkeypatch.setattr("dusknet.api.progress._SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr("dusknet.api.progress._SECONDS_BETWEEN_BARS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    err = run(f"{PREDICT} images -json found.json", write_clip("clip.mp4")).err
    assert "Photo 6 of 6" in err and "clip.mp4: frame 5 of 5" in err
