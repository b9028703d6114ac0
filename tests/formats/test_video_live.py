"""Network cameras, played by a server on this computer."""

import base64
import threading
import traceback
from itertools import islice, pairwise
from pathlib import Path

import pytest
from support.video import film, find_sound, make_greys, read_times, rewrite, send_mjpeg, serve

from dusknet.errors import DusknetError
from dusknet.formats.video import VideoReader, hide_password, reader


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reader, "_FIRST_RETRY_SECONDS", 0.01)


def test_a_slow_caller_gets_the_newest_frame():
    sent, done = threading.Event(), threading.Event()

    def respond(send, _):
        send_mjpeg(send, make_greys(50), pause=0.01)
        sent.set()
        done.wait(30)

    with serve(respond) as address, VideoReader(f"http://{address}/video") as video:
        assert video.live and video.frame_count is None
        frames = iter(video)
        next(frames)
        sent.wait(30)
        frame = next(frames)
        done.set()
    assert round(frame.pixels.mean() / 5) == frame.number > 30


def test_a_lost_connection_is_made_again_without_showing_the_password(caplog):
    requests = []

    def respond(send, request):
        requests.append(request)
        if len(requests) == 2:
            send(b"HTTP/1.0 503 Busy\r\n\r\n")
        else:
            send_mjpeg(send, make_greys(10))

    with serve(respond) as address, VideoReader(f"http://me:hunter2@{address}/v") as video:
        frames = list(islice(video, 25))
    assert all(a.number < b.number and a.time < b.time for a, b in pairwise(frames))
    assert caplog.messages[0].startswith(f"http://{address}/v: the connection was lost after")
    assert "hunter2" not in caplog.text and len(requests) > 3


def test_the_login_reaches_the_camera_but_no_error():
    def respond(send, request):
        if base64.b64encode(b"me:hunter2") in request:
            send_mjpeg(send, make_greys(30))
        else:
            send(b'HTTP/1.0 401 No\r\nWWW-Authenticate: Basic realm="camera"\r\n\r\n')

    with serve(respond) as address:
        with VideoReader(f"http://me:hunter2@{address}/") as video:
            assert next(iter(video))
        url = f"http://me:hunter3@{address}/?pwd=hunter3"
        with pytest.raises(DusknetError, match="401") as caught:
            VideoReader(url)
    assert "hunter3" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("stopped", [False, True])
def test_a_camera_that_stays_away_is_given_up_or_can_be_stopped(stopped, monkeypatch):
    monkeypatch.setattr(reader, "_GIVE_UP_SECONDS", 60 if stopped else 0.1)
    answers = [make_greys(10)]
    with (
        serve(lambda send, _: answers and send_mjpeg(send, answers.pop())) as address,
        VideoReader(f"http://{address}/") as video,
    ):
        if stopped:
            threading.Timer(0.5, video.stop).start()
            assert len(list(video)) <= 10
        else:
            with pytest.raises(DusknetError, match="has sent no frame for"):
                list(video)


@pytest.mark.filterwarnings("error")  # PyAV 19 warns of an option that the format does not have.
def test_a_file_on_a_web_server_is_not_live():
    data = Path(film("a.mkv", make_greys(40), sound=("aac", 4))).read_bytes()
    answer = b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data)
    with serve(lambda send, _: send(answer)) as address:
        rewrite(f"http://me:hunter2@{address}/a.mkv")
    assert len(read_times("out.mp4")) == 40 and find_sound("out.mp4")[2] > 3.9
    assert b"hunter2" not in Path("out.mp4").read_bytes()


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("rtsp://admin:secret@cam:554/live?channel=1", "rtsp://cam:554/live?channel=1"),
        ("rtsp://admin:se@c/r#e?t@cam/live", "rtsp://cam/live"),
        ("rtsp://admin:12/34@cam/live", "rtsp://cam/live"),
        ("http://cam/a.cgi?user=me&pwd=se@cret&n=2", "http://cam/a.cgi?user=me&pwd=***&n=2"),
        ("rtsp://cam:554/user=me_password=secret_n=1", "rtsp://cam:554/user=me_password=***"),
        ("srt://cam:9000?passphrase=se@cret", "srt://cam:9000?passphrase=***"),
        ("http://me:secret@cam/v?pwd=se@cret", "http://cam/v?pwd=***"),
        ("https://host/v.mp4?X-Amz-Signature=secret", "https://host/v.mp4?X-Amz-Signature=***"),
        ("clips/me@home key=1.mp4", "clips/me@home key=1.mp4"),
    ],
)
def test_passwords_are_hidden(url, shown):
    assert hide_password(url) == shown
