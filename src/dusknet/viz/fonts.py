"""Finding fonts for class names in any script.

ASCII is drawn with Pillow's own font. For other letters matplotlib is imported, once: it ships
DejaVu Sans, which covers Latin, Greek and Cyrillic, and it finds the system's fonts.
"""

from contextlib import suppress
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path
from string import digits

from PIL import ImageFont

from dusknet.log import warn_once

Font = ImageFont.FreeTypeFont
_STYLES = "bold", "italic", "oblique", "light", "thin", "black", "serif", "mono", "condensed"


def replace_undrawable(name: str, class_id: int) -> str:
    """Return the name, or the class's number if no font has its letters."""
    if name.isascii() or list_font_files(name) is not None:
        return name
    warn_once("Some class names are drawn as numbers, because no installed font has their letters")
    return str(class_id)


@lru_cache(4096)
def list_font_files(text: str) -> tuple[str, ...] | None:
    """Return the font file for each character, or None if some character has none."""
    if whole := _find_font("".join(sorted(set(text)))):
        return (whole,) * len(text)
    files = tuple(filter(None, map(_find_font, text)))
    return files if len(files) == len(text) else None


def split_by_font(text: str, size: int) -> list[tuple[str, Font]]:
    """Split a line into runs that one font can draw."""
    # All digits are looked up, so that a name hits the cache whatever score follows it.
    characters = "".join(sorted({*text, *digits}))
    if text.isascii() or not (files := list_font_files(characters)):
        return [(text, _load_font(None, size))]
    by_character = dict(zip(characters, files, strict=True))
    runs = groupby(text, by_character.__getitem__)
    return [("".join(run), _load_font(file, size)) for file, run in runs]


def register_families(text: str) -> list[str]:
    """Make the fonts for a text known to matplotlib, and return the names of their families."""
    return [*map(_register_family, dict.fromkeys(list_font_files(text) or ()))]


@cache
def _register_family(file: str) -> str:
    from matplotlib.font_manager import FontProperties, fontManager

    fontManager.addfont(file)
    return FontProperties(fname=file).get_name()


@lru_cache(64)
def _load_font(file: str | None, size: int) -> Font:
    font = ImageFont.truetype(file, size) if file else ImageFont.load_default(size)
    assert isinstance(font, Font)
    return font


@lru_cache(4096)
def _find_font(characters: str) -> str | None:
    from matplotlib import get_data_path

    bundled = str(Path(get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
    if _has_glyphs(bundled, characters):
        return bundled
    return next((file for file in _list_system_fonts() if _has_glyphs(file, characters)), None)


@cache
def _list_system_fonts() -> list[str]:
    """List the system's font files, the plainest styles first."""
    from matplotlib.font_manager import findSystemFonts

    # Last Resort has every character, but only as a box that names its script.
    files = [file for file in findSystemFonts() if "lastresort" not in file.lower()]
    return sorted(files, key=lambda f: (sum(style in Path(f).name.lower() for style in _STYLES), f))


def _has_glyphs(file: str, characters: str) -> bool:
    from matplotlib.ft2font import FT2Font

    with suppress(OSError, RuntimeError):  # The file may be damaged.
        font = FT2Font(file)
        return font.scalable and all(font.get_char_index(ord(each)) for each in characters)
    return False
