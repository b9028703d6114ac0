"""Class names are drawn in any script that a font covers."""

from pathlib import Path

import numpy as np
import pytest
from matplotlib import get_data_path

from dusknet.viz import fonts
from dusknet.viz.draw import draw_truth
from dusknet.viz.plots import plot_confusion


def draw(name):
    truth = np.float32([[0.5, 0.6, 0.8, 0.4, 1]])
    return draw_truth(np.zeros((60, 80, 3), np.uint8), truth, ["first", name]).tobytes()


@pytest.fixture(autouse=True)
def no_system_fonts(monkeypatch):
    monkeypatch.setattr(fonts, "_list_system_fonts", list)
    yield
    fonts.list_font_files.cache_clear()
    fonts._find_font.cache_clear()


@pytest.mark.parametrize(("first", "second"), [("żółć", "ęąśń"), ("γάτα", "ψάρι"), ("жук", "лёд")])
def test_latin_greek_and_cyrillic_need_no_system_font(first, second, caplog):
    assert len({draw(first), draw(second), draw("1")}) == 3 and not caplog.text


def test_a_name_without_a_font_is_drawn_as_its_number(caplog):
    assert draw("火星") == draw("冰霜") == draw("1")
    assert caplog.text.count("drawn as numbers") == 1


@pytest.mark.filterwarnings("error")
def test_a_plot_lacks_no_glyph(tmp_path):
    plot_confusion(tmp_path / "a.png", np.ones((3, 3), np.int64), ["жук", "火星"])
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_system_font_draws_letters_that_dejavu_lacks(monkeypatch, caplog):
    stix = Path(get_data_path(), "fonts/ttf/STIXGeneral.ttf")
    monkeypatch.setattr(fonts, "_list_system_fonts", lambda: [str(stix)])
    names = "\N{HIRAGANA LETTER NO}", "ж\N{HIRAGANA LETTER NO}", "1"
    assert fonts.list_font_files(names[0]) == (str(stix),)
    assert len({*map(draw, names)}) == 3 and not caplog.text
