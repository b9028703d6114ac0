import pytest
import torch
from support.runs import write_runs

from dusknet.viz import plots


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """A working directory with a small project for every training task.

    All processes compute on one thread, since the number of threads decides how sums round.
    """
    monkeypatch.chdir(tmp_path)
    write_runs(tmp_path)
    monkeypatch.setattr(plots, "draw_chart", lambda *_: b"")  # Drawing takes longer than most runs.
    threads = torch.get_num_threads()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
    yield tmp_path
    torch.set_num_threads(threads)
