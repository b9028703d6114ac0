"""Any input gives a result or a DusknetError, and oversized input is refused before allocating."""

import struct
import zlib
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from support.projects import TINY_CFG, cfg_text, network_from

from dusknet import DusknetError, Network
from dusknet.formats.images import read_image
from dusknet.formats.labels import read_labels
from dusknet.formats.packed import MAGIC
from dusknet.log import WarningCounter

NET = "[net] width=8 height=8 channels=3"
seeded = settings(
    max_examples=300, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), st.binary(max_size=6)), max_size=4)


def mangle(data, edits):
    for position, length, new in edits:
        at = int(position**3 * len(data))  # Cubing favours the header.
        data = data[:at] + new + data[at + length :]
    return data


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        (["[net] width=2e9 height=2e9 channels=3", "[avg]"], ":1: .* the limit is"),
        ([NET, "[connected] output=1e9"], ":5: .*pass a network's limit"),
        ([NET, "[conv] size=1e9 pad=1"], ":5: .*pass a network's limit"),
        ([NET, "[implicit] filters=1e9 atoms=1e9"], ":5: .*pass a network's limit"),
        ([NET, "[upsample] stride=1e5"], ":5: .* the limit is"),
        ([NET, "[yolo] num=2e9 mask=0"], ":6: .*at most 1000"),
        ([NET, *["[empty]"] * 10_001], ":10005: .*at most 10000 layers"),
        ([NET, "[empty] " + "x" * 5_000_000 + "=1"], ": .*the limit for such a file"),
    ],
)
def test_a_cfg_that_is_too_large(tmp_path, sections, cause):
    with pytest.raises(DusknetError, match=f"made.cfg{cause}"):
        network_from(tmp_path, cfg_text(*sections))


def test_a_batch_that_is_too_large(project, run):
    result = run("explain net.cfg -batch 2e9")
    assert result.code == 1 and "out of memory" in result.err


@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
def test_an_image_that_claims_too_many_pixels(tmp_path, image_format):
    Image.new("RGB", (0x123, 0x124)).save(file := BytesIO(), image_format)
    true, claimed = ((">II", 0x123, 0x124), (">II", 60000, 60000))
    if image_format == "JPEG":
        true, claimed = (">HH", 0x124, 0x123), (">HH", 60000, 60000)
    data = bytearray(file.getvalue().replace(struct.pack(*true), struct.pack(*claimed)))
    if image_format == "PNG":
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))  # This is the header's checksum.
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(DusknetError, match="is 60000 x 60000, and the limit is"):
        read_image(tmp_path / "a")


def test_too_many_boxes(tmp_path):
    (tmp_path / "a.txt").write_text("0 .5 .5 .1 .1\n" * 100_001)
    with pytest.raises(DusknetError, match=r"a.txt:100001: .*at most 100000 boxes"):
        read_labels(tmp_path / "a.txt", 1, WarningCounter())


@seeded
@given(EDITS)
def test_any_cfg_bytes(tmp_path, edits):
    (tmp_path / "a.cfg").write_bytes(mangle(TINY_CFG.encode(), edits))
    with suppress(DusknetError):
        assert Network.from_cfg(tmp_path / "a.cfg").layers


WORDS = st.one_of(
    st.floats().map(str), st.floats(0, 1).map(str), st.sampled_from("0 1 1e400 1e-99 ½ ٣".split())
)


@seeded
@given(st.lists(st.lists(WORDS, min_size=4, max_size=6), max_size=4), EDITS)
def test_any_labels(tmp_path, rows, edits):
    (tmp_path / "a.txt").write_bytes(mangle("\n".join(map(" ".join, rows)).encode(), edits))
    with suppress(DusknetError):
        truth = read_labels(tmp_path / "a.txt", 2, WarningCounter())
        assert np.isfinite(truth).all() and (truth[:, 2:4] > 0).all() and (truth[:, 4] < 2).all()


@seeded
@given(EDITS, st.booleans(), st.booleans())
def test_any_weights(project, edits, packed, partial):
    data = Path("net.weights").read_bytes()
    if packed:  # The checksum must be valid, or the records would not be parsed.
        rest = mangle(bytes(8) + struct.pack("<3I", 1, 8, 27) + bytes(59), edits)
        data = MAGIC + struct.pack("<II", 1, zlib.crc32(rest)) + rest
    Path("a.weights").write_bytes(data if packed else mangle(data, edits))
    with suppress(DusknetError):
        (net := Network.from_cfg("net.cfg")).load_weights("a.weights", partial=partial)
        assert np.isfinite(net.take_snapshot().values).all()
