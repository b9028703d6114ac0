"""Time the loader with its cache off, on the training list and on a longer list of copies."""

import resource
import shutil
from argparse import ArgumentParser
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from dusknet import Network
from dusknet.data.datasets import LabelledImages, read_labelled_images
from dusknet.data.loader import LoaderConfig, load_detection_batches
from dusknet.devices import choose_device, choose_dtype
from dusknet.formats.datafile import DataFile
from dusknet.inference.detector import get_head_options

_WARM_UP = 10


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path)
    parser.add_argument("cfg", type=Path)
    parser.add_argument("--batches", type=int, default=200)
    parser.add_argument("--longer", type=int, default=10, help="times as many image files")


def measure(data: Path, cfg: Path, batches: int, longer: int) -> None:
    images = read_labelled_images(DataFile(data).find_file("train"), None)
    with TemporaryDirectory() as folder:
        copies = [
            Path(shutil.copyfile(image, Path(folder, f"{number}{image.suffix}")))
            for number, image in enumerate(images.images * longer)
        ]
        for each in images, LabelledImages(copies, images.labels * longer):
            # Each list gets a process of its own, so that their peak memory is measured apart.
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                rate, peak = process.submit(_time_loader, each, cfg, batches).result()
            print(f"{len(each)} files: {rate:,.0f} images/s, peak resident memory {peak} MiB")


def _time_loader(images: LabelledImages, cfg: Path, batches: int) -> tuple[float, int]:
    net, device = Network.from_cfg(cfg), choose_device(None)
    config = LoaderConfig(
        range(_WARM_UP + batches), device, choose_dtype(None, device), 0, cache_bytes=0
    )
    loader = load_detection_batches(images, net.settings, get_head_options(net), config)
    for number, (pixels, _) in enumerate(loader, 1):
        pixels[0, 0, 0, 0].item()  # This waits until the batch is ready on the device.
        if number == _WARM_UP:
            start = perf_counter()
    rate = batches * net.settings.batch / (perf_counter() - start)
    return rate, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
