"""Reading each file of a folder that may hold labels, and explaining why none gave a box."""

from pathlib import Path

from dusknet.errors import DusknetError, add_location
from dusknet.formats.annotations.base import Annotation, NotLabels
from dusknet.formats.annotations.readers import SYNTAXES, read_annotations
from dusknet.formats.annotations.text import DARKNET_OUTLINES, read_without_keypoints
from dusknet.formats.data_yaml import DataYaml, is_data_yaml
from dusknet.formats.lists import parse_split_name
from dusknet.log import WarningCounter
from dusknet.project.class_names import is_names_file
from dusknet.project.import_labels.match import ImageIndex, Match, group_by
from dusknet.project.layout import FolderContents

_FILES_SHOWN = 8


class NoLabels(DusknetError):
    """No file in a folder is a label file with boxes, so its images may be a classifier's."""

    has_sidecars = False
    """Whether some images have a file of their own, which may be labels in an unknown format."""


class LabelFiles:
    """The annotations in a folder, and the reason for each file that gave none."""

    def __init__(
        self, contents: FolderContents, index: ImageIndex, warnings: WarningCounter
    ) -> None:
        self.annotations: list[Annotation] = []
        self.unreadable: dict[Path, str] = {}
        """For each image whose own label file cannot be read, the reason."""
        self._folder = contents.folder
        self._damaged: list[str] = []
        self._unknown: list[str] = []
        for path in contents.files:
            if path.suffix.lower() in SYNTAXES:
                self._read(path, index, warnings)

    def drop_keypoints(self, files: list[Path]) -> None:
        """Read supposed outlines again, if a data.yaml among `files` says they are keypoints."""
        outlines = [each for each in self.annotations if each.format is DARKNET_OUTLINES]
        if outlines and any(DataYaml(path).has_keypoints for path in filter(is_data_yaml, files)):
            again = {each: read_without_keypoints(each.source) for each in outlines}
            self.annotations = [again.get(each, each) for each in self.annotations]

    def explain_no_boxes(self, matches: list[Match]) -> DusknetError:
        matched = {match.annotation for match in matches}
        faults, others = list(self._damaged), list[str]()
        for path, group in group_by(self.annotations, lambda each: each.source).items():
            if lost := next((each for each in group if each.boxes and each not in matched), None):
                faults.append(add_location(f"no image matches {lost.image_names[0]}", path))
            elif flawed := next((each for each in group if each.problems), None):
                cause, line = flawed.problems[0]
                (faults if flawed in matched else others).append(add_location(cause, path, line))
            else:
                others.append(add_location("has no boxes", path))
        reasons = faults + others + self._unknown
        if len(reasons) > _FILES_SHOWN:
            reasons[_FILES_SHOWN:] = [f"and {len(reasons) - _FILES_SHOWN} more files"]
        cause = "holds no boxes" + (". These files gave none:" if reasons else " in any file")
        cause = "\n  ".join([cause, *reasons])
        if faults:
            return DusknetError(cause, self._folder)
        error = NoLabels(cause, self._folder)
        error.has_sidecars = bool(self.unreadable)
        return error

    def _read(self, path: Path, index: ImageIndex, warnings: WarningCounter) -> None:
        namesakes = next(iter(index.find(path.stem, path)), [])
        is_text = path.suffix.lower() == ".txt"
        if is_text and not namesakes and (is_names_file(path) or parse_split_name(path.stem)):
            return
        try:
            self.annotations += read_annotations(path)
        except NotLabels as error:
            self._unknown.append(str(error))
            if not is_names_file(path):
                self.unreadable |= dict.fromkeys(namesakes, str(error))
        except DusknetError as error:
            if not (namesakes or is_text):  # It may hold the labels of many images.
                raise
            self._damaged.append(str(error))
            self.unreadable |= dict.fromkeys(namesakes, add_location("is damaged", path))
            warnings.warn("unreadable label files", f"{error}; skipped")
