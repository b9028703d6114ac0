"""Running a detector or classifier on many images in batches, while other threads decode them."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from itertools import islice
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
import torch

from dusknet.data.prefetch import Prefetcher, count_cores, map_ahead, read_ahead
from dusknet.errors import DusknetError, StrPath
from dusknet.formats.images import Pixels, read_image
from dusknet.formats.video import VideoFrame, VideoReader
from dusknet.kernels.cpu.openmp import limit_spinning
from dusknet.log import WarningCounter
from dusknet.model.settings import Settings

Options = TypeVar("Options", contravariant=True)
Result = TypeVar("Result")
Key = TypeVar("Key")

_CPU_BATCH_PIXELS, _GPU_BATCH_PIXELS, _MAX_BATCH_SIZE = 4 * 416**2, 32 * 416**2, 64
# These limits cap the memory that decoded images take, however large the photos are.
_BATCH_BYTES, _READ_AHEAD_BYTES = 128 << 20, 256 << 20
_BLANK = np.zeros((1, 1, 3), np.uint8)
_SETUP_BATCHES, _OVERLAPPED_BATCHES = 2, 2


class Predictor(Protocol[Options, Result]):
    """Turns a batch of RGB images into a result for each. See `Detector` and `Classifier`."""

    batch_size: int

    def predict(self, images: Sequence[Pixels], options: Options, /) -> list[Result]: ...


def stream(
    predictor: Predictor[Options, Result],
    batches: Iterable[list[tuple[Key, Pixels]]],
    options: Options,
    overlap: bool = False,
) -> Generator[tuple[tuple[Key, Pixels], Result], None, None]:
    """Yield each image with its result.

    With `overlap`, which suits a GPU, batches run on other threads. One is then uploaded while
    another is on the device and the caller handles a third.
    """

    def predict(
        job: tuple[list[tuple[Key, Pixels]], int],
    ) -> Iterator[tuple[tuple[Key, Pixels], Result]]:
        batch, padding = job
        results = predictor.predict([pixels for _, pixels in batch] + [_BLANK] * padding, options)
        return zip(batch, results[: len(batch)], strict=True)

    jobs = _choose_padding(batches)
    # The first batches time kernels and capture the CUDA graph, which an upload must not disturb.
    for job in islice(jobs, _SETUP_BATCHES if overlap else None):
        yield from predict(job)
    if overlap:
        with closing(map_ahead(predict, jobs, _OVERLAPPED_BATCHES)) as ahead:
            for results in ahead:
                yield from results


def stream_images(
    predictor: Predictor[Options, Result],
    images: Iterable[tuple[Key, Pixels]],
    options: Options,
    *,
    live: bool = False,
    overlap: bool = False,
) -> Generator[tuple[Key, Result], None, None]:
    """Yield each image's key and result, while another thread gathers the next batch.

    `live` images run one at a time instead, because reading ahead would add latency.
    """
    batches = batch_images(images, 1 if live else predictor.batch_size)
    with (
        # On a CPU, a spinning thread would hold a core that decoding or encoding needs.
        nullcontext() if live or overlap else limit_spinning(),
        closing(batches if live else read_ahead(batches)) as ready,
        closing(stream(predictor, ready, options, overlap and not live)) as results,
    ):
        for (key, _), result in results:
            yield key, result


def stream_frames(
    predictor: Predictor[Options, Result],
    video: VideoReader,
    options: Options,
    step: int = 1,
    overlap: bool = False,
) -> Generator[tuple[VideoFrame, Result], None, None]:
    """Yield every `step`th frame of a video with its result."""
    frames = ((frame, frame.pixels) for frame in islice(video, 0, None, step))
    return stream_images(predictor, frames, options, live=video.live, overlap=overlap)


def stream_files(
    predictor: Predictor[Options, Result], paths: Sequence[Path], options: Options
) -> Iterator[tuple[int, Result]]:
    """Yield each file's index and result. An unreadable file is skipped with a warning."""
    with closing(_skip_unreadable(paths, predictor.batch_size)) as images:
        batches = batch_images(images, predictor.batch_size)
        for (index, _), result in stream(predictor, batches, options):
            yield index, result


def read_images(
    paths: Sequence[StrPath], batch_size: int
) -> Generator[Pixels | DusknetError, None, None]:
    """Decode files on other threads. Yield each one's pixels, or the reason why it has none."""

    def try_to_read(path: StrPath) -> Pixels | DusknetError:
        try:
            return read_image(path)
        except DusknetError as error:
            return error

    def count_bytes(result: Pixels | DusknetError) -> int:
        return 0 if isinstance(result, DusknetError) else result.nbytes

    ahead = max(2 * batch_size, count_cores())
    return iter(Prefetcher(try_to_read, paths, count_bytes, ahead, _READ_AHEAD_BYTES))


def choose_batch_size(settings: Settings, device: torch.device) -> int:
    pixels = _CPU_BATCH_PIXELS if device.type == "cpu" else _GPU_BATCH_PIXELS
    return min(_MAX_BATCH_SIZE, max(1, pixels // (settings.width * settings.height)))


def batch_images(
    images: Iterable[tuple[Key, Pixels]], size: int
) -> Generator[list[tuple[Key, Pixels]], None, None]:
    """Group images into batches of `size`, or of fewer where that would take too much memory.

    Each batch size is compiled separately, so a reduced batch's size is always a power of two.
    """
    batch: list[tuple[Key, Pixels]] = []
    batch_bytes = 0
    for image in images:
        batch.append(image)
        batch_bytes += image[1].nbytes
        while len(batch) == size or batch_bytes > _BATCH_BYTES:
            count = size if len(batch) == size else 1 << (len(batch).bit_length() - 1)
            yield batch[:count]
            del batch[:count]
            batch_bytes = sum(pixels.nbytes for _, pixels in batch)
    if batch:
        yield batch


def _choose_padding(batches: Iterable[list[Key]]) -> Iterator[tuple[list[Key], int]]:
    """Yield each batch with the number of blank images that make it as large as an earlier one.

    A short last batch then needs no plan of its own, which takes far longer to build than to run.
    """
    sizes: set[int] = set()
    for batch in batches:
        size = min((each for each in sizes if each >= len(batch)), default=len(batch))
        sizes.add(size)
        yield batch, size - len(batch)


def _skip_unreadable(
    paths: Sequence[Path], batch_size: int
) -> Generator[tuple[int, Pixels], None, None]:
    results, any_readable = read_images(paths, batch_size), False
    with WarningCounter(all_ranks=True) as warnings, closing(results):
        for index, result in enumerate(results):
            if isinstance(result, DusknetError):
                warnings.warn("unreadable images", f"{result}; skipped")
            else:
                any_readable = True
                yield index, result
    if paths and not any_readable:
        raise DusknetError(f"none of the {len(paths)} images can be read")
