"""The progress of `Model.predict`: a bar on a terminal, and otherwise a line now and then."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from time import monotonic
from typing import TYPE_CHECKING

from dusknet.api.stream import Frame
from dusknet.errors import StrPath
from dusknet.formats.sources import Source
from dusknet.log import replace_controls

if TYPE_CHECKING:
    from rich.progress import Progress

_SECONDS_BETWEEN_BARS, _SECONDS_BETWEEN_LINES = 0.25, 10


class PredictProgress(ExitStack):
    """Follows the photos as a whole, and each video by itself. It prints to standard error."""

    def __init__(self, sources: list[Source], quiet: bool) -> None:
        super().__init__()
        self._photos = sum(not (each.is_video or each.error) for each in sources)
        self._quiet, self._is_terminal = quiet, bool(sys.stderr and sys.stderr.isatty())
        self._interval = _SECONDS_BETWEEN_BARS if self._is_terminal else _SECONDS_BETWEEN_LINES
        self._bar: Progress | None = None
        self._photos_done = self._frames_done = 0
        self._started_at = self._shown_at = monotonic()
        self._video: object = None
        self._first = 0, self._started_at

    def advance(self, frame: Frame) -> None:
        now = monotonic()
        if frame.video is not self._video or not self._photos_done + self._frames_done:
            # Measure the rate from here, so that compiling and other sources do not count.
            self._video, self._first, self._shown_at = frame.video, (frame.number, now), now
        self._frames_done += frame.video is not None
        self._photos_done += frame.video is None
        if now - self._shown_at > self._interval and not self._quiet:
            self._shown_at = now
            self._show(frame, (frame.number - self._first[0]) / (now - self._first[1]))

    def print_summary(self, written: Sequence[StrPath]) -> None:
        counts = (self._photos_done, "photo"), (self._frames_done, "frame")
        done = " and ".join(f"{n:,} {unit}{'s' * (n != 1)}" for n, unit in counts if n)
        wrote = f"; wrote {', '.join(map(str, written))}" if written else ""
        _print(f"{done or 'No photos'} in {monotonic() - self._started_at:.1f} s{wrote}")

    def _show(self, frame: Frame, rate: float) -> None:
        total = frame.video.frame_count if frame.video else self._photos
        text = f"{frame.video.name}: frame" if frame.video else "Photo"
        text += f" {frame.number:,}{f' of {total:,}' if total else ''}, {rate:,.1f} a second"
        if total and rate:
            text += f", {timedelta(seconds=round(max(0, total - frame.number) / rate))} left"
        if not self._is_terminal:
            _print(text)
            return
        bar = self._bar = self._bar or self._start_bar()
        bar.reset(
            bar.task_ids[0],
            total=total or 1,
            completed=frame.number if total else 0,
            description=replace_controls(text),
        )

    def _start_bar(self) -> "Progress":
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        bar = Progress(
            *(BarColumn(None), TextColumn("{task.description}", markup=False)),
            console=Console(
                stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True
            ),
            auto_refresh=False,
            transient=True,
            redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
        )
        bar.add_task("")
        return self.enter_context(bar)


def _print(text: str) -> None:
    with suppress(OSError):  # Progress that cannot be printed must not end a run.
        print(replace_controls(text), file=sys.stderr, flush=True)
