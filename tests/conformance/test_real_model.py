"""Trained models on real photos, compared with what Darknet printed."""

import io
import json
import re
from pathlib import Path

import pytest

MODEL = "coco/coco.data models/yolo-fastest-1.1.cfg models/yolo-fastest-1.1.weights"
THRESH = 0.25


@pytest.fixture
def expected(reference_data, tmp_path, monkeypatch):
    for folder in "coco", "models", "photos":
        (tmp_path / folder).symlink_to(reference_data / "data" / folder)
    monkeypatch.chdir(tmp_path)
    return reference_data / "data/expected/yolo-fastest-1.1"


@pytest.mark.parametrize(
    ("flags", "recording"),
    [
        ("", "points0"),
        ("-points 11", "points11"),
        ("-points 101", "points101"),
        ("-iou_thresh 0.75", "iou75"),
    ],
)
def test_map(expected, run, device, flags, recording):
    text = (expected / f"map-{recording}.stdout.txt").read_text()
    want = float(re.search(r"\) = ([\d.]+), or", text)[1])
    assert run(f"detector map {MODEL} {flags} -device {device}").map == pytest.approx(
        want, abs=5e-3
    )


def test_map_obeys_the_cfgs_letter_box(expected, run, device):
    _, cfg, _ = MODEL.split()
    Path("boxed.cfg").write_text(Path(cfg).read_text().replace("[net]", "[net]\nletter_box=1"))
    result = run(f"detector map {MODEL.replace(cfg, 'boxed.cfg')} -device {device}")
    assert result.map == pytest.approx(0.207085, abs=5e-3)


def unmatched(objects, others, score_limit, box_limit):
    """Return the objects that score well above the threshold and have no match in `others`."""

    def is_match(a, b):
        boxes = zip(*(x["relative_coordinates"].values() for x in (a, b)), strict=True)
        return (
            a["name"] == b["name"]
            and abs(a["confidence"] - b["confidence"]) <= score_limit
            and all(abs(p - q) <= box_limit for p, q in boxes)
        )

    clear = (a for a in objects if a["confidence"] > THRESH + score_limit)
    return [a for a in clear if not any(is_match(a, b) for b in others)]


@pytest.mark.parametrize(("flag", "recording"), [("", "test"), ("-letter_box", "test-letterbox")])
def test_detections(expected, run, device, monkeypatch, flag, recording):
    paths = Path("photos/list.txt").read_text() + Path("coco/valid.txt").read_text()
    monkeypatch.setattr("sys.stdin", io.StringIO(paths))
    result = run(f"detector test {MODEL} {flag} -out out.json -device {device} -precision fp32")
    assert result.code == 0, result.err
    got = json.loads(Path("out.json").read_text())
    want = json.loads((expected / f"{recording}.json").read_text())
    for ours, theirs in zip(got, want, strict=True):
        assert (ours["frame_id"], ours["filename"]) == (theirs["frame_id"], theirs["filename"])
        # JPEG decoders differ by a few levels.
        limits = (1e-4, 1e-4) if ours["filename"].endswith(".png") else (0.03, 0.005)
        assert not unmatched(theirs["objects"], ours["objects"], *limits), ours["filename"]
        assert not unmatched(ours["objects"], theirs["objects"], *limits), ours["filename"]


def test_printed_boxes_are_darknets(expected, run):
    image = "photos/dog-320x240.png"
    pattern = rf"{image}: Predicted in [\d.]+ milli-seconds.\n(.*?)(?:Enter|$)"
    want = re.search(pattern, (expected / "test.stdout.txt").read_text(), re.S)[1]
    result = run(f"detector test {MODEL} -dont_show {image} -ext_output -nogpu")
    assert re.search(pattern, result.out, re.S)[1].splitlines() == want.splitlines() != []


def test_a_classifiers_predictions(expected, run, device, monkeypatch):
    def parse_scores(text):
        blocks = re.findall(r"(\S+): Predicted.*\n((?:.*: [\d.]+\n)+)", text)
        return {path: re.findall(r"(.*): ([\d.]+)", lines) for path, lines in blocks}

    want = parse_scores((expected.parent / "tiny/predict.stdout.txt").read_text())
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(want)))
    model = "models/imagenet1k.data models/tiny.cfg models/tiny.weights"
    got = parse_scores(
        run(f"classifier predict {model} -t 20 -device {device} -precision fp32").out
    )
    assert len(want) == 44 and got.keys() == want.keys()
    for path, theirs in want.items():
        ours = dict(reversed(got[path]))  # Two classes share a name, so keep the higher score.
        limit = 1e-4 if path.endswith(".png") else 0.03  # JPEG decoders differ by a few levels.
        assert got[path][0][0] == theirs[0][0], path
        assert all(abs(float(ours[n]) - float(p)) <= limit for n, p in dict(theirs[::-1]).items())


@pytest.mark.parametrize("padding", [0, -1])
def test_a_binary_detector_that_darknet_trained(reference_data, monkeypatch, run, device, padding):
    monkeypatch.chdir(reference_data / "data")
    model = "bccd/obj.data ../recipes/bccd-slim-xnor.cfg models/bccd-slim-xnor.weights"
    result = run(f"detector map {model} -xnor_padding {padding} -device {device}")
    assert 0.55 <= result.map <= 0.62 and "slower" not in result.err
