import numpy as np
import pytest
import torch
from support.recordings import Case, case_names, error

from dusknet.data.resize import Resize
from dusknet.graph.compile import Target
from dusknet.inference.detector import DetectOptions, Detector
from dusknet.inference.engine import Engine


@pytest.fixture(params=["cpu", "cuda kernels"])
def target(request, monkeypatch):
    """The CUDA kernels run on the GPU, or else in the emulator."""
    if request.param == "cpu":
        return Target.from_options("cpu")
    kernels, device = request.getfixturevalue("cuda_path")
    monkeypatch.setattr("dusknet.graph.compile.get_backend", lambda *_: kernels)
    monkeypatch.delattr("dusknet.inference.detector.select_boxes")
    return Target(device, torch.float32)


@pytest.mark.parametrize("stage", ["candidates", "kept"])
@pytest.mark.parametrize("name", case_names("postprocess"))
def test_boxes(recordings, name, stage, target, monkeypatch):
    """The recording starts from the resized input, so that replaces the preprocessed image."""
    case = Case(recordings / "postprocess" / name)
    notes, x = case.notes, case.arrays["input"]
    preprocess = Detector.preprocess

    def load_recorded_input(detector, plan, *arguments):
        resizes = preprocess(detector, plan, *arguments)
        plan.input.copy_(x)
        return resizes

    monkeypatch.setattr(Detector, "preprocess", load_recorded_input)
    image = np.zeros((notes["image_height"], notes["image_width"], 3), np.uint8)
    options = DetectOptions(
        notes["thresh"], notes["nms"] if stage == "kept" else 0, notes["letterbox"]
    )
    (boxes,) = Detector(Engine(case.network(), target)).predict([image], options)
    rows = np.column_stack([boxes.boxes, boxes.scores, boxes.classes])
    assert rows.shape == case.arrays[stage].shape
    assert error(rows, case.arrays[stage]) <= case.tolerance


@pytest.mark.parametrize("method", ["resize", "letterbox"])
def test_resizing(recordings, method, device):
    with np.load(recordings / "postprocess/resize.npz") as arrays:
        samples = [(arrays[k], arrays[k.replace("image", method)]) for k in arrays if "image" in k]
    assert samples
    for image, want in samples:
        fit = Resize.from_sizes(
            image.shape[:0:-1], want.shape[:0:-1], letter_box=method == "letterbox"
        )
        assert error(fit.apply(torch.from_numpy(image)[None].to(device)), want) <= 1e-4
