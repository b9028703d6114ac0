import io
import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from support.projects import edit

import dusknet
from dusknet.metrics.detection import ConfusionMatrix

MODEL = "obj.data net.cfg net.weights"
BOX_LINE = r"(red|green): \d+%\t\(left_x: +(-?\d+)   top_y: +-?\d+   width: +\d+   height: +\d+\)"


def test_prints_boxes_from_left_to_right(project, run):
    first, *lines = run(f"detector test {MODEL} images/0.png -ext_output").out.splitlines()
    assert re.fullmatch(r"images/0.png: Predicted in \d+\.\d{6} milli-seconds.", first)
    lefts = [int(re.fullmatch(BOX_LINE, line)[2]) for line in lines]
    assert lefts == sorted(lefts) != [] and Path("predictions.jpg").exists()


def test_reads_paths_from_standard_input_past_a_bad_one(project, run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("images/0.png\r\ngone.png\n\nimages/1.png"))
    result = run(f"detector test {MODEL} -out found.json")
    assert result.code == 1 and "gone.png" in result.err
    assert result.out.startswith("Enter Image Path: images/0.png: Predicted")
    frames = json.loads(Path("found.json").read_text())
    assert [(f["frame_id"], f["filename"]) for f in frames] == [
        (1, "images/0.png"),
        (2, "images/1.png"),
    ]
    assert list(frames[0]["objects"][0]) == [
        "class_id",
        "name",
        "relative_coordinates",
        "confidence",
    ]


def test_dont_show_hides_a_class(project, run):
    shown = set(
        re.findall(r"(?m)^(\w+): ", run(f"detector test {MODEL} images/0.png -thresh .2").out)
    )
    edit(project / "obj.names", "red", "dont_show_red")
    assert (
        shown == {"red", "green"}
        and "red:" not in run(f"detector test {MODEL} images/0.png -thresh .2").out
    )


def test_save_labels_keeps_the_old_ones(project, run):
    old = Path("images/0.txt").read_text()
    for _ in range(2):
        run(f"detector test {MODEL} images/0.png -save_labels")
    assert re.fullmatch(r"([01]( \d\.\d{4}){4}\n){2,}", Path("images/0.txt").read_text())
    assert Path("images/0.txt.bak").read_text() == old


def test_detect_is_test_with_cocos_data_file(project, run):
    assert "cfg/coco.data" in run("detect net.cfg net.weights images/0.png").err
    Path("cfg").mkdir()
    shutil.copy("obj.data", "cfg/coco.data")
    lines = (
        "detect net.cfg net.weights images/0.png",
        f"detector test {MODEL} images/0.png -thresh .24",
    )
    short, long = (run(line).out.splitlines()[1:] for line in lines)
    assert short == long != []


def test_valid_writes_voc_and_coco_results(project, run):
    best = dusknet.load("net.cfg", "net.weights").detect("images/0.png", 0.001, 0.6)[0]
    box = np.clip(best.box, 0, [80, 60] * 2)
    run(f"detector valid {MODEL}")
    voc = Path(f"results/comp4_det_test_{('red', 'green')[best.class_id]}.txt").read_text()
    want = [0, best.confidence, *np.minimum(box + 1, [80, 60] * 2)]
    assert [float(word) for word in voc.split()[:6]] == pytest.approx(want, abs=1e-2)

    edit(project / "obj.data", "classes=2", "eval=coco\nresults=out")
    run(f"detector valid {MODEL} -out mine")
    entry = json.loads(Path("out/mine.json").read_text())[0]
    assert (entry["image_id"], entry["category_id"]) == (0, best.class_id + 1)
    assert entry["bbox"] == pytest.approx([*box[:2], *box[2:] - box[:2]], abs=1e-2)


def test_recall_prints_a_running_line(project, run):
    lines = run(f"detector recall {MODEL}").out.splitlines()
    assert len(lines) == 6
    assert re.fullmatch(
        r"    5 +\d     6\tRPs/Img: [\d.]+\tIOU: [\d.]+%\tRecall:[\d.]+%", lines[-1]
    )


def test_calc_anchors(project, run):
    assert "-width" in run("detector calc_anchors obj.data").err
    result = run("detector calc_anchors obj.data -num_of_clusters 2 -width 160 -height 120")
    assert "avg IoU = 100.00 %" in result.out
    assert Path("anchors.txt").read_text() == " 56, 48,  56, 48"
    assert Path("counters_per_class.txt").read_text() == "counters_per_class = 3, 3"


def test_partial_starts_a_training_run(project, run):
    run("detector train obj.data net.cfg")
    assert run("partial net.cfg backup/net_final.weights net.conv.2 2").code == 0
    whole, part = (Path(name).read_bytes() for name in ("backup/net_final.weights", "net.conv.2"))
    assert part == whole[:12] + bytes(8) + whole[20 : 20 + 4 * (4 * 8 + 8 * 27)]
    assert " 1: " in run("detector train obj.data net.cfg net.conv.2").out
    assert "only the first 2" in run("partial net.cfg net.conv.2 more 3").err
    assert "would be lost" in run("partial net.cfg net.weights net.weights 2").err


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-8-sig", "cp1252"])
def test_standard_input_in_any_encoding(project, run, monkeypatch, encoding):
    name = "images/caf\xe9.png"
    Path("images/0.png").rename(os.fsdecode(name.encode(encoding)) if "cp" in encoding else name)
    Path("paths.txt").write_bytes(f"{name}\r\nimages/1.png\r\n".encode(encoding))
    with Path("paths.txt").open() as paths:
        monkeypatch.setattr("sys.stdin", paths)
        result = run(f"detector test {MODEL}")
    assert result.code == 0 and result.out.count("Predicted") == 2


def test_map_says_when_it_scores_the_training_images(project, run):
    edit(project / "obj.data", "valid=list.txt", "")
    assert "the training images are scored" in run(f"detector map {MODEL}").err


def test_hier_is_refused_only_where_it_would_change_the_result(project, run):
    assert run(f"detector test {MODEL} images/0.png -hier 0.3")[::2] == (0, "")
    Path("two.tree").write_text("red -1\ngreen 0\n")
    edit(project / "net.cfg", "[yolo]", "[region]\ntree=two.tree")
    assert run(f"detector test {MODEL} images/0.png -hier 0.5").code == 0
    result = run(f"detector test {MODEL} images/0.png -hier 0.3")
    assert result.code == 1 and "only with hier=0.5" in result.err


def test_coco_and_the_confusion_matrix_excuse_difficult_objects(project, run, monkeypatch):
    run(f"detector test {MODEL} images/0.png -thresh 0.005 -save_labels")
    Path("images/0.txt").rename("hard.txt")
    Path("images/0.txt").write_text("0 0.5 0.5 0.01 0.01\n")
    Path("list.txt").write_text("images/0.png")
    Path("difficult.txt").write_text("hard.png")
    edit(project / "obj.data", "classes=2", "difficult=difficult.txt")
    counts = []
    monkeypatch.setattr(ConfusionMatrix, "add", lambda _, boxes, truth: counts.append(len(boxes)))
    result = run(f"detector map {MODEL} -plots")
    assert f"detections_count = {counts[0]}," in result.out
