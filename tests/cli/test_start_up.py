"""What a process that detects in one photo imports, and how the program exits."""

import subprocess
import sys

import dusknet

DETECT = """
import gc, sys, dusknet
dusknet.load("net.cfg", "net.weights", device="cpu").detect("images/0.png")
assert gc.isenabled()
print(*sys.modules)
"""
UNUSED = {
    *("numba.np.linalg", "scipy.linalg"),  # Only compiling a kernel needs these.
    *("av", "cv2", "jinja2", "matplotlib", "rich", "sympy", "torch._dynamo", "triton"),
    *("dusknet.api.evaluate", "dusknet.api.predict", "dusknet.project", "dusknet.training"),
}
LEAVE_WORK_FOR_THE_EXIT = """
import atexit, sys, threading, dusknet.cli.main as cli
def main(after_import):
    atexit.register(print, "handler", end="")
    threading.Timer(0.05, print, ["thread"]).start()
    return 3
cli.main = main
sys.exit(cli.program())
"""


def test_detecting_imports_only_what_it_uses(project):
    dusknet.load("net.cfg", "net.weights", device="cpu").detect("images/0.png")  # Fill the cache.
    imported = set(subprocess.check_output([sys.executable, "-c", DETECT], text=True).split())
    assert "torch" in imported and not imported & UNUSED


def test_the_program_exits_after_its_threads_and_exit_handlers(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    command = sys.executable, "-c", LEAVE_WORK_FOR_THE_EXIT
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (3, "thread\nhandler", "")
