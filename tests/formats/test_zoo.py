"""Published models, which these tests download from a server of their own on 127.0.0.1."""

import json
import shutil
import subprocess
import sys
from functools import partial
from hashlib import sha256
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread

import pytest

import dusknet
from dusknet import DusknetError
from dusknet.formats.cache import RemoteFile
from dusknet.formats.zoo import MODELS, PublishedModel

NAME = "yolov4-tiny"
FILES = {"cfg": "net.cfg", "names": "obj.names", "weights": "net.weights"}
PUBLISHED = dict(MODELS)


class Handler(SimpleHTTPRequestHandler):
    def copyfile(self, source, output):
        data = source.read()
        output.write(data[: len(data) // 2] if self.path == self.server.breaks_at else data)

    def log_request(self, *_):
        self.server.requests.append(self.path)


class Server(HTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(Handler, directory=folder))
        self.url, self.requests, self.breaks_at = f"http://127.0.0.1:{self.server_port}", [], None
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture(autouse=True)
def server(project, monkeypatch):
    """Make every published name stand for the tiny project's network."""
    server = Server(project)
    files = {
        kind: RemoteFile(f"{server.url}/{name}", len(data), sha256(data).hexdigest())
        for kind, name in FILES.items()
        for data in [Path(name).read_bytes()]
    }
    for name in MODELS:
        model = PublishedModel(input_size=64, source=server.url, licence="MIT", **files)
        monkeypatch.setitem(MODELS, name, model)
    monkeypatch.setenv("DUSKNET_CACHE", str(project / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.stop()


def list_cache():
    return sorted(path.suffix for path in Path("cache/models").iterdir())


def check_loads():
    model = dusknet.load(NAME, device="cpu")
    assert model.names == ["red", "green"]
    model.export("again.weights")
    assert Path("again.weights").read_bytes() == Path("net.weights").read_bytes()
    assert Path("again.cfg").read_bytes() == Path("net.cfg").read_bytes()


def test_a_model_is_downloaded_once(server):
    check_loads()
    assert len(server.requests) == 3
    server.stop()
    check_loads()


@pytest.mark.parametrize("words", ["predict {} images/0.png", "evaluate {} obj.data"])
def test_commands_take_a_name(run, words):
    by_name = run(words.format(NAME), "-device", "cpu")
    by_files = run(words.format("net.cfg net.weights"), "-names", "obj.names", "-device", "cpu")
    assert by_name.code == 0
    assert by_name.out.splitlines()[0] == by_files.out.splitlines()[0]


def test_a_published_model_is_fine_tuned(run):
    assert run("new images -names obj.names -from", NAME).code == 0
    assert "Carried over 2 of the 2 classes" in run("train obj.data -epochs 1 -model", NAME).out


@pytest.mark.parametrize("first", [NAME, "net.cfg net.weights"])
def test_against_takes_a_name_and_no_output_shows_the_cache(run, first):
    result = run(f"evaluate {first} obj.data -against yolov4 -out . -json s.json")
    figures, page = json.loads(Path("s.json").read_text()), Path("report.html").read_text("utf-8")
    names = [first.split()[-1], "yolov4"]
    assert [figures["model"], figures["against"]["model"]] == names
    assert figures["against"]["confusion"] == figures["confusion"]
    assert set(names) <= set(result.out.splitlines()) and " against ".join(names) in page
    assert ".safetensors" not in result.out + page


def test_a_report_in_python_gets_the_name_and_not_the_cache():
    assert dusknet.load(NAME, device="cpu").evaluate("obj.data").model == NAME


def test_listing_the_models_needs_no_torch():
    code = "import sys, dusknet.cli.main as m; m.main(['models']); sys.exit('torch' in sys.modules)"
    _, *lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    for line, (name, model) in zip(lines, PUBLISHED.items(), strict=False):
        assert line.split()[0] == name and model.licence in line and line.endswith(model.source)
    assert len(lines) >= len(PUBLISHED)


def test_darknets_commands_say_how_to_get_the_files(run):
    assert "`dusknet export MODEL NAME.weights`" in run("detector test obj.data", NAME).err
    assert run("export", NAME, "v4.weights").code == 0
    assert Path("v4.names").read_text() == "red\ngreen\n"


def test_a_wrong_checksum_keeps_nothing():
    Path("net.weights").write_bytes(Path("net.weights").read_bytes()[:-1] + b"\1")
    with pytest.raises(DusknetError, match=r"net\.weights was discarded, because its SHA-256"):
        dusknet.load(NAME)
    assert list_cache() == [".cfg", ".names"]


def test_an_interrupted_download_is_repeated(server):
    server.breaks_at = "/net.weights"
    with pytest.raises(DusknetError, match=r"cannot download \S+/net\.weights") as error:
        dusknet.load(NAME)
    assert "net.cfg" not in str(error.value) and list_cache() == [".cfg", ".names"]
    server.breaks_at = None
    check_loads()
    assert server.requests[3:] == ["/net.weights"]


def test_a_missing_file_gives_the_status():
    Path("obj.names").unlink()
    with pytest.raises(DusknetError, match=r"obj\.names \(HTTP 404\)"):
        dusknet.load(NAME)


def test_offline_the_error_says_what_to_save_where(server, run):
    server.stop()
    result = run("predict", NAME, "images/0.png")
    lines = [line.strip() for line in result.err.splitlines()[-6:]]
    assert result.code == 1
    for url, place in zip(lines[::2], lines[1::2], strict=True):
        shutil.copy(url.removeprefix(f"{server.url}/"), saved := Path(place.removeprefix("as ")))
    saved.write_text("<html>")
    assert "weights, where the file has the wrong checksum" in run("explain", NAME).err
    shutil.copy("net.weights", saved)
    check_loads()


def test_an_unusable_cache_is_named():
    Path("cache").touch()
    with pytest.raises(DusknetError, match="not a directory; DUSKNET_CACHE"):
        dusknet.load(NAME)


def test_a_file_of_that_name_wins_but_a_folder_does_not(server):
    shutil.copy("net.cfg", NAME)
    assert dusknet.load(NAME, "net.weights", device="cpu").names == ["0", "1"]
    assert server.requests == []
    Path(NAME).unlink()
    Path(NAME).mkdir()
    check_loads()


@pytest.mark.parametrize("typed", ["yolov4tiny", "YOLOv4-Tiny", "yolov4_tiny", "yolov4-tiny.pt"])
def test_a_near_miss_gets_a_suggestion(run, server, typed):
    assert f"did you mean {NAME}?" in run("predict", typed, "images/0.png").err
    with pytest.raises(DusknetError, match=f"did you mean {NAME}"):
        dusknet.load(typed)
    assert server.requests == []


def test_yolo_fastests_checksums_are_those_of_its_files(reference_data):
    model = PUBLISHED["yolo-fastest"]
    for file, name in [
        (model.cfg, "models/yolo-fastest-1.1.cfg"),
        (model.weights, "models/yolo-fastest-1.1.weights"),
        (model.names, "coco/coco.names"),
    ]:
        data = (reference_data / "data" / name).read_bytes()
        assert (file.size, file.sha256) == (len(data), sha256(data).hexdigest())
