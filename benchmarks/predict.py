"""Time `dusknet predict` as a program: JPEG photos to JSON, and 1080p H.264 to annotated H.264."""

import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from io import BytesIO
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
from PIL import Image, ImageOps

import dusknet
from dusknet.devices import time_on_host
from dusknet.formats.images import read_image
from dusknet.formats.lists import list_images
from dusknet.formats.video import VideoReader, VideoWriter
from dusknet.inference.stream import read_images
from dusknet.model.layers.base import INPUT

_PHOTO_SIDE, _WIDTH, _HEIGHT, _FPS = 640, 1920, 1080, 30
_FRAMES_A_SHOT, _PAN_PIXELS = 60, 4
_SHORT_PHOTOS, _SHORT_FRAMES = 200, 60  # These fill a few batches, even on a GPU.
_MAX_ORIGINALS, _FRAMES_HELD = 200, 120


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("cfg", type=Path)
    parser.add_argument("weights", type=Path)
    parser.add_argument("images", type=Path, help="a folder to make the photos and the clip from")
    parser.add_argument("--photos", type=int, default=20_000, help="0 leaves out this job")
    parser.add_argument("--frames", type=int, default=3_000, help="0 leaves out this job")
    parser.add_argument("--parts", action="store_true", help="also time each part of a job alone")


def measure(cfg: Path, weights: Path, images: Path, photos: int, frames: int, parts: bool) -> None:
    originals = [Image.fromarray(read_image(x)) for x in list_images(images)[:_MAX_ORIGINALS]]
    model_words = str(cfg), str(weights)
    with TemporaryDirectory() as name:
        folder = Path(name)
        if photos:
            short = write_photos(folder / "short", originals, _SHORT_PHOTOS)
            long = write_photos(folder / "long", originals, photos)
            words = *model_words, "-json", str(folder / "found.json")
            rate = _time_job("photos", words, (short, _SHORT_PHOTOS), (long, photos))
            if parts:
                decoding = _time(lambda: sum(1 for _ in read_images(list_images(long), 64)))
                _print_parts(rate, decoding=decoding, network=_time_network(cfg, weights))
        if frames:
            short = write_clip(folder / "short.mp4", originals, _SHORT_FRAMES)
            long = write_clip(folder / "long.mp4", originals, frames)
            words = *model_words, "-out", str(folder / "boxed.mp4")
            rate = _time_job("frames", words, (short, _SHORT_FRAMES), (long, frames))
            if parts:
                decoding = _time(lambda: sum(1 for _ in VideoReader(long)))
                encoding = _time_encoding(long, folder / "copy.mp4")
                network = _time_network(cfg, weights)
                _print_parts(rate, decoding=decoding, network=network, encoding=encoding)


def write_photos(folder: Path, originals: list[Image.Image], count: int) -> Path:
    encoded = []
    for picture in originals:
        ImageOps.contain(picture, (_PHOTO_SIDE,) * 2).save(jpeg := BytesIO(), "JPEG", quality=95)
        encoded.append(jpeg.getvalue())
    folder.mkdir()
    for number, data in enumerate(islice(cycle(encoded), count)):
        (folder / f"{number:06}.jpg").write_bytes(data)
    return folder


def write_clip(path: Path, originals: list[Image.Image], count: int) -> Path:
    """Pan across each picture in turn, so that every frame differs from the last."""
    size = _WIDTH + _FRAMES_A_SHOT * _PAN_PIXELS, _HEIGHT
    shots = (np.asarray(ImageOps.fit(picture, size)) for picture in cycle(originals))
    lefts = range(0, _FRAMES_A_SHOT * _PAN_PIXELS, _PAN_PIXELS)
    with VideoWriter(path, fps=_FPS) as writer:
        for pixels in islice((shot[:, x : x + _WIDTH] for shot in shots for x in lefts), count):
            writer.write(pixels)
    return path


def _time_job(
    unit: str, words: tuple[str, ...], short: tuple[Path, int], long: tuple[Path, int]
) -> float:
    """Print a job's rates. Return the rate once running, which subtracts a short run's time."""

    def run(source: Path) -> float:
        start = perf_counter()
        command = sys.executable, "-m", "dusknet", "predict", *words, str(source)
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr}")
        return perf_counter() - start

    first, brief, whole = run(short[0]), run(short[0]), run(long[0])
    running = (long[1] - short[1]) / (whole - min(first, brief))
    print(
        f"{long[1]:,} {unit} in {whole:.1f} s: {long[1] / whole:,.1f} a second with start-up, "
        f"and {running:,.1f} once running. {short[1]} {unit} take {brief:.1f} s, "
        f"and {first:.1f} s with the kernel caches as they were"
    )
    return running


def _time(work: Callable[[], int]) -> float:
    """Return the seconds for each of the items that `work` handles and counts."""
    start, count = perf_counter(), work()
    return (perf_counter() - start) / count


def _time_network(cfg: Path, weights: Path) -> float:
    """Return the seconds for each image of a full batch, without resizing and NMS."""
    model = dusknet.load(cfg, weights)
    size = model.detector.batch_size
    with model.engine.plan((size, *model.engine.net.shapes[INPUT])) as plan:
        return time_on_host(lambda: plan.run(list), model.device, runs=20) / size


def _time_encoding(clip: Path, path: Path) -> float:
    with VideoReader(clip) as video:
        frames = [frame.pixels for frame in islice(video, _FRAMES_HELD)]

    def encode() -> int:
        with VideoWriter(path, fps=_FPS) as writer:
            for pixels in frames * 2:
                writer.write(pixels)
        return 2 * len(frames)

    return _time(encode)


def _print_parts(rate: float, **seconds: float) -> None:
    listed = ", ".join(f"{name} {1000 * each:.2f} ms" for name, each in seconds.items())
    share = rate * sum(seconds.values())
    print(f"  Alone, on all cores: {listed}. The job runs at {share:.0%} of the rate of their sum")
