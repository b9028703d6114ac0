"""`detector demo` on video with sound, and on a network camera that this computer plays."""

import json
import signal
import socket
from http.client import HTTPConnection
from pathlib import Path

import pytest
from support.runs import spawn
from support.video import film, find_sound, make_greys, read_times, send_mjpeg, serve

DEMO = "detector demo obj.data net.cfg net.weights"


@pytest.mark.parametrize("skip", [0, 3])
def test_the_output_keeps_the_timing_and_all_the_sound(project, run, skip):
    times = [n / 30 for n in range(15)] + [0.5 + n / 5 for n in range(4)]
    film("12:30.mp4", make_greys(19), times, sound=("aac", 2))
    assert run(f"{DEMO} 12:30.mp4 -out_filename o.mp4 -s {skip}").code == 0
    assert read_times("o.mp4") == pytest.approx(times[:: skip + 1], abs=0.001)
    assert find_sound("o.mp4")[2] == pytest.approx(2, abs=0.05)


def test_the_time_limit_ends_the_wait_for_a_lost_camera(project, run):
    answers = [make_greys(10)]
    with serve(lambda send, _: answers and send_mjpeg(send, answers.pop())) as address:
        result = run(f"{DEMO} http://me:hunter2@{address}/ -time_limit_sec 1 -out_filename o.mp4")
    assert result.code == 0 and "reconnecting" in result.err and "hunter2" not in result.err
    assert len(read_times("o.mp4")) == result.out.count("Objects:") > 0


def test_a_signal_ends_the_wait_for_a_lost_camera(project):
    answers, outputs = [make_greys(10)], "-out_filename o.mp4 -json_file_output o.json"
    with (
        serve(lambda send, _: answers and send_mjpeg(send, answers.pop())) as address,
        spawn(f"{DEMO} http://{address}/ {outputs}") as process,
    ):
        process.stdout.readline()
        process.terminate()
        process.communicate(timeout=60)
    assert process.returncode == 128 + signal.SIGTERM
    assert len(read_times("o.mp4")) == len(json.loads(Path("o.json").read_text())) > 0


def test_darknets_ports_serve_the_frames_and_the_json(project, run):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = [each.getsockname()[1] for each in (a, b)]
    responses = []

    def respond(send, _):
        """The servers are up by the time that the video is requested."""
        for port in ports:
            (client := HTTPConnection("127.0.0.1", port, timeout=30)).request("GET", "/")
            responses.append(client.getresponse())
        send(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(video), video))

    video = Path(film("a.mkv", make_greys(5))).read_bytes()
    flags = f"-mjpeg_port {ports[0]} -json_port {ports[1]} -json_file_output o.json -thresh 0.1"
    with serve(respond) as address:
        result = run(f"{DEMO} http://{address}/a.mkv {flags}")
    assert result.code == 0 and f"Watch at http://127.0.0.1:{ports[0]}/" in result.err
    frames, records = responses[0].read(), json.load(responses[1])
    assert frames.startswith(b"--mjpegstream\r\nContent-Type: image/jpeg")
    assert records == json.loads(Path("o.json").read_text()) and records[4]["objects"]
