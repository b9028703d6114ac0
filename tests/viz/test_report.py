"""The HTML report, in a real browser."""

import json
import os
import pickle
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.projects import cfg_text
from support.reports import make_report, make_right_images

import dusknet

MARKUP = '"><img src=x onerror=alert(1)>{{7*7}}'
NAMES = [MARKUP, "</style></svg><script>alert(2)</script>", "水母 قنديل \u202e" + "W" * 300]
FILE = "'><b onmouseover=alert(3)>&amp;" + "w" * 150 + ".png"
BOXES = [(class_id, 10, 10, 50, 50) for class_id in range(3)]
BOUNDS = "x => { const r = x.getBoundingClientRect(); return [r.left, r.top, r.right, r.bottom] }"

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows forbids the file names")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def show(browser_page):
    """Open a report at a phone's width, check what must hold for any, and return its text."""
    problems, requests = [], []
    for event in "console", "pageerror", "dialog":
        browser_page.on(event, lambda each: problems.append(each))
    browser_page.on("request", lambda request: requests.append(request.url))
    browser_page.set_viewport_size({"width": 390, "height": 800})

    def show(report, against=None):
        report.save_html(path := Path("out/report.html").absolute(), against)
        browser_page.goto(path.as_uri())
        each = browser_page.eval_on_selector_all
        each("details", "all => all.forEach(x => x.open = true)")
        assert not problems and {*requests} == {path.as_uri()}
        assert browser_page.evaluate("document.documentElement.scrollWidth") == 390
        assert not browser_page.locator("script, [onerror], [onmouseover]").count()
        assert each("img", "all => all.every(x => x.naturalWidth)")
        assert each("a", "all => all.every(x => document.querySelector(x.hash))")
        text = " ".join(browser_page.inner_text("body").split())
        assert not re.search(r"\b(nan|None)\b", text)
        return text

    return show


def make_faulty_report(extra=10):
    faults = {
        FILE: ([BOXES[0]], [(*BOXES[1], 0.9), (2, 100, 20, 150, 70, 0.9)]),
        "水母.png": ([BOXES[2]] * 2, []),
    }
    report = make_report(NAMES, faults | make_right_images(extra))
    return replace(report, model=MARKUP * 5, data=NAMES[1])


def test_a_detectors_page_shows_its_figures_and_keeps_names_as_text(show, browser_page):
    report = make_faulty_report()
    text = show(report)
    assert "finds 77% of the objects, and 83% of its detections are right" in text
    assert f"{report.ap50:.3f} AP50" in text and f"-thresh {report.best_thresh:.2f}" in text
    assert "It misses 3 objects and makes 2 false positives" in text and "a rough guess" in text
    assert "Wrong class 1 Missing box 1 Duplicate box 1 Loose box 0" in text
    assert MARKUP in text and NAMES[1] in text and FILE in text and "水母" in text
    assert browser_page.title() == f"{MARKUP * 5} on {NAMES[1]}"
    assert browser_page.locator("#worst .file").all_inner_texts() == [FILE, "水母.png"]

    panel = browser_page.locator("#worst .picture").first
    frame, box = panel.bounding_box(), panel.locator("path.missed").evaluate(BOUNDS)
    origin, scale = np.array([frame["x"], frame["y"]] * 2), 200 / frame["width"]
    assert (box - origin) * scale == pytest.approx(BOXES[0][1:], abs=1)


def test_two_models_stand_side_by_side(show, browser_page):
    weaker = make_faulty_report()
    better = make_report(NAMES, {FILE: ([BOXES[0]], [(*BOXES[0], 0.9)])} | make_right_images(10))
    assert "the same AP" in show(weaker, weaker) and not browser_page.locator(".note").count()
    assert browser_page.locator("#worst img").count() == 2 * 3
    text = show(weaker, better)
    assert f"Model B is ahead by {better.ap - weaker.ap:.3f} AP" in text
    assert "scored on different images" in text


def test_a_model_that_is_perfect_or_finds_nothing_has_a_page(show):
    assert "No image has an error" in show(make_report(["cat"], make_right_images(1)))
    nothing = make_report(["cat"], {"a.png": ([BOXES[0]], [])}, size=(60, 3000))
    assert "finds none of the labelled objects" in show(nothing)
    Path("a.png").unlink()
    assert "can no longer be read" in show(nothing, nothing)


def test_many_classes_and_boxes_leave_the_page_small(show, browser_page):
    rng, images = np.random.default_rng(0), {}
    for number in range(20):
        corners = rng.integers(950, size=(500, 2))
        labels = np.column_stack([rng.integers(200, size=500), corners, corners + 40])
        found = np.column_stack([labels, rng.random(500)])
        found[:150, 0] = rng.integers(200, size=150)
        images[f"{number}.png"] = labels, found.tolist()
    text = show(make_report([f"{n} {'long ' * 20}" for n in range(200)], images, (1000, 1000)))
    assert "COCO's AP counts only" not in text
    assert "15 most confused of 200 classes" in text and "List the first 200" in text
    assert browser_page.locator("#classes tbody tr").count() == 200
    assert Path("out/report.html").stat().st_size < 1_000_000
    assert "COCO's AP counts only" in show(make_report(NAMES, {"a.png": (BOXES * 101, [])}))


def test_a_classifier_gets_the_parts_that_apply(classifier_project, show):
    """The network's outputs are the image's mean red, green and blue."""
    Path("mean.cfg").write_text(cfg_text("[net] width=4 height=4 channels=3", "[avgpool]"))
    Image.new("RGB", (8, 8), "red").save(wrong := Path("classification/blue", FILE))
    report = dusknet.load("mean.cfg", names=["red", "green", "blue"]).evaluate("classification")
    assert report.top1_by_class == {"blue": 0.8, "green": 1, "red": 1}
    assert report.confusion["blue", "red"] == 1
    assert [(x.image, x.label, x.predicted) for x in report.label_issues] == [
        (wrong, "blue", "red")
    ]
    text = show(pickle.loads(pickle.dumps(report)))
    assert "right class for 92% of the images" in text and "It takes blue for red" in text
    assert "has no validation split" in text and FILE in text

    other = dusknet.load("mean.cfg", names=["cat", "green", "blue"]).evaluate("classification")
    assert "Label red A cat" in show(other, report)
    with pytest.raises(dusknet.DusknetError, match="cannot be compared"):
        report.save_html("both.html", make_faulty_report())


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require UTF-8 names")
def test_a_file_name_that_is_not_utf8_is_written():
    name = os.fsdecode(b"caf\xe9.png")
    report = make_report(NAMES, {name: ([BOXES[0]] * 2, [])})
    report.save_html("report.html")
    assert "caf?.png" in Path("report.html").read_text("utf-8")
    assert json.loads(report.to_json().encode())["label_issues"][0]["image"] == name
