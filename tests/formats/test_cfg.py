from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.projects import TINY_CFG, network_from

from dusknet import DusknetError
from dusknet.model.layers import LAYERS as KNOWN_LAYERS


def line_of(text, cfg):
    return cfg[: cfg.index(text)].count("\n") + 1


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("filters=14", "filters=255", "must be 14 for the .yolo. on line 35"),
        ("filters=14", "filters=many", "must be a number"),
        ("filters=14", "filters=1.5", "whole number"),
        ("size=2", "size=0", "at least 1"),
        ("size=2", "size= ", "no value"),
        ("size=2", "size 2", "expected key=value"),
        ("activation=mish", "activation=mich", "did you mean mish"),
        ("[maxpool]", "[maxpol]", "did you mean maxpool"),
        ("[net]", "[nett]", "must be .net."),
        ("max_batches=6", "policy=steps", "needs steps="),
        ("anchors=10,10, 24,16", "anchors=10,10", "needs 4 numbers"),
        ("num=2", "mask=0,2\nnum=2", "from 0 to 1"),
        ("pad=1", "groups=2", "must divide"),
        ("size=2", "layers=7", None),
        ("[maxpool]", "[convolutional]\nsize=99\n[maxpool]", "does not fit its 32 x 16 x 8 input"),
    ],
)
def test_errors_name_file_line_and_cause(tmp_path, old, new, cause):
    cfg = TINY_CFG.replace(old, new, 1)
    if cause is None:
        cfg, cause = cfg.replace("[maxpool]", "[route]"), "not an earlier layer"
    with pytest.raises(DusknetError, match=f"made.cfg:{line_of(new, cfg)}: .*{cause}"):
        network_from(tmp_path, cfg)


def test_a_missing_option_points_at_its_misspelling(tmp_path):
    with pytest.raises(DusknetError, match="needs width=, but line 4 has widht="):
        network_from(tmp_path, TINY_CFG.replace("width", "widht"))


def test_an_option_without_effect_is_warned_of(tmp_path, caplog):
    network_from(tmp_path, TINY_CFG.replace("learning_rate", "learning_rte") + "max=90\n")
    (message,) = caplog.messages
    assert "made.cfg:7: the option learning_rte" in message and "mean learning_rate" in message


def test_the_first_of_two_equal_keys_wins(tmp_path, caplog):
    net = network_from(tmp_path, TINY_CFG.replace("batch=4", "batch=4\nbatch=8"))
    assert net.settings.batch == 4 and "made.cfg:3: batch was set on line 2" in caplog.text


KEYS = "size stride stride_x padding groups layers from filters out_channels mask num reverse"
KEYS += " output hidden pad peephole crop_width side classes atoms"
VALUES = st.one_of(st.integers(-3, 9).map(str), st.text("-,.12e ", max_size=3))
LAYERS = st.tuples(
    st.sampled_from(sorted(KNOWN_LAYERS)),
    st.dictionaries(st.sampled_from(KEYS.split()), VALUES, max_size=3),
)


@settings(
    max_examples=1000, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck)
)
@given(st.lists(LAYERS, min_size=1, max_size=4))
def test_any_cfg_gives_a_network_or_a_clear_error(tmp_path, layers):
    cfg = "[net]\nwidth=8\nheight=6\nchannels=4\n[conv]\nfilters=4\n"
    for name, options in layers:
        cfg += f"[{name}]\n" + "".join(f"{key}={value}\n" for key, value in options.items())
    with suppress(DusknetError):
        assert all(min(shape) > 0 for shape in network_from(tmp_path, cfg).shapes.values())
