"""Every kind of head is decoded by the CUDA kernel, on a GPU or in the emulator."""

import numpy as np
import pytest
import torch
from support.projects import cfg_text, network_from

from dusknet.graph.compile import Target
from dusknet.inference.detector import DetectOptions, Detector, make_decoder
from dusknet.inference.engine import Engine

ANCHORS = "classes=3 num=3 anchors=2,3,5,4,7,9"
HEADS = {
    "yolo": (
        *("[convolutional] filters=16", f"[yolo] {ANCHORS} mask=2,0"),
        *("[convolutional] filters=8 stride=2", f"[yolo] {ANCHORS} mask=1 new_coords=1"),
    ),
    "region": ("[convolutional] filters=24", f"[region] {ANCHORS} softmax=1"),
    "region tree": ("[convolutional] filters=24", f"[region] {ANCHORS} tree=classes.tree"),
    "gaussian": ("[convolutional] filters=24", f"[Gaussian_yolo] {ANCHORS} mask=1,2 scale_x_y=1.2"),
    "detection": ("[connected] output=117", "[detection] classes=3 side=3 num=2 softmax=1"),
    "detection sqrt": ("[connected] output=72", "[detection] classes=3 side=2 num=3 sqrt=1"),
    "mixed": (
        *("[convolutional] filters=24", f"[region] {ANCHORS}"),
        *("[convolutional] filters=12 stride=2", f"[Gaussian_yolo] {ANCHORS} mask=0"),
    ),
}


@pytest.fixture
def make_network(tmp_path):
    def make(name):
        (tmp_path / "classes.tree").write_text("animal -1\nplant -1\ncat 0\n")
        start = "[net] width=7 height=5 channels=3", "[convolutional] filters=8 activation=leaky"
        return network_from(tmp_path, cfg_text(*start, *HEADS[name])).eval().requires_grad_(False)

    return make


@pytest.mark.parametrize("images", [1, 3])
@pytest.mark.parametrize("name", HEADS)
def test_the_kernel_equals_the_reference(cuda_path, make_network, name, images):
    kernels, device = cuda_path
    net = make_network(name).to(device)
    outputs = [torch.rand_like(x) for x in net(torch.rand(images, 3, 5, 7, device=device))]
    wanted = make_decoder(net, device, False)(outputs)
    decode = make_decoder(net, device, False, kernels.detection.decode_head)
    torch.testing.assert_close(decode(outputs), wanted)
    for layout in (torch.contiguous_format, torch.channels_last) if outputs[0].dim() == 4 else ():
        torch.testing.assert_close(
            decode([x.contiguous(memory_format=layout) for x in outputs]), wanted
        )


@pytest.mark.parametrize("name", ["region tree", "gaussian", "detection"])
def test_detecting_leaves_no_decoding_or_nms_to_pytorch(cuda_path, make_network, monkeypatch, name):
    (kernels, device), net = cuda_path, make_network(name)
    images = list(np.random.default_rng(0).integers(256, size=(3, 5, 7, 3), dtype=np.uint8))
    options = DetectOptions(thresh=0.01, nms=0.4)
    on_cpu = Detector(Engine(net, Target.from_options("cpu")))
    wanted = [on_cpu.predict([image], options)[0] for image in images]

    monkeypatch.setattr("dusknet.graph.compile.get_backend", lambda *_: kernels)
    monkeypatch.delattr("dusknet.inference.detector.select_boxes")
    monkeypatch.delattr("dusknet.model.network.Network.decode")
    detector = Detector(Engine(net, Target(device, torch.float32)))
    for image, want in zip(images, wanted, strict=True):  # lowered, captured, replayed
        (got,) = detector.predict([image], options)
        assert len(want) > 3
        np.testing.assert_allclose(sort_rows(got), sort_rows(want), atol=1e-4)


def sort_rows(found):
    rows = np.column_stack([found.box_ids, found.classes, found.scores, found.boxes])
    return rows[np.lexsort((found.classes, found.box_ids))]
