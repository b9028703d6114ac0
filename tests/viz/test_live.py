import json
import socket
from contextlib import closing
from http.client import HTTPConnection
from io import BytesIO
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image

from dusknet.errors import DusknetError
from dusknet.formats.video import VideoReader
from dusknet.viz.live import LiveView

RED, BLUE = (np.full((48, 64, 3), colour, np.uint8) for colour in ((220, 0, 0), (0, 0, 220)))
SHOWS_BLUE = """() => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d");
    const video = document.querySelector("img");
    if (video.naturalWidth) canvas.drawImage(video, 0, 0);
    return canvas.getImageData(0, 0, 1, 1).data[2] > 200;
}"""


def get(view, path="/", **headers):
    connection = HTTPConnection(urlsplit(view.url).netloc, timeout=30)
    connection.request("GET", path, headers=headers)
    return connection.getresponse()


def read_jpeg(response):
    assert response.readline() == b"--mjpegstream\r\n"
    headers = dict(line.split(b": ") for line in iter(response.readline, b"\r\n"))
    jpeg = response.read(int(headers[b"Content-Length"]) + 2)
    return np.asarray(Image.open(BytesIO(jpeg)), int)


def test_darknets_clients_get_mjpeg_from_the_root():
    with LiveView() as view:
        assert view.url.startswith("http://127.0.0.1:")
        view.publish(RED, {})
        response = get(view)
        assert response.headers["Content-Type"] == "multipart/x-mixed-replace; boundary=mjpegstream"
        assert abs(read_jpeg(response) - RED).max() < 5
        view.publish(BLUE, {})
        assert any(abs(read_jpeg(response) - BLUE).max() < 5 for _ in range(5))


def test_ffmpeg_reads_the_stream():
    with LiveView() as view:
        view.publish(BLUE, {})
        with VideoReader(view.url) as video:
            assert video.live and abs(next(iter(video)).pixels - BLUE.astype(int)).max() < 5


def test_a_json_client_gets_every_record_in_one_array():
    records = [{"frame_id": number, "objects": [{"name": "żuk\udcff"}]} for number in range(300)]
    with LiveView(json_at_root=True) as view:
        response = get(view, Accept="text/html")
        for record in records:
            view.publish(RED, record)
    assert json.load(response) == records


def test_nothing_is_encoded_without_a_viewer(monkeypatch):
    encoded = []
    monkeypatch.setattr(Image, "fromarray", encoded.append)
    with LiveView() as view:
        view.publish(RED, {"frame": 1})
        assert json.load(get(view, "/latest.json")) == {"count": 1, "record": {"frame": 1}}
    assert not encoded


def test_stalled_viewers_hold_up_neither_the_publisher_nor_other_viewers():
    noise = np.random.default_rng(0).integers(256, size=(1080, 1920, 3), dtype=np.uint8)
    with LiveView() as view:
        view.publish(noise, {})
        with closing(get(view)), closing(get(view, "/stream.json")):
            for number in range(5000):
                view.publish(noise, {"frame": number, "padding": "x" * 10_000})
            view.publish(BLUE, {})
            assert abs(read_jpeg(get(view)) - BLUE).max() < 5


@pytest.mark.parametrize("path", ["/", "/latest.json", "/stream.json", "/stream.mjpg"])
def test_other_sites_cannot_read_it(path):
    with LiveView() as view:
        for host in "site.example", "localhost.site.example:80", "127.0.0.1.site.example", "[", "":
            assert get(view, path, Host=host).status == 403
        response = get(view, path, Host="localhost:8090", Origin="https://site.example")
        assert response.status == 200 and "Access-Control-Allow-Origin" not in response.headers


def test_a_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(DusknetError, match=f"port {port}: .*in use"):
            LiveView(port=port)


def test_the_page_in_a_browser(browser_page):
    page, name = browser_page, "<img src=x onerror=alert(1)>" * 3
    record = {"source": name, "frame": 7, "time": 61.5, "crossings": {name: {"up": 3, "down": 4}}}
    with LiveView() as view:
        view.publish(RED, {"frame": 1})
        page.goto(view.url, wait_until="domcontentloaded")
        page.get_by_text("Nothing found").wait_for()
        view.publish(BLUE, record | {"detections": [{"name": n} for n in ("dog", name, "dog")]})
        page.get_by_text("01:01").wait_for()
        assert page.locator("#found td").all_inner_texts() == [name, "1", "dog", "2"]
        assert page.locator("#crossings td").all_inner_texts() == ["", "up", "down", name, "3", "4"]
        while not page.evaluate(SHOWS_BLUE):
            assert page.evaluate("performance.now()") < 30_000
        for width in 1440, 390:
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") == width
    page.get_by_text("Ended").wait_for()
    assert page.evaluate(SHOWS_BLUE)
