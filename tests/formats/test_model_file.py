"""The model file's reader and writer."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from dusknet.errors import DusknetError
from dusknet.formats.model_file import ModelFile, read_model_file, write_model_file

SAMPLES = Path(__file__).parent / "samples"
SAMPLE = SAMPLES / "classifier.v1.safetensors"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_the_sample_of_version_1_opens():
    model = read_model_file(SAMPLE)
    assert model.cfg.startswith("[net]\n") and len(model.weights) == 20 + 4 * 12
    assert model.names == ["animal", "plant", "tree"]
    assert model.trees == {"data/life.tree": "animal -1\nplant -1\ntree 1\n"}
    settings = model.thresh, model.nms, model.dialect, model.xnor_padding
    assert settings == (0.3, 0.6, "pjreddie", -1)


@pytest.mark.parametrize("weights", ["binary.weights", "binary.v1.packed"])
def test_what_is_written_is_read_back(path, weights):
    cfg = "# caf\udce9\r\n" + (SAMPLES / "binary.cfg").read_text()
    model = ModelFile(cfg=cfg, weights=(SAMPLES / weights).read_bytes(), names=["猫", "dog"])
    write_model_file(path, model)
    assert read_model_file(path) == model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "of version 2, and this dusknet reads 1; upgrade"),
        ({"version": None}, "is damaged"),
        ({"names": "dog"}, "no valid `names`"),
        ({"thresh": 2}, "no valid `thresh`"),
    ],
)
def test_bad_metadata_is_refused(path, change, message):
    with safe_open(SAMPLE, "numpy") as file:
        metadata = json.loads(file.metadata()["dusknet"]) | change
    save_file(load_file(SAMPLE), path, {"dusknet": json.dumps(metadata)})
    with pytest.raises(DusknetError, match=message):
        read_model_file(path)


def test_a_damaged_file_is_refused(path):
    data = SAMPLE.read_bytes()
    for damaged in b"", data[:5], data[:100], data[:-1], data[:-30] + b"wrong" + data[-25:]:
        path.write_bytes(damaged)
        with pytest.raises(DusknetError, match=r"model\.safetensors: is damaged"):
            read_model_file(path)


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_another_programs_file_is_refused(path, metadata):
    save_file({"conv1.weight": np.zeros(3, np.float32)}, path, metadata)
    with pytest.raises(DusknetError, match="from another program"):
        read_model_file(path)


def test_a_model_that_could_not_be_read_back_is_not_written(path):
    with pytest.raises(DusknetError, match="nms cannot be 45"):
        write_model_file(path, replace(read_model_file(SAMPLE), nms=45))
    assert not path.exists()
