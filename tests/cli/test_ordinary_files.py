"""Fifty tiny projects, each saved the way that some real user saved theirs."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.inputs.project_cases import CORPUS

from dusknet.formats.weights import read_weights


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ordinary")
    CORPUS.write(folder)
    return folder, json.loads((folder / "cases.json").read_text())


def outcome(run, monkeypatch, folder, case):
    monkeypatch.chdir(folder / case["name"])
    line = f"detector {case['command']} obj.data net.cfg net.weights -nogpu"
    result = run(line, *([case["image"], "-ext_output"] if "image" in case else []))
    if result.code:
        return result, list(Path().glob("backup/*.weights"))
    if case["command"] == "train":
        weights, _ = read_weights("backup/net_final.weights")
        return result, (weights.seen, np.isfinite(weights.values).all())
    return result, result.map if case["command"] == "map" else result.out.splitlines()[1:]


@pytest.mark.parametrize("number", range(50))
def test_case(corpus, run, monkeypatch, number):
    folder, cases = corpus
    case = cases[number]
    clean = {"map": 0.744444, "train": (32, True)}.get(case["command"])
    clean = clean or outcome(run, monkeypatch, folder, cases[2])[1]
    result, got = outcome(run, monkeypatch, folder, case)
    assert all(word.lower() in result.err.lower() for word in case["mentions"]), case
    if case["expect"] == "error":
        assert result.code == 1 and got == [], case
    else:
        assert result.code == 0 and bool(result.err) == (case["expect"] == "warn"), case
        assert got == clean or not case.get("keeps_result", True), case
