import gc
import json
import os
import re
import runpy
import shutil
import tarfile
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from dusknet.log import warn_once

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this variable when a kernel is defined.
if "PYTEST_XDIST_WORKER" in os.environ:  # The xdist workers already occupy every core.
    torch.set_num_threads(1)
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # This is for the processes that tests start.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")
    # Every validation in training collects garbage. Scanning all that pytest and the libraries keep
    # alive would take it half a second, so hide what has outlived the earlier tests.
    gc.collect()
    gc.freeze()


def pytest_sessionstart():
    gc.set_threshold(50_000)  # Importing and exporting create many objects, and little garbage.


def pytest_sessionfinish():
    gc.unfreeze()  # Triton reports a leak at exit for each object that is not collected.


@pytest.fixture(autouse=True)
def fresh_state(monkeypatch):
    monkeypatch.delenv("DUSKNET_KERNELS", raising=False)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # No test cuts the power.
    warn_once.cache_clear()
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def triton_device(monkeypatch):
    """The device for Triton kernels: the GPU, or else the CPU under Triton's interpreter."""
    if not find_spec("triton"):
        pytest.skip("Triton is not installed")
    monkeypatch.setenv("DUSKNET_KERNELS", "triton")
    return torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture(params=["cpu", "triton", pytest.param("pytorch-gpu", marks=pytest.mark.gpu)])
def any_path(request, monkeypatch):
    """Force each implementation of the training ops in turn, and return its device."""
    if request.param == "triton":
        return request.getfixturevalue("triton_device")
    monkeypatch.setenv("DUSKNET_KERNELS", "plain")
    return torch.device("cpu" if request.param == "cpu" else "cuda")


@pytest.fixture
def cuda_path(monkeypatch):
    """The CUDA backend and its device: the GPU, or else the CPU under the CUDA emulator."""
    from dusknet.kernels.backend import import_backend

    if HAS_GPU:
        return import_backend("cuda"), torch.device("cuda", 0)
    if not (find_spec("cuda") and shutil.which("g++")):
        pytest.skip("emulating CUDA takes cuda-bindings and g++")
    from support import emulator

    from dusknet.kernels.cuda import convolution, driver

    monkeypatch.setattr(driver, "bind", emulator.bind)
    monkeypatch.setattr(driver, "encode_im2col_tensor_map", emulator.encode_im2col_tensor_map)
    monkeypatch.setattr(driver, "encode_weight_tensor_map", emulator.encode_weight_tensor_map)
    monkeypatch.setattr(convolution, "choose_fastest", lambda _, names, *rest: names[0])
    monkeypatch.setattr(
        driver, "get_gpu_info", lambda _: driver.GpuInfo(capability=90, multiprocessors=2)
    )
    return import_backend("cuda"), torch.device("cpu")


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    from support.recordings import ARCHIVE

    folder = tmp_path_factory.mktemp("recordings")
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            if member.isfile():
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


@pytest.fixture(scope="session")
def reference_data():
    """Other people's models, photos and cfg files, which are not part of the project."""
    if not os.environ.get("DUSKNET_TEST_DATA"):
        pytest.skip("DUSKNET_TEST_DATA is not set")
    return Path(os.environ["DUSKNET_TEST_DATA"]).resolve()


@pytest.fixture
def zoo(reference_data, monkeypatch):
    monkeypatch.chdir(
        reference_data / "conformance/zoo"
    )  # The cfgs' tree= paths are relative to here.
    return Path.cwd()


@pytest.fixture
def zoo_model(zoo, tmp_path):
    """A function that rebuilds a public network's cfg, weights and input as they were recorded."""
    cfg, weights = tmp_path / "net.cfg", tmp_path / "net.weights"

    def rebuild(name):
        forward = json.loads((zoo / "index.json").read_text())[name]["forward"]
        maker = runpy.run_path(str(zoo / "make_weights.py"))
        cfg.write_text(maker["resized_cfg"](name, forward))
        assert maker["write_weights"](forward, weights) == forward["crc32"]
        return cfg, weights, torch.from_numpy(maker["make_input"](forward))

    yield rebuild
    weights.unlink(missing_ok=True)  # The file can take hundreds of megabytes.


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A tiny Darknet project, which is also the working directory."""
    from support.projects import write_tiny_project

    monkeypatch.chdir(tmp_path)
    write_tiny_project(tmp_path)
    return tmp_path


@pytest.fixture
def classifier_project(tmp_path, monkeypatch):
    from support.projects import write_classifier_project

    monkeypatch.chdir(tmp_path)
    write_classifier_project(tmp_path)
    return tmp_path


@pytest.fixture
def no_download(monkeypatch):
    """Leave a preset's backbone random, so that the test needs no network."""
    monkeypatch.setattr("dusknet.model.network.load_pretrained", lambda *_, **__: None)


@pytest.fixture
def browser_page():
    """A Playwright page in the Chromium on PATH."""
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("there is no chromium on PATH")
    from playwright.sync_api import sync_playwright

    # Playwright runs an asyncio loop in this thread, so it must not outlive the test.
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(
            executable_path=chromium, args=["--disable-gpu", "--disable-quic"]
        ) as browser,
    ):
        yield browser.new_page()


@pytest.fixture
def run(capsys):
    """Run a command line in this process."""
    from support.commands import Result

    from dusknet.cli.main import main

    def run(line, *more):
        code = main([*line.split(), *map(str, more)])
        out, err = capsys.readouterr()
        return Result(code, out, re.sub("dusknet: (compiling|timing) .*\n", "", err))

    return run
