"""Short videos for the tiny detector."""

import numpy as np

from dusknet.formats.video import VideoWriter


def draw_frame(number):
    """A red box that moves right by two pixels in each frame."""
    pixels = np.zeros((60, 80, 3), np.uint8)
    pixels[20:40, 2 * number : 2 * number + 20, 0] = 255
    return pixels


def write_clip(path, frames=5):
    with VideoWriter(path, fps=10) as writer:
        for number in range(frames):
            writer.write(draw_frame(number))
    return path


def find_red_box(_, images, options):
    """A stand-in for `Detector.predict` that finds the box of `draw_frame` exactly."""
    from dusknet.formats.boxes import Boxes

    def find(pixels):
        height, width = pixels.shape[:2]
        rows, columns = np.nonzero(pixels[..., 0] > 128)
        if not len(rows):
            return Boxes(
                np.zeros((0, 4), "f4"), np.zeros(0, "f4"), *np.zeros((2, 0), int), (width, height)
            )
        box = np.float32([[columns.mean(), rows.mean(), np.ptp(columns), np.ptp(rows)]])
        return Boxes(
            box / np.float32([width, height] * 2),
            np.float32([0.9]),
            *np.zeros((2, 1), int),
            (width, height),
        )

    return [*map(find, images)]
