"""Serving annotated frames and their results to browsers and to Darknet's clients.

/            The page, for a browser. Other clients get the MJPEG stream, as from Darknet.
/stream.mjpg The frames as MJPEG. A slow viewer skips frames.
/stream.json A JSON array that grows by one record for each frame, as from Darknet.
/latest.json The newest record, and how many have been published.
"""

import json
import socket
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.resources import files
from io import BytesIO
from ipaddress import ip_address
from socketserver import ThreadingTCPServer
from threading import Condition, Lock, Thread
from time import monotonic, sleep
from typing import Any, Self
from urllib.parse import urlsplit

from PIL import Image

from dusknet.errors import DusknetError, describe_os_error
from dusknet.formats.images import Pixels

Record = Mapping[str, Any]

_JPEG_QUALITY, _LONGEST_SIDE, _MAX_FPS = 75, 1920, 30
_RECORDS_BEHIND = 1000  # A JSON client that falls further behind loses the oldest records.
_SEND_BUFFER_BYTES = 256 << 10  # A larger buffer would queue seconds of video for a slow viewer.
_TIMEOUT_SECONDS, _IDLE_SECONDS, _CLOSE_SECONDS, _POLL_SECONDS = 30, 1, 1, 0.05
_BOUNDARY = "mjpegstream"
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-site",
    "Content-Security-Policy": "default-src 'self' 'unsafe-inline' data:; frame-ancestors 'none'",
}


