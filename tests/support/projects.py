"""Small networks and data sets for tests."""

import numpy as np
from PIL import Image

from dusknet import Network

COLOURS = "red", "green", "blue"
TINY_CFG = """\
[net]
batch=4
subdivisions=2
width=64
height=32
channels=3
learning_rate=0.001
max_batches=6

[convolutional]
batch_normalize=1
filters=8
size=3
stride=2
pad=1
activation=leaky

[maxpool]
size=2
stride=2

[convolutional]
batch_normalize=1
filters=8
size=3
stride=2
pad=1
activation=mish

[convolutional]
filters=14
size=1
activation=linear

[yolo]
anchors=10,10, 24,16
num=2
classes=2
"""


def write_tiny_project(folder, images=6):
    """Write a detector and black images with one box each: red for class 0, green for class 1."""
    (folder / "images").mkdir()
    rng = np.random.default_rng(0)
    for number in range(images):
        pixels = np.zeros((60, 80, 3), np.uint8)
        left, top, class_id = rng.integers(5, 45), rng.integers(5, 30), number % 2
        pixels[top : top + 24, left : left + 28, class_id] = 255
        Image.fromarray(pixels).save(folder / f"images/{number}.png")
        box = f"{class_id} {(left + 14) / 80} {(top + 12) / 60} {28 / 80} {24 / 60}\n"
        (folder / f"images/{number}.txt").write_text(box)
    (folder / "list.txt").write_text("".join(f"images/{n}.png\n" for n in range(images)))
    (folder / "obj.names").write_text("red\ngreen\n")
    (folder / "obj.data").write_text("classes=2\ntrain=list.txt\nvalid=list.txt\nnames=obj.names\n")
    (folder / "net.cfg").write_text(TINY_CFG)
    Network.from_cfg(folder / "net.cfg").save_weights(folder / "net.weights")


def cfg_text(*sections):
    """Make a cfg from one string for each section. A repeated key overrides the earlier one."""
    text = ""
    for name, *pairs in map(str.split, sections):
        options = dict(pair.split("=") for pair in pairs)
        text += name + "\n" + "".join(f"{key}={value}\n" for key, value in options.items())
    return text


ALIGNED_CFG = cfg_text(
    "[net] batch=4 width=64 height=64 channels=3 letter_box=1 adamw=1 learning_rate=0.02",
    *["[convolutional] batch_normalize=1 filters=16 size=3 stride=2 pad=1 activation=swish"] * 3,
    "[convolutional] batch_normalize=1 filters=16 size=3 pad=1 activation=swish",
    "[convolutional] filters=6 activation=linear",
    "[yolo] anchors=24,24 num=1 classes=1 scale_x_y=8 assigner=task_aligned",
).replace("[net]", "[net]\npolicy=linear\nema_decay=0.99\nbn_momentum=0.1\nmosaic=1\nzoom=0.2")


def write_classifier_project(folder):
    """Write a classifier and noisy images of three colours, in a folder for each colour."""
    rng, paths = np.random.default_rng(0), []
    for number in range(12):
        paths.append(f"classification/{COLOURS[number % 3]}/{number}.png")
        pixels = rng.integers(60, size=(20, 24 + number, 3), dtype=np.uint8)
        pixels[..., number % 3] += 180
        (folder / paths[-1]).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / paths[-1])
    (folder / "list.txt").write_text("\n".join(paths))
    (folder / "labels.txt").write_text("\n".join(COLOURS))
    (folder / "c.data").write_text(
        "train=list.txt\nvalid=list.txt\ntest=list.txt\nlabels=labels.txt"
    )
    (folder / "c.cfg").write_text(
        cfg_text(
            "[net] batch=8 width=14 height=14 channels=3 max_batches=60 learning_rate=0.03",
            "[convolutional] filters=8 size=3 activation=leaky",
            "[convolutional] batch_normalize=1 filters=3 activation=linear",
            "[avgpool]",
            "[softmax]",
        )
    )


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))


def network_from(folder, text, **options):
    (folder / "made.cfg").write_text(text)
    return Network.from_cfg(folder / "made.cfg", **options)
