"""`Model.stream`: its sources, its batches and its memory."""

import shutil
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.clips import draw_frame, find_red_box, write_clip

import dusknet
from dusknet import DusknetError
from dusknet.data.prefetch import Prefetcher
from dusknet.formats.sources import find_sources
from dusknet.formats.video import VideoReader
from dusknet.inference import stream
from dusknet.inference.detector import DetectOptions, Detector

IMAGES = [f"images/{number}.png" for number in range(6)]


@pytest.fixture
def model(project, device):
    model = dusknet.load("net.cfg", "net.weights", names="obj.names", device=device)
    model.detector.batch_size = 4
    return model


def get_sources(results):
    return [Path(found.source).as_posix() for found in results]


@pytest.mark.parametrize(
    "source",
    [
        *("images", Path("images"), "images/", "./images", "images/*.png", "**/*.png", "im*"),
        *("list.txt", IMAGES, ["images/[0-2].png", *IMAGES[3:]]),
    ],
    ids=str,
)
def test_folders_globs_and_lists(model, source):
    results = list(model.stream(source))
    assert get_sources(results) == IMAGES and [x.frame for x in results] == [1, 2, 3, 4, 5, 6]


def test_photos_give_what_detect_gives_and_keep_no_pixels(model):
    for found, wanted in zip(model.stream("images", 0.2), model.detect(IMAGES, 0.2), strict=True):
        assert np.allclose(found.scores[:5], wanted.scores[:5], atol=1e-3) and found.time is None
    Path(found.source).unlink()
    with pytest.raises(DusknetError, match="changed or removed"):
        found.plot()


def test_a_video_gives_frame_numbers_and_times(model):
    results = list(model.stream(write_clip("clip.mp4", 7), step=2))
    assert [(x.source, x.frame) for x in results] == [("clip.mp4", n) for n in (1, 3, 5, 7)]
    assert [x.time for x in results] == pytest.approx([0, 0.2, 0.4, 0.6])
    assert results[0].plot().size == (80, 60) and results[0].track_ids is None


def test_numbered_files_come_in_the_order_of_their_numbers(tmp_path):
    for name in "f10.jpg", "f9.JPG", "f100.mp4", "notes.txt", ".hidden.jpg":
        (tmp_path / name).touch()
    found = [(each.relative, each.is_video) for each in find_sources([tmp_path])]
    assert found == [("f9.JPG", False), ("f10.jpg", False), ("f100.mp4", True)]


def test_a_name_that_exists_is_no_camera_and_no_pattern(project):
    shutil.copytree("images", "2024")
    shutil.copy(IMAGES[0], "a[1].png")
    assert len(find_sources(["2024"])) == 6 and find_sources(["a[1].png"])[0].name == "a[1].png"
    assert [each.location for each in find_sources([2024, "0"])] == [2024, 0]
    assert find_sources(["rtsp://me:secret@localhost/a"])[0].name == "rtsp://localhost/a"


def test_an_iterator_of_arrays_is_not_read_ahead(model):
    buffer, given = np.zeros((60, 80, 3), np.uint8), []

    def camera():
        for number in range(3):
            given.append(number)
            buffer[:] = draw_frame(number)
            yield buffer

    results = [(found, len(given)) for found in model.stream(camera(), thresh=1)]
    assert [count for _, count in results] == [1, 2, 3]
    assert np.array_equal(results[0][0].plot(), draw_frame(0))


def test_a_live_source_runs_frame_by_frame_and_is_closed_on_a_break(model, monkeypatch):
    readers, sizes = [], []

    def open_camera(number):
        readers.append(VideoReader("clip.mp4"))
        readers[-1].live = True  # It now reconnects whenever the file ends.
        return readers[-1]

    def predict(detector, images, options):
        sizes.append(len(images))
        return find_red_box(detector, images, options)

    write_clip("clip.mp4", 20)
    monkeypatch.setattr("dusknet.api.stream.VideoReader", open_camera)
    monkeypatch.setattr(Detector, "predict", predict)
    for found in model.stream(0):
        assert found.source == "camera 0"
        if len(sizes) == 2:
            break
    assert sizes == [1, 1] and not readers[0]._thread.is_alive()