class LiveView:
    """A web server on background threads, which runs inside a `with` block."""

    def __init__(self, host: str = "127.0.0.1", port: int = 0, json_at_root: bool = False) -> None:
        """Port 0 picks a free port. With `json_at_root`, `url` itself serves /stream.json."""
        self._feed = _Feed()
        try:
            self._server = _Server(host, port, self._feed, json_at_root)
        except (OSError, OverflowError, UnicodeError) as error:
            cause = f"cannot serve on {host}, port {port}: {describe_os_error(error)}"
            raise DusknetError(cause) from error
        if host in ("", "0.0.0.0", "::"):
            host = socket.gethostname()
        authority = f"[{host}]" if ":" in host else host
        self.url = f"http://{authority}:{self._server.server_address[1]}/"

    def __enter__(self) -> Self:
        serve = self._server.serve_forever
        Thread(target=serve, args=[_POLL_SECONDS], name="dusknet-live", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._feed.close()

    def publish(self, pixels: Pixels, record: Record) -> None:
        """Show a frame. The viewers' threads encode it later, so do not change it afterwards.

        The page shows these keys of `record`: `source`, `frame` and `time`; the `name` of each of
        the `detections`; a classifier's `classes`; and `crossings`, by name and then direction.
        """
        self._feed.publish(pixels, record)


class _Feed:
    """Hands the newest frame, and each record, from the publisher to the viewers' threads."""

    def __init__(self) -> None:
        self.count = 0
        self.record: Record | None = None
        self._pixels: Pixels | None = None
        self._closed = False
        self._changed = Condition()
        self._backlogs: dict[object, deque[Record]] = {}
        self._encoding, self._jpeg_count, self._jpeg = Lock(), 0, b""

    def publish(self, pixels: Pixels, record: Record) -> None:
        with self._changed:
            self._pixels, self.record = pixels, record
            self.count += 1
            for backlog in self._backlogs.values():
                backlog.append(record)
            self._changed.notify_all()

    def close(self) -> None:
        """End the streams, and give the viewers a moment to receive the rest."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._backlogs, _CLOSE_SECONDS)

    @contextmanager
    def subscribe(self, capacity: int) -> Iterator[deque[Record]]:
        """Collect the records that are published during the block."""
        key, backlog = object(), deque[Record](maxlen=capacity)
        with self._changed:
            self._backlogs[key] = backlog
        try:
            yield backlog
        finally:
            with self._changed:
                del self._backlogs[key]
                self._changed.notify_all()

    def follow(self, backlog: deque[Record]) -> Iterator[Record | None]:
        """Yield a subscriber's records until the feed closes, and None for each idle second."""
        while True:
            with self._changed:
                self._changed.wait_for(lambda: backlog or self._closed, _IDLE_SECONDS)
                if self._closed and not backlog:
                    return
                record = backlog.popleft() if backlog else None
            yield record

    def encode_latest(self) -> bytes:
        """Return the newest frame as JPEG. It is encoded once, however many viewers ask."""
        with self._encoding:
            with self._changed:
                pixels, count = self._pixels, self.count
            if pixels is not None and count != self._jpeg_count:
                picture, jpeg = Image.fromarray(pixels), BytesIO()
                picture = picture.reduce(-(-max(picture.size) // _LONGEST_SIDE))
                picture.save(jpeg, "JPEG", quality=_JPEG_QUALITY)
                self._jpeg_count, self._jpeg = count, jpeg.getvalue()
            return self._jpeg


class _Server(ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = sys.platform != "win32"  # On Windows it would share a port in use.

    def __init__(self, host: str, port: int, feed: _Feed, json_at_root: bool) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.feed, self.json_at_root = feed, json_at_root
        machine = socket.gethostname().lower()
        self.names = {"localhost", host.lower(), machine, f"{machine}.local"}
        super().__init__((host, port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = _TIMEOUT_SECONDS

    def handle(self) -> None:
        with suppress(OSError):  # The viewer has left.
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
            super().handle()

    def do_GET(self) -> None:
        path, feed = self.path.partition("?")[0], self.server.feed
        if not self._is_own_host():
            self.send_error(HTTPStatus.FORBIDDEN, "Use this computer's name or IP address")
        elif path == "/latest.json":
            self._start("application/json")
            self.wfile.write(_encode_json({"count": feed.count, "record": feed.record}))
        elif path == "/stream.json" or self.server.json_at_root:
            self._stream_records()
        elif path == "/" and "text/html" in self.headers.get("Accept", ""):
            self._start("text/html; charset=utf-8")
            self.wfile.write((files(__package__) / "live.html").read_bytes())
        else:  # Darknet answers any path, and its clients use many.
            self._stream_frames()

    def log_message(self, *_: object) -> None:
        pass

    def _is_own_host(self) -> bool:
        """Refuse DNS rebinding, in which a web site points its own name at this server."""
        try:
            # A client that sends no Host header is not a browser.
            name = urlsplit(f"//{self.headers.get('Host', 'localhost')}").hostname
            return name in self.server.names or bool(ip_address(name or ""))
        except ValueError:
            return False

    def _start(self, content_type: str) -> None:
        self.send_response(HTTPStatus.OK)
        for name, value in {"Content-Type": content_type, **_HEADERS}.items():
            self.send_header(name, value)
        self.end_headers()

    def _stream_frames(self) -> None:
        feed = self.server.feed
        with feed.subscribe(1) as backlog:
            self._start(f"multipart/x-mixed-replace; boundary={_BOUNDARY}")
            self._send_frame()
            # An idle stream repeats its frame, because browsers show one only when the next starts.
            for _ in feed.follow(backlog):
                next_frame = monotonic() + 1 / _MAX_FPS
                self._send_frame()
                sleep(max(0, next_frame - monotonic()))
            self.wfile.write(f"--{_BOUNDARY}--\r\n".encode())

    def _send_frame(self) -> None:
        if jpeg := self.server.feed.encode_latest():
            head = f"--{_BOUNDARY}\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}"
            self.wfile.write(b"%s\r\n\r\n%s\r\n" % (head.encode(), jpeg))

    def _stream_records(self) -> None:
        feed, separator = self.server.feed, b""
        with feed.subscribe(_RECORDS_BEHIND) as backlog:
            self._start("application/json")
            self.wfile.write(b"[\n")
            for record in filter(None, feed.follow(backlog)):
                self.wfile.write(separator + _encode_json(record))
                separator = b", \n"
            self.wfile.write(b"\n]")


def _encode_json(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
