import json
import signal
from pathlib import Path

import pytest
from PIL import Image
from support.runs import before_steps, command, events

from dusknet.training.callbacks import chart

SAMPLE = Path(__file__).parents[1] / "formats/samples/metrics.v1.jsonl"


def fields(lines):
    return {(record["event"], *record) for record in map(json.loads, lines)}


def test_the_log_keeps_the_fields_of_version_1(runs, run):
    log = Path("backup/classifier_metrics.jsonl")
    log.parent.mkdir()
    log.write_text('{"event": "cut sh')
    assert run(command("classifier") + " -b 3").code == 0
    _, *lines = log.read_text().splitlines()
    assert len(lines) == 5 and fields(lines) == fields(SAMPLE.read_text().splitlines())


def test_tensorboard_has_the_logs_figures(runs, run):
    reading = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    assert run(command("colours") + " -b 3 -tensorboard").code == 0
    board = reading.EventAccumulator("backup/colours_tensorboard").Reload()
    for name in "loss", "discriminator_loss", "rate":
        logged = {each["iteration"]: each[name] for each in events("colours", "iteration")}
        assert {each.step: each.value for each in board.Scalars(name)} == pytest.approx(logged)


def test_the_chart_is_drawn_while_the_run_goes_on(runs, run, monkeypatch):
    monkeypatch.setattr(chart, "_MIN_SECONDS_BETWEEN_CHARTS", 0)
    monkeypatch.setattr(chart, "_INTERVAL", 5)
    before_steps(monkeypatch, lambda t, _: t.iteration == 6 and signal.raise_signal(signal.SIGINT))
    assert run(command("classifier")).code == 130 and Image.open("chart.png").size == (990, 660)
