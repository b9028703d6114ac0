"""Labels that depart from their format give the right boxes, or an error that names the cause."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.label_formats import (
    NAMES,
    WRITERS,
    Photo,
    assert_same_boxes,
    change_boxes,
    make_photos,
    put,
    write_images,
    write_set,
)
from support.projects import edit

from dusknet import limits
from dusknet.errors import DusknetError
from dusknet.project.dataset import read_dataset

PHOTOS = make_photos()
IN_PIXELS = "coco", "voc", "cvat", "labelme", "createml", "oid", "csv"
SET = Path("set")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(photos=PHOTOS):
    assert_same_boxes(dataset := read_dataset("set", "detector"), photos)
    return dataset


def with_box(box):
    return [PHOTOS[0]._replace(boxes=[*PHOTOS[0].boxes, box]), *PHOTOS[1:]]


@pytest.mark.parametrize("form", IN_PIXELS)
@pytest.mark.parametrize(("unit", "whole"), [("fractions", 1), ("percent", 100)])
def test_other_units_than_pixels(form, unit, whole, caplog):
    x, y = whole / 200, whole / 120
    write_set(form, change_boxes(PHOTOS, lambda n, a, b, c, d: (n, a * x, b * y, c * x, d * y)))
    check()
    assert f"in {unit} of the image" in caplog.text


def test_pixels_in_darknets_files():
    write_images("set/images", PHOTOS)
    WRITERS["darknet"](SET, [photo._replace(size=(1, 1)) for photo in PHOTOS], NAMES)
    check()


def test_small_boxes_in_a_corner_are_pixels():
    photos = change_boxes(PHOTOS, lambda n, a, b, c, d: (n, a // 2, b * 5 // 6, c // 2, d * 5 // 6))
    write_set("voc", photos)
    check(photos)


@pytest.mark.parametrize("form", ["coco", "darknet", "createml"])
def test_corners_in_place_of_sizes(form, caplog):
    def misplace(name, left, top, right, bottom):
        if form == "coco":
            return name, left, top, left + right, top + bottom
        return name, left - right / 2, top - bottom / 2, left + right / 2, top + bottom / 2

    write_set(form, change_boxes(PHOTOS, misplace))
    check()
    assert "read as left, top, right and bottom" in caplog.text


@pytest.mark.parametrize("form", ["voc", "csv", "cvat"])
def test_sizes_in_place_of_corners(form):
    write_set(form, change_boxes(PHOTOS, lambda n, a, b, c, d: (n, a, b, c - a, d - b)))
    check()


@pytest.mark.parametrize("order", [(1, 0, 3, 2), (0, 2, 1, 3)])
def test_corners_in_another_order(order):
    write_set("csv", change_boxes(PHOTOS, lambda name, *box: (name, *(box[n] for n in order))))
    check()


def test_boxes_for_larger_images_of_unknown_size_are_refused():
    write_set("csv", change_boxes(PHOTOS, lambda name, *box: (name, *(2 * n for n in box))))
    with pytest.raises(DusknetError, match="were the images resized"):
        check()


def test_two_readings_that_fit_are_both_named():
    photos = [each._replace(boxes=[("cat", 80 + n, 50, 20, 10)]) for n, each in enumerate(PHOTOS)]
    write_set("csv", photos)
    with pytest.raises(DusknetError, match=r"boxes\.csv: .* width and height, or else centre x"):
        check()


@pytest.mark.parametrize("form", [*IN_PIXELS, "label studio", "darknet"])
def test_boxes_dragged_from_any_corner(form):
    dragged = change_boxes(PHOTOS[:3], lambda n, a, b, c, d: (n, c, d, a, b))
    dragged += change_boxes(PHOTOS[3:6], lambda n, a, b, c, d: (n, a, d, c, b))
    write_set(form, dragged + PHOTOS[6:])
    check()


@pytest.mark.parametrize("form", ["coco", "cvat", "labelme"])
def test_a_swapped_size(form):
    write_images("set/images", PHOTOS)
    WRITERS[form](SET, [photo._replace(size=(120, 200)) for photo in PHOTOS], NAMES)
    check()


@pytest.mark.parametrize("form", ["coco", "voc", "csv", "darknet", "oid"])
@pytest.mark.parametrize(
    "corners", [(5, 5, 5, 30), (300, 5, 340, 30), (5, 5, 9999, 30), (5, 5, float("nan"), 30)]
)
def test_one_bad_box_costs_that_box_alone(form, corners, caplog):
    write_set(form, with_box(("cat", *corners)))
    check()
    assert "skipped" in caplog.text


def test_one_box_in_fractions_among_pixels(caplog):
    write_set("voc", with_box(("cat", 0.1, 0.2, 0.5, 0.6)))
    check()
    assert "p0.xml" in caplog.text


@pytest.mark.parametrize("form", WRITERS)
def test_a_repeated_box_counts_once(form):
    write_set(form, with_box(PHOTOS[0].boxes[0]))
    check()


@pytest.mark.parametrize("form", ["voc", "labelme", "csv"])
def test_a_class_that_is_spelled_two_ways(form):
    write_set(form, change_boxes(PHOTOS[:1], lambda n, *box: (f"{n.upper()} ", *box)) + PHOTOS[1:])
    assert check().names == NAMES


def test_cocos_classes_counted_from_another_number():
    write_set("coco", PHOTOS)
    document = json.loads((SET / "instances.json").read_text())
    for each in document["annotations"]:
        each["category_id"] -= 1
    put(SET / "instances.json", json.dumps(document))
    check()


def test_an_unused_first_class_shifts_nothing():
    write_set("darknet", PHOTOS, names=["ant", *NAMES])
    assert check().names == ["ant", *NAMES]


@pytest.mark.parametrize("name", ["LABELS", "yolo/txt", "Annotations", "images/labels"])
@pytest.mark.parametrize("ending", [".txt", ".TXT", ".png.txt"])
def test_label_files_under_any_name(name, ending):
    write_set("darknet", PHOTOS)
    (SET / name).mkdir(parents=True, exist_ok=True)
    for path in [*SET.glob("labels/*.txt")]:
        path.rename(SET / name / (path.stem + ending))
    check()


@pytest.mark.parametrize("empty", ["darknet", "voc", "labelme", "cvat"])
def test_a_file_with_boxes_comes_before_a_newer_one_without(empty):
    write_set("coco", PHOTOS)
    os.utime(SET / "instances.json", (0, 0))
    WRITERS[empty](SET, [photo._replace(boxes=[]) for photo in PHOTOS], NAMES)
    check()


def test_other_files_and_pictures_are_no_data():
    write_set("darknet", PHOTOS)
    put(SET / "README.txt", "Version 2\n10 photos, taken in 2020\n")
    put(SET / "notes.json", '{"info": {"year": 2020}')
    put(SET / "results.csv", "epoch,loss\n1,0.5\n")
    strays = "p0_small.png", "p1.jpg.jpg", "chart.png", "p2 - Copy.png"
    write_images("set/images", [Photo(name, (50, 30), []) for name in strays])
    shutil.copy("set/images/p3.png", "set/images/holiday.png")
    for folder in "thumbs", "masks", "runs/detect/predict":
        write_images(SET / folder, PHOTOS)
    put(SET / "runs/detect/predict/labels/p0.txt", "0 0.5 0.5 0.1 0.1")
    check()


def test_saved_pictures_of_the_same_names_take_no_labels():
    write_set("voc", PHOTOS)
    (SET / "images").rename(SET / "field")
    write_images(SET / "output", [photo._replace(size=(100, 60)) for photo in PHOTOS])
    assert {image.parent.name for image in check().train} == {"field"}


def test_an_image_name_in_a_local_code_page_is_refused():
    photos = [PHOTOS[0]._replace(name="é.png"), *PHOTOS[1:]]
    write_images("set/images", photos)
    WRITERS["csv"](SET, photos, NAMES, encoding="cp1252")
    with pytest.raises(DusknetError, match=r"boxes\.csv: the name .* save the file as UTF-8"):
        check()


def test_new_converts_the_darknet_files_that_training_would_misread(project, run):
    write_set("darknet", change_boxes(PHOTOS[:1], lambda n, *box: (n, *box[2:], *box[:2])))
    write_set("darknet", PHOTOS[1:])
    assert "Wrote 1 label files" in run("new set -from net.cfg").out
    assert run("detector calc_anchors set/set.data -width 64 -height 64").err == ""


def test_an_unlabelled_image_among_labelled_ones_is_background():
    write_set("voc", PHOTOS)
    write_images("set/images", [sky := Photo("sky.png", (50, 30), [])])
    check([*PHOTOS, sky])


def test_a_folder_that_is_only_named_like_predictions_is_read():
    write_set("voc", PHOTOS, "set/weed_prediction")
    check()


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("p0.txt", "Car 0.00 0 -1.57 599.41 156.40 629.75 189.25 2.85", "is not Darknet's text"),
        ("p0.txt", "0 0,5 0,5 0,1 0,1", "1: expected 5 numbers with decimal points"),
        ("via.json", '{"p0.png": {"regions": []}}', "is not COCO's JSON"),
        (
            "boxes.csv",
            "file,class,x1,y1,x2,y2\ngone.png,cat,1,2,30,40",
            "no image matches gone.png",
        ),
    ],
)
def test_the_error_says_why_each_file_did_not_serve(name, text, reason):
    write_images("set/images", PHOTOS)
    put(SET / name, text)
    with pytest.raises(DusknetError, match=f"holds no boxes.*\n  set/{name}: ?{reason}"):
        read_dataset("set")


def test_an_image_whose_label_file_is_unreadable_is_no_background(caplog):
    write_set("darknet", PHOTOS)
    put(SET / "labels/p0.txt", "two cats")
    check(PHOTOS[1:])
    assert "p0.png is left out" in caplog.text


@pytest.mark.parametrize("entity", ['"eel"', 'SYSTEM "secret.txt"'])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_xml_entities_are_not_expanded(entity, encoding):
    write_set("cvat", PHOTOS)
    put("secret.txt", "eel")
    text = (SET / "annotations.xml").read_text().replace(">eel<", ">&e;<")
    put(SET / "annotations.xml", f"<!DOCTYPE a [\n<!ENTITY e {entity}>]>{text}", encoding)
    with pytest.raises(DusknetError, match=r"annotations\.xml:2: declares XML entities"):
        check()


@pytest.mark.parametrize("form", ["coco", "cvat", "createml", "label studio", "csv"])
def test_a_path_in_a_label_file_never_leads_out_of_the_project(project, run, form):
    write_images("outside", PHOTOS)
    write_images("set/images", PHOTOS[2:])
    folders = ["../outside", "../../outside", project / "outside"] * 4
    moved = [
        each._replace(name=f"{to}/{each.name}") for each, to in zip(PHOTOS, folders, strict=False)
    ]
    WRITERS[form](SET, moved, NAMES)
    before = set(project.rglob("*"))
    assert run("new set -from net.cfg").code == 0
    assert all(path.is_relative_to(project / "set") for path in set(project.rglob("*")) - before)
    assert_same_boxes(read_dataset("set/set.data"), PHOTOS[2:])


def test_nothing_is_written_into_a_linked_folder(project, run):
    write_set("voc", PHOTOS)
    (SET / "images").rename("store")
    (SET / "images").symlink_to("../store")
    assert run("new set -from net.cfg").code == 0 and not list(Path("store").glob("*.txt"))
    assert run("check set/set.data set/set.cfg").code == 0
    assert_same_boxes(read_dataset("set/set.data"), PHOTOS)


@pytest.mark.parametrize(
    ("limit", "cause"), [("ANNOTATION_BYTES", "limit"), ("BOXES", "at most 1")]
)
def test_labels_past_a_limit_are_refused(monkeypatch, limit, cause):
    write_set("coco", PHOTOS)
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(DusknetError, match=f"instances.json: .*{cause}"):
        check()


def test_a_huge_class_number_is_refused():
    write_set("coco", PHOTOS)
    edit(SET / "instances.json", '"categories"', '"other"')
    edit(SET / "instances.json", '"category_id": 1', '"category_id": 1000000000000')
    with pytest.raises(DusknetError, match="has the class 1000000000000"):
        check()


@pytest.mark.parametrize(
    "text",
    [
        "Boxes;;\n\nFile;Label;X min;Y min;X max;Y max\na.png;cat;20,0;10;1.020;30\n;;\n",
        'sep=,\nname,class,x,y,w,h\na.png,cat,20.0,10,"1,000",20\n',
        "a.png\t20\t10\t1020\t30\tcat\n",
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,600,30,cat,10,5,510,15\n",
    ],
)
def test_tables_as_spreadsheets_save_them(text):
    write_images("set", photos := [Photo("a.png", (1200, 60), [("cat", 20, 10, 1020, 30)])])
    put(SET / "boxes.csv", text, "utf-16")
    check(photos)


def test_a_mark_that_may_be_for_thousands_is_refused():
    write_images("set", PHOTOS)
    put(SET / "boxes.csv", "file;class;x1;y1;x2;y2\np0.png;cat;20;10;1.020;30")
    with pytest.raises(DusknetError, match=r"boxes\.csv:2: the mark in 1\.020 may be"):
        check()


@pytest.mark.parametrize("form", ["coco", "label studio", "labelme", "cvat"])
def test_a_rotated_box_becomes_the_box_around_it(form):
    """A box of 40 x 20 around (100, 60) is turned by a quarter. Label Studio turns its corner."""
    start = (110, 40, 150, 60) if form == "label studio" else (80, 50, 120, 70)
    write_set(form, [photo := Photo("a.png", (200, 120), [("cat", *start)])])
    name, old, new = {
        "coco": ("instances.json", '"iscrowd": 0', '"attributes": {"rotation": 90}'),
        "label studio": ("project-1.json", '"rotation": 0', '"rotation": 90'),
        "labelme": ("images/a.json", "[80, 50], [120, 70]", "[90, 40], [110, 40], [110, 80]"),
        "cvat": ("annotations.xml", "<box", '<box rotation="90"'),
    }[form]
    edit(SET / name, old, new)
    check([photo._replace(boxes=[("cat", 90, 40, 110, 80)])])


@pytest.mark.parametrize(
    ("form", "name"), [("darknet", "thumbs"), ("voc", "preview"), ("voc", "weed_prediction")]
)
def test_labelled_photos_are_read_whatever_their_folder_is_called(form, name):
    write_set(form, PHOTOS[:5], SET / "first")
    write_set(form, PHOTOS[5:], SET / name)
    check()


def test_predictions_with_saved_boxes_are_no_data():
    write_set("darknet", PHOTOS)
    write_set("darknet", make_photos(4, 10), SET / "predictions")
    check()


@pytest.mark.parametrize("first", [0, 10])
@pytest.mark.parametrize(("size", "is_class"), [((200, 120), True), ((50, 30), False)])
def test_thumbs_are_a_class_unless_they_are_small(first, size, is_class):
    for name in "fist", "palm":
        write_images(SET / name, PHOTOS)
    write_images(SET / "thumbs", [each._replace(size=size) for each in make_photos(10, first)])
    assert ("thumbs" in read_dataset("set").names) == is_class


def test_the_tables_that_oidv4_downloads_are_not_read():
    write_set("oid", PHOTOS)
    table = "ImageID,LabelName,XMin,XMax,YMin,YMax\np0,/m/01yrx,0.1,0.5,0.1,0.5"
    put(SET / "csv_folder/train-annotations-bbox.csv", table)
    check()


@pytest.mark.parametrize(
    "text",
    [
        "file,class,x0,y0,x1,y1\na.png,cat,1,2,30,40\na.png,dog,5,6,70,80",
        "file,class,x1,y1,x2,y2\na.png,cat,1,2,30,40\n,dog,5,6,70,80\n,dog,5,6,70,80",
        "file,class,x1,y1,x2,y2\na.png,0.0,1,2,30,40\na.png,1.0,5,6,70,80",
        "file,class,name,x1,y1,x2,y2\na.png,7,cat,1,2,30,40\na.png,9,dog,5,6,70,80",
        "file,class,x1,y1,x2,y2\na.png,cat,1,2,30,40\na.png,dog,5,6,70,80\na.png,none,0,0,0,0",
    ],
)
def test_tables_as_programs_save_them(text):
    photos = [Photo("a.png", (200, 120), [("cat", 1, 2, 30, 40), ("dog", 5, 6, 70, 80)])]
    write_images("set", photos)
    put(SET / "boxes.csv", text)
    put(SET / "classes.txt", "cat\ndog")
    assert check(photos).names == ["cat", "dog"]


@pytest.mark.parametrize("heading", ["image", "time"])
def test_a_table_without_classes_does_not_stop_other_labels(heading):
    write_set("darknet", PHOTOS)
    put(SET / "crops.csv", f"{heading},x,y,w,h\np0.png,1,2,30,40")
    check()


def test_predictions_in_cocos_format_are_no_labels():
    write_set("coco", PHOTOS)
    os.utime(SET / "instances.json", (0, 0))
    WRITERS["coco"](SET, with_box(("cat", 1, 2, 30, 40)), NAMES, "detections.json")
    scored = (SET / "detections.json").read_text().replace('"iscrowd": 0', '"score": 0.6')
    put(SET / "detections.json", scored)
    check()
    (SET / "detections.json").rename(SET / "corrected.json")
    check(with_box(("cat", 1, 2, 30, 40)))


@pytest.mark.parametrize("source", ["set", "set/data.yaml"])
def test_keypoints_without_visibility_are_no_outline(source):
    write_set("darknet", PHOTOS)
    put(SET / "data.yaml", f"train: images\nkpt_shape: [2, 2]\nnames: {NAMES}")
    for path in SET.glob("labels/*.txt"):
        put(path, "".join(f"{line} 0.5 0.5 0.4 0.4\n" for line in path.read_text().splitlines()))
    assert_same_boxes(dataset := read_dataset(source), PHOTOS)
    assert not any(origin.is_darknet for origin in dataset.origins.values())


def test_one_row_without_a_file_is_not_given_to_the_image_above():
    write_set("csv", PHOTOS)
    edit(SET / "boxes.csv", "\np1.png", "\n,cat,1,2,30,40\np1.png")
    check()


def test_centres_in_place_of_corners_in_a_small_set():
    def misplace(name, left, top, right, bottom):
        x, y = (left + right) / 2, (top + bottom) / 2
        return name, x, y, x + right - left, y + bottom - top

    write_set("coco", change_boxes(photos := make_photos(30), misplace))
    check(photos)


def test_objects_that_leave_the_image_on_every_side_change_no_reading():
    corners = (-20, 10, 20, 40), (180, 10, 220, 40), (50, -20, 90, 20), (50, 100, 90, 140)
    photos = [each._replace(boxes=[("cat", *corners[n % 4])]) for n, each in enumerate(PHOTOS)]
    write_set("coco", photos + (inside := make_photos(20, 10)))
    clipped = change_boxes(
        photos, lambda n, a, b, c, d: (n, max(a, 0), max(b, 0), min(c, 200), min(d, 120))
    )
    check(clipped + inside)
