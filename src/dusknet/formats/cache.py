"""The cache folder, and downloading files into it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dusknet.errors import DusknetError, describe_os_error

_CHUNK_BYTES = 2**16


@dataclass(frozen=True)
class RemoteFile:
    url: str
    size: int
    sha256: str


def get_cache_folder() -> Path:
    if chosen := os.environ.get("DUSKNET_CACHE"):
        return Path(chosen)
    # Path.home would raise for a user who has no home directory, but expanduser does not.
    home = os.path.expanduser("~")  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or Path(home, ".cache"), "dusknet")


def download_files(files: Mapping[Path, RemoteFile]) -> None:
    """Download each file to its path, unless a copy with the right checksum is there already."""
    import pooch
    import requests

    pending = dict(files)
    for path, file in files.items():
        try:
            pooch.retrieve(
                file.url, file.sha256, path.name, path.parent, downloader=_Downloader(file.size)
            )
        except requests.RequestException as error:
            # The error's own text is a chain of urllib3's objects, so only its kind is shown.
            answer = error.response
            reason = type(error).__name__ if answer is None else f"HTTP {answer.status_code}"
            cause = f"cannot download {file.url} ({reason}). {_explain_manual_download(pending)}"
            raise DusknetError(cause) from error
        except ValueError as error:
            cause = f"the download of {file.url} was discarded, because its SHA-256 is not"
            advice = "It was damaged on the way, or the file at that address has changed"
            raise DusknetError(f"{cause} {file.sha256}. {advice}") from error
        except OSError as error:
            # pooch may wrap the system's error in one of its own, which gives no reason.
            first = error.__context__ if isinstance(error.__context__, OSError) else error
            cause = f"cannot be downloaded: {describe_os_error(first)}"
            raise DusknetError(f"{cause}; DUSKNET_CACHE sets the folder", path) from error
        del pending[path]


@dataclass(frozen=True)
class _Downloader:
    """pooch's downloader, with a progress bar that only a terminal or a notebook shows."""

    size: int

    def __call__(self, url: str, *arguments: object) -> None:
        import pooch
        from tqdm.auto import tqdm  # type: ignore[import-untyped]

        with tqdm(total=self.size, unit="B", unit_scale=True, leave=False, disable=None) as bar:
            pooch.HTTPDownloader(bar, _CHUNK_BYTES)(url, *arguments)


def _explain_manual_download(files: Mapping[Path, RemoteFile]) -> str:
    import pooch

    lines = ["Try again, or download these files elsewhere and save them as shown:"]
    for path, file in files.items():
        if not path.is_file():
            lines.append(f"  {file.url}\n    as {path}")
        elif pooch.file_hash(path) != file.sha256:
            lines.append(f"  {file.url}\n    as {path}, where the file has the wrong checksum")
    return "\n".join(lines)
