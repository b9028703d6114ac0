"""Compile every Triton kernel that training launches, for a GPU that need not be present.

Triton's interpreter accepts code that its compiler refuses, so interpreted tests are not enough.
This script prints each launch's kernel and its bytes of shared memory. It fails if a new input
size, as with `random=1`, compiles anything more.

Usage: compile_kernels.py CAPABILITY SHARED_BYTES PRECISION [blocks | READERS...]

Run it in a tiny project, with DUSKNET_KERNELS=triton. With `blocks`, it compiles only the largest
tiles of the convolutions. With READERS, it compiles only batch norm's backward pass, for an output
that is read by that many layers.
"""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from projects import TINY_CFG, network_from
from triton.backends.compiler import GPUTarget

from dusknet import Trainer
from dusknet.data.datasets import read_labelled_images
from dusknet.data.loader import LoaderConfig, load_detection_batches
from dusknet.devices import PRECISIONS
from dusknet.kernels.triton import hardware
from dusknet.kernels.triton.batch_norm import sum_gradients
from dusknet.ops.convolve import ConvBlock, Geometry

VARIANTS = [
    ("", ""),
    ("adam=1", "iou_loss=ciou iou_thresh=0.2"),
    ("adamw=1\nclip_norm=10", "iou_loss=giou new_coords=1 objectness_smooth=1 focal_loss=1"),
    ("", "assigner=task_aligned"),
    ("", "assigner=task_aligned iou_loss=ciou"),
]

# Each row has a layer's channels, filters, size and stride.
LARGEST_BLOCKS = [(3, 64, 7, 2), (64, 128, 1, 1), (128, 128, 1, 1), (32, 64, 3, 2)]

target = GPUTarget("cuda", int(sys.argv[1]), 32)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
)
hardware.INTERPRETER = hardware.Gpu(target.arch, 2, int(sys.argv[2]))
launch, compiled = triton.JITFunction.run, set()


def compile_only(kernel, *arguments, **options):
    result = launch(kernel, *arguments, **options | {"warmup": True})
    compiled.add(result.asm["cubin"])
    print(kernel.__name__, result.metadata.shared)


def compile_training(precision):
    for net_options, yolo_options in VARIANTS:
        cfg = TINY_CFG.replace("[net]", f"[net]\n{net_options}") + "\n".join(yolo_options.split())
        net = network_from(Path(), cfg)
        data = read_labelled_images(Path("list.txt"), 2)
        config = LoaderConfig(range(1), torch.device("cpu"), PRECISIONS[precision], seed=0)
        ((images, truth),) = load_detection_batches(
            data, net.settings, net.layers[-1].options, config
        )
        trainer = Trainer(net, precision=precision)
        trainer.step(images, truth)
        count = len(compiled)
        for size in (96, 96), (160, 224), (416, 608):
            trainer.step(torch.rand(*images.shape[:2], *size), truth)
        assert len(compiled) == count


def compile_batch_norm_backward(precision, readers):
    x = torch.zeros(2, 8, 8, 64, dtype=PRECISIONS[precision]).permute(0, 3, 1, 2)
    sum_gradients(x, [(0, x)] * readers, torch.zeros(4, 64), "leaky").materialize()


def compile_largest_blocks(precision):
    from dusknet.ops.conv_block import run_conv_block

    for channels, filters, size, stride in LARGEST_BLOCKS:
        x = torch.zeros(2, channels, 8, 8, dtype=PRECISIONS[precision], requires_grad=channels > 3)
        weight = torch.zeros(filters, channels, size, size, requires_grad=True)
        row, geometry = torch.zeros(filters), Geometry((stride, stride), size // 2)
        block = ConvBlock(x, weight, row, row, geometry, "leaky", (row, row), 0.1, False)
        (y,), _ = run_conv_block(block, [(0, block.allocate(filters))])
        y.sum().backward()


triton.JITFunction.run = compile_only
precision, *rest = sys.argv[3:]
if rest == ["blocks"]:
    compile_largest_blocks(precision)
elif rest:
    for readers in rest:
        compile_batch_norm_backward(precision, int(readers))
else:
    compile_training(precision)
