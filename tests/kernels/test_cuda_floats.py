"""The GPU's float kernels against the PyTorch references."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.convolutions import run_conv
from support.recordings import error

from dusknet.data.resize import Resize, to_input, upload_images
from dusknet.kernels.buffers import allocate_buffer, count_words
from dusknet.kernels.specs import ConvSpec, Rounding
from dusknet.ops import binary, fused
from dusknet.ops.nms import select_boxes

pytest.importorskip("cuda.bindings")

from dusknet.kernels.cuda import conv_mma, conv_tma, convolution, driver

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
# Each shape is channels, filters (0 for depthwise), size, stride, padding, height and width.
SHAPES = {
    "ragged": (45, 70, 3, (1, 1), 1, 13, 10),
    "strided": (19, 33, 3, (2, 3), 1, 21, 19),
    "one pixel": (130, 9, 1, (1, 1), 0, 1, 1),
    "thin, even": (3, 16, 2, (1, 2), 0, 9, 23),
    "wide padding": (8, 8, 3, (2, 1), 4, 2, 5),
    "depthwise": (44, 0, 3, (2, 1), 1, 9, 11),
    "depthwise, large": (8, 0, 5, (1, 1), 2, 6, 7),
}
EPILOGUES = "shortcut", "mish", "swish", "logistic", "head", "bits", "activated shortcut", "scale"


def make_conv(channels, count, size, stride, padding):
    rng = np.random.default_rng(0)
    shape = (count, size, size, channels) if count else (channels, size, size, 1)
    weight = rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:])))
    scale, bias = np.ones(shape[0], np.float32), rng.random(shape[0], np.float32)
    return ConvSpec(weight, scale, bias, stride, padding, 0.1, depthwise=not count)


def with_scale(conv):
    return replace(conv, scale=np.random.default_rng(1).random(conv.count, np.float32))


def allocate_slice(shape, dtype, device):
    """Return a random buffer, and a slice of it that has at least eight channels on either side."""
    parent = allocate_buffer((shape[0], shape[1] + 23, *shape[2:]), dtype, device, 0, 8).normal_()
    return parent, parent.narrow(1, 8, shape[1])


def assert_only_the_slice_changed(parent, before, channels):
    for beside in slice(8), slice(8 + (channels + 7) // 8 * 8, None):
        assert torch.equal(parent[:, beside], before[:, beside]), "wrote outside the slice"


def check(path, shape, epilogue, dtype=torch.float16):
    (kernels, device), (channels, *_, height, width) = path, shape
    conv = make_conv(*shape[:5])
    if epilogue == "head":
        conv = replace(conv, head_activation=np.random.default_rng(1).random((3, conv.count), "f"))
    elif epilogue in ("mish", "swish", "logistic"):
        conv = replace(conv, activation=epilogue)
    elif epilogue == "activated shortcut":
        conv = replace(conv, slope_after_add=0.25)
    elif epilogue == "scale":
        conv = replace(with_scale(conv), rounding=Rounding(mean=1 - conv.bias))

    _, x = allocate_slice((2, channels, height, width), dtype, device)
    size = conv.infer_output_size(height, width)
    output_type = torch.float32 if epilogue == "head" else dtype
    parent, y = allocate_slice((2, conv.count, *size), output_type, device)
    before, residual = parent.clone(), y if "shortcut" in epilogue else None
    bits = allocate_buffer((2, count_words(conv.count), *size), torch.int32, device, halo=1).fill_(
        -1
    )
    want, _ = fused.fused_convolve(x, conv, residual)

    launch = kernels.conv(conv, x, residual, y, bits if epilogue == "bits" else None)
    launch.run()
    assert error(y, want) < TOLERANCE[dtype]
    assert epilogue != "bits" or torch.equal(bits, binary.pack_bits(y))
    assert_only_the_slice_changed(parent, before, conv.count)
    return launch.kernel


@pytest.mark.parametrize(("index", "tile"), list(enumerate(conv_tma._TILES)))
def test_each_tile(cuda_path, force_tile, index, tile):
    force_tile(tile)
    shape = [40, 24, 9][index % 3], tile.filters + 3, 3, (1, 1), 1, 17, tile.pixels // 16 + 1
    assert "wgmma" in check(cuda_path, shape, "shortcut")


@pytest.mark.parametrize("name", SHAPES)
def test_each_shape(cuda_path, force_tile, name):
    force_tile(conv_tma.Tile(1, 1, 1, 2))
    kernel = check(cuda_path, SHAPES[name], "shortcut")
    assert ("depthwise" if "depthwise" in name else "wgmma") in kernel


def test_a_depthwise_layer_with_a_scale(cuda_path):
    assert "depthwise" in check(cuda_path, SHAPES["depthwise"], "scale")


@pytest.mark.parametrize("epilogue", EPILOGUES[1:])
def test_each_epilogue(cuda_path, force_tile, epilogue):
    force_tile(conv_tma.Tile(1, 2, 1, 1))
    dtype = torch.bfloat16 if epilogue == "swish" else torch.float16
    assert "wgmma" in check(cuda_path, SHAPES["strided"], epilogue, dtype)


@pytest.mark.parametrize(
    ("tile", "capability", "shape", "epilogue"),
    [
        ((2, 1, 2, 2, 1, 32, 3, 1, 3), 86, SHAPES["ragged"], "activated shortcut"),
        ((1, 2, 2, 1, 1, 16, 2, 1, 3), 75, (20, 70, 3, (2, 1), 1, 31, 1), "bits"),
        ((2, 2, 1, 1, 4, 64, 3, 1, 3), 90, (70, 70, 3, (1, 1), 1, 4, 5), "shortcut"),
        ((2, 1, 2, 1, 2, 32, 2, 1, 1), 75, SHAPES["strided"], "mish"),
        ((1, 1, 2, 1, 1, 16, 5, 1, 1), 90, (20, 40, 1, (1, 1), 0, 9, 11), "head"),
        ((2, 1, 1, 1, 4, 128, 2, 1, 1), 86, SHAPES["one pixel"], "shortcut"),
        ((1, 1, 2, 1, 1, 16, 5, 1, 1), 80, SHAPES["wide padding"], "swish"),
        ((1, 1, 2, 1, 1, 16, 3, 1, 1), 86, SHAPES["thin, even"], "shortcut"),
        ((1, 1, 2, 1, 1, 16, 3, 1, 1), 86, SHAPES["thin, even"], "scale"),
    ],
)
def test_mma_on_awkward_shapes(cuda_path, force_mma, tile, capability, shape, epilogue):
    force_mma(conv_mma.Tile(*tile), capability)
    has_bf16 = driver.get_gpu_info(cuda_path[1]).capability >= 80
    dtype = torch.bfloat16 if epilogue == "swish" and has_bf16 else torch.float16
    assert "CUDA mma" in check(cuda_path, shape, epilogue, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("capability", [75, 86])
@pytest.mark.parametrize("tile", conv_mma._TILES, ids=lambda tile: "-".join(map(str, tile)))
def test_each_mma_tile(cuda_path, force_mma, tile, capability):
    force_mma(tile, capability)
    stride = (1, 1) if tile.taps > 1 else (1, 2)
    shape = 2 * tile.tile_k + 5, tile.filters + 3, 3, stride, 1, 37, tile.pixels // 8 + 1
    gpu = driver.get_gpu_info(cuda_path[1])
    if not conv_mma.shortlist_tiles(make_conv(*shape[:5]), torch.float16, 1, gpu):
        pytest.skip("the tile does not fit this architecture")
    assert "CUDA mma" in check(cuda_path, shape, "shortcut")


@pytest.mark.parametrize(
    ("name", "epilogue"), [("ragged", "shortcut"), ("one pixel", "bits"), ("thin, even", "head")]
)
def test_cudnn_with_our_epilogue(cuda_path, name, epilogue):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert "cuDNN" in check(cuda_path, SHAPES[name], epilogue, torch.float32)


@pytest.mark.gpu
def test_autotuning_preserves_the_residual_and_is_cached(cuda_path, tmp_path, monkeypatch):
    monkeypatch.setenv("DUSKNET_CACHE", str(tmp_path))
    monkeypatch.setattr(convolution, "_choices", {})
    fastest = check(cuda_path, SHAPES["ragged"], "shortcut")
    convolution._choices.clear()
    monkeypatch.delattr(convolution, "time_on_device")
    assert check(cuda_path, SHAPES["ragged"], "shortcut") == fastest


def test_a_first_layer_with_mish(cuda_path):
    conv = replace(with_scale(make_conv(3, 32, 3, (2, 2), 1)), activation="mish")
    x = torch.randn(2, 3, 9, 14).half()
    got, _ = run_conv(cuda_path, conv, x, torch.float16)
    assert error(got, fused.fused_convolve(x, conv, None)[0]) < TOLERANCE[torch.float16]


@pytest.mark.parametrize(
    ("shape", "pool_size"),
    [
        ((3, 40, 7, (2, 2), 3, 13, 33), 3),
        ((1, 16, 3, (1, 1), 1, 51, 19), 2),
        ((4, 9, 2, (1, 1), 0, 53, 15), 3),
        ((3, 8, 7, (1, 1), 3, 9, 11), 2),
        ((3, 8, 4, (2, 2), 2, 40, 14), 3),
        ((3, 8, 2, (3, 3), 0, 29, 14), 2),
    ],
)
@pytest.mark.parametrize("scaled", [False, True])
def test_mma_on_a_first_layer_with_its_pool(cuda_path, shape, pool_size, scaled):
    (kernels, device), conv = cuda_path, replace(make_conv(*shape[:5]), pool_size=pool_size)
    conv = with_scale(conv) if scaled else conv
    images = torch.randn(2, shape[0], *shape[5:])
    x = kernels.allocate_input(images.shape, device, conv.padding).copy_(images)
    want, _ = fused.fused_convolve(x, conv, None)
    parent, y = allocate_slice(want.shape, x.dtype, device)
    before = parent.clone()
    kernels.conv(conv, x, None, y, None).run()
    assert error(y, want) < TOLERANCE[x.dtype]
    assert_only_the_slice_changed(parent, before, conv.count)


def test_copying_outputs(cuda_path):
    kernels, device = cuda_path
    shapes = (2, 255, 3, 5), (2, 8, 1, 1), (2, 7, 9, 11)
    heads = [allocate_slice(shape, torch.float32, device)[1] for shape in shapes]
    copy = kernels.make_output_copier(heads)
    first, wanted = copy(), [head.clone() for head in heads]
    for head in heads:
        head.neg_()
    assert all(map(torch.equal, [*copy(), *first], [*heads, *wanted]))
    unsuitable = heads[0].half(), heads[0][..., :4], heads[0].flatten(1)
    assert not any(kernels.make_output_copier([x]) for x in unsuitable)


@pytest.mark.parametrize(
    "geometry", [(2, (2, 2), 1, 1), (2, (1, 1), 1, 1), (7, (1, 2), 6, 1), (1, (1, 1), 0, 3)]
)
def test_resampling(cuda_path, geometry):
    kernels, device = cuda_path
    _, x = allocate_slice((2, 21, 7, 9), torch.float16, device)
    want = fused.resample(x.sub_(3), *geometry)
    _, got = allocate_slice(want.shape, x.dtype, device)
    kernels.resample(x, got, *geometry).run()
    assert torch.equal(got, want)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_loading_floats(cuda_path, dtype):
    kernels, device = cuda_path
    x = torch.rand(7, 2, 9, 3).half().to(dtype).permute(1, 3, 0, 2)
    buffer = kernels.allocate_input(x.shape, device, 1)
    kernels.detection.make_image_writer(buffer).load(x)
    assert torch.equal(buffer.cpu(), x.half()) and buffer._base.count_nonzero() == x.count_nonzero()


@pytest.mark.parametrize("letter_box", [False, True])
@pytest.mark.parametrize(("count", "channels"), [(1, 3), (3, 1), (67, 3)])
def test_resizing_bytes(cuda_path, count, channels, letter_box):
    (kernels, device), rng = cuda_path, np.random.default_rng(0)
    sizes = ([(50, 31), (1, 90), (4, 5)] * count)[:count]
    images = [rng.integers(256, size=(h, w, 3), dtype=np.uint8)[::-1] for w, h in sizes]
    resizes = [Resize.from_sizes(size, (12, 8), letter_box) for size in sizes]
    buffer = kernels.allocate_input((count, channels, 8, 12), device, 1)
    packed, inner = upload_images(images, channels, device), [each.inner for each in resizes]
    kernels.detection.make_image_writer(buffer).resize(packed, sizes, inner, 0.5)
    inputs = (to_input(image, channels, torch.device("cpu")) for image in images)
    assert error(buffer, torch.cat([*map(Resize.apply, resizes, inputs)])) < 5e-4


def test_class_agnostic_nms(cuda_path):
    kernels, device = cuda_path
    boxes = torch.rand(2, 150, 4) * torch.tensor([0.5, 0.5, 0.2, 0.2]) + 0.2
    scores = torch.rand(2, 150, 3)
    select = kernels.detection.make_box_selector(scores.shape, device)
    got = select(boxes.to(device), scores.to(device), 0.4, 0.3, None, True)()
    np.testing.assert_equal(got, select_boxes(boxes, scores, 0.4, 0.3, None, agnostic=True))
    assert 5 < len(got[0][0]) < len(select_boxes(boxes, scores, 0.4, 0.3, None)[0][0]) / 2


@pytest.mark.parametrize(("nms", "beta"), [(0.3, None), (0.3, 0.6), (0, None)])
def test_selecting_boxes(cuda_path, nms, beta):
    kernels, device = cuda_path
    boxes = torch.rand(3, 150, 4) * torch.tensor([0.5, 0.5, 0.2, 0.2]) + 0.2
    scores = (torch.rand(3, 150, 3) * 50).round() / 50  # Rounding makes some scores tie.
    boxes[0, 3, 2], scores[1] = torch.inf, 0
    select = kernels.detection.make_box_selector(scores.shape, device)
    select(boxes.to(device), scores.to(device), 0.1, 0.9, None)
    got = select(boxes.to(device), scores.to(device), 0.4, nms, beta)()
    np.testing.assert_equal(got, select_boxes(boxes, scores, 0.4, nms, beta))
    assert len(got[0][0]) > 20 and not len(got[1][0])


def test_too_many_candidates_are_left_to_pytorch(cuda_path):
    kernels, device = cuda_path
    boxes, scores = torch.rand(2, 1025, 4, device=device), torch.ones(2, 1025, 1, device=device)
    select = kernels.detection.make_box_selector(scores.shape, device)
    assert select(boxes, scores, 0.5, 0.5, None)() is None
    scores[:, 7] = 0
    assert len(select(boxes, scores, 0.5, 0.5, None)()) == 2
