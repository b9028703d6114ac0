"""What `dusknet train` makes of its best validation: a default threshold, and the HTML report.

Neither is worth losing a trained model for, so any failure here is only a warning.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from dusknet.api.evaluate import ClassifierReport, DetectorReport
from dusknet.log import log
from dusknet.project.run_folder import RunFolder

Report = DetectorReport | ClassifierReport
Say = Callable[[str], None]


def choose_thresh(report: Report) -> float | None:
    """Return the threshold with the best F1, or None if the model should keep the one it has."""
    with _warn_on_failure("the best threshold is not stored"):
        if isinstance(report, DetectorReport) and report.is_thresh_reliable:
            return report.best_thresh
    return None


def write_report(report: Report, folder: RunFolder, data: Path, say: Say) -> None:
    with _warn_on_failure("the model is saved, but its report is not"):
        if isinstance(report, DetectorReport):
            say(_describe_thresh(report))
        replace(report, model=str(folder.model), data=str(data)).save_html(folder.report)
        say(f"Open {folder.report} to see where it fails")


def _describe_thresh(report: DetectorReport) -> str:
    if report.is_thresh_reliable:
        return f"Its default threshold is {report.best_thresh}, where F1 is best ({report.f1:.3f})"
    return "Its default threshold is not tuned, because too few objects were labelled or found"


@contextmanager
def _warn_on_failure(message: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning(f"{message}: {error}")
