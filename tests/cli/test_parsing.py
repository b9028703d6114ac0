import pytest

from dusknet.cli.commands import COMMANDS
from dusknet.cli.parsing import parse


def test_flags_stand_anywhere_with_one_dash_or_two():
    call = parse("detector -map train a.data -i 1 a.cfg --seed=3 -mAP_epochs 2 -dont_show".split())
    assert call.command is COMMANDS["detector train"] and call.arguments == ["a.data", "a.cfg"]
    assert call.flags == {"map": True, "device": "cuda:1", "seed": 3, "map_epochs": 2}


@pytest.mark.parametrize(
    ("flags", "device"), [("-nogpu", "cpu"), ("-i -1", "cpu"), ("-gpus 2,3", "cuda:2")]
)
def test_devices(flags, device):
    assert parse(f"detector map a b {flags}".split()).flags == {"device": device}


def test_what_tutorials_carry_only_warns(caplog):
    call = parse(["detector", "train", "a", "b", "c", "-mjpeg_port", "8090", "-clear", "1"])
    assert call.arguments == ["a", "b", "c"] and len(caplog.messages) == 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("detector trian a b", "did you mean detector train"),
        ("detector draw a b", "`detector draw` is not offered"),
        ("segmenter train a b", "`segmenter` is not offered"),
        ("lsd train2 a.cfg b.cfg", "-file is missing"),
        ("lsd train3 a.cfg - b.cfg -file x -style y", "expected 3 cfg files"),
        ("average a.cfg out", "WEIGHTS is missing"),
        ("detector test a b -thresh 25", "must be at most 1"),
        ("dance", "no command `dance`"),
        ("detector test a", "CFG is missing"),
        ("detector test a b -tresh 0.1", "did you mean -thresh"),
        ("detector test a b -thresh", "needs a value"),
        ("detector test a b -out -dont_show", "needs a value"),
        ("detector test a b -thresh high", "must be a number"),
    ],
)
def test_mistakes(run, line, cause):
    result = run(line)
    assert result.code == 1 and cause in result.err and result.err.count("\n") == 1


@pytest.mark.parametrize("name", COMMANDS)
def test_help(run, name):
    result = run(f"{name} --help")
    assert result.code == 0 and all(f"-{flag} " in result.out for flag in COMMANDS[name].flags)
