import numpy as np
import pytest
import torch
from support.recordings import Case, case_names, error

from dusknet.compiler.engine import Engine
from dusknet.compiler.pipeline import Target
from dusknet.data.fitting import Fit
from dusknet.tasks.detector.finding import Detector, Search


@pytest.mark.parametrize("stage", ["candidates", "kept"])
@pytest.mark.parametrize("name", case_names("postprocess"))
def test_boxes(recordings, name, stage, device):
    case = Case(recordings / "postprocess" / name)
    notes, x = case.notes, case.arrays["input"]
    engine = Engine(case.network(), Target.chosen(device, "fp32"))
    size = notes["image_width"], notes["image_height"]
    fit = Fit.of(size, (x.shape[3], x.shape[2]), notes["letterbox"])
    search = Search(notes["thresh"], notes["nms"] if stage == "kept" else 0)
    (found,) = Detector(engine).select(engine(x), [fit], [size], search)
    rows = np.column_stack([found.boxes, found.scores, found.classes])
    assert rows.shape == case.arrays[stage].shape
    assert error(rows, case.arrays[stage]) <= case.tolerance


@pytest.mark.parametrize("kind", ["resize", "letterbox"])
def test_fitting(recordings, kind, device):
    with np.load(recordings / "postprocess/resize.npz") as arrays:
        samples = [(arrays[k], arrays[k.replace("image", kind)]) for k in arrays if "image" in k]
    assert samples
    for image, want in samples:
        fit = Fit.of(image.shape[:0:-1], want.shape[:0:-1], letter_box=kind == "letterbox")
        assert error(fit.apply(torch.from_numpy(image)[None].to(device)), want) <= 1e-4