def test_bad_sources_are_skipped_with_a_warning(model, caplog):
    Path("empty").mkdir()
    for name in "bad.jpg", "bad.mp4":
        Path(name).write_text("damaged")
    bad = ["bad.jpg", "bad.mp4", "empty", "missing.png", "*.heic"]
    assert get_sources(model.stream([*bad, IMAGES[0]])) == IMAGES[:1]
    assert [record.message.partition(":")[0] for record in caplog.records][-5:] == bad
    with pytest.raises(DusknetError, match="none of the 5"):
        list(model.stream(bad))
    with pytest.raises(DusknetError, match="empty: holds no images"):
        list(model.stream("empty"))


def test_tracking_and_counting_start_again_in_each_video(model, monkeypatch):
    monkeypatch.setattr(Detector, "predict", find_red_box)
    clips = [write_clip("a.mp4", 28), write_clip("b.mp4", 28)]
    results = list(model.stream(clips, line=(40, 0, 40, 60)))
    assert [found.track_ids.tolist() for found in results] == [[1]] * 56
    assert results[27].crossings == results[-1].crossings == {"red": {"left": 0, "right": 1}}
    assert results[28].crossings == {} and results[0][0].track_id == 1
    assert results[0][results[0].scores > 1].track_ids.shape == (0,)


def test_a_classifier_streams_too(classifier_project, device):
    model = dusknet.load("c.cfg", names="labels.txt", device=device)
    (found,) = model.stream("classification/red/0.png", top=2)
    assert list(found) == model.classify(found.source, top=2)
    assert [each["name"] for each in found.to_dict()["classes"]] == [each.name for each in found]
    assert found.plot() != Image.open(found.source)
    assert [x.name for x in next(model.stream(found.source, classes="blue"))] == ["blue"]
    with pytest.raises(DusknetError, match="track needs a detector"):
        model.stream(found.source, track=True)


@pytest.mark.parametrize("overlap", [False, True])
def test_overlapped_and_padded_batches_give_each_image_its_own_boxes(model, overlap):
    """On a GPU, this covers uploads from other threads while the CUDA graph is replayed."""
    rng, options = np.random.default_rng(0), DetectOptions(0.2)
    images = [rng.integers(256, size=(30 + n, 90 - n, 3), dtype=np.uint8) for n in range(42)]
    results = list(
        stream.stream_images(model.detector, enumerate(images), options, overlap=overlap)
    )
    assert model.engine._get_plan.cache_info().currsize == 1
    assert [index for index, _ in results] == list(range(42))
    for image, (_, boxes) in zip(images, results, strict=True):
        wanted = model.detector.predict([image] * 4, options)[3]
        assert np.array_equal(boxes.boxes, wanted.boxes) and boxes.image_size == wanted.image_size


def test_frames_are_released_as_a_video_goes_on(model):
    frames = [weakref.ref(found._origin.image) for found in model.stream(write_clip("a.mp4", 5))]
    assert not any(frame() is not None for frame in frames)


@pytest.fixture
def many_cores(monkeypatch):
    monkeypatch.setattr("dusknet.data.prefetch.count_cores", lambda: 16)


@pytest.mark.parametrize(("max_items", "max_bytes", "ahead"), [(50, 35, 3), (5, 999, 5), (9, 1, 1)])
def test_prefetching_stays_in_its_limits_and_stops(many_cores, max_items, max_bytes, ahead):
    started, threads = [], set(threading.enumerate())
    results = iter(Prefetcher(started.append, range(100), lambda _: 10, max_items, max_bytes))
    for taken in range(1, 20):
        next(results)
        assert len(started) <= taken + ahead
    results.close()
    assert len(started) <= 19 + ahead and set(threading.enumerate()) <= threads


def test_prefetching_uses_every_core_keeps_the_order_and_passes_errors_on(many_cores):
    together = threading.Barrier(16)

    def work(number):
        if 1 <= number <= 16:
            together.wait(timeout=20)
        return 1 / (999 - number)

    results = iter(Prefetcher(work, range(1000), lambda _: 1, 40, 100))
    assert [next(results) for _ in range(999)] == [1 / (999 - number) for number in range(999)]
    with pytest.raises(ZeroDivisionError):
        next(results)
