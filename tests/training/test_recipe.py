"""AdamW, `clip_norm`, the linear and cosine schedules, and `ema_decay`."""

import signal
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support.projects import TINY_CFG, edit, network_from
from support.runs import before_steps, command, distance, events, files_in, values

import dusknet
from dusknet.formats.state import read_state
from dusknet.model.settings import Settings
from dusknet.tasks import classifier
from dusknet.training import loop
from dusknet.training.schedule import compute_learning_rate

RECIPE = "adamw=1\nclip_norm=0.1\npolicy=cosine\nburn_in=2\nema_decay=0.5"
FRESH, RESUMED = (command("classifier", each) + " -nogpu" for each in (False, True))
LAST, BEST, FINAL = (Path(f"backup/classifier_{tag}.weights") for tag in ("last", "best", "final"))


@pytest.fixture
def recipe(runs):
    edit(runs / "classifier.cfg", "adam=1", RECIPE)


def test_adamw_with_clip_norm_equals_pytorch(tmp_path, device):
    options = "adamw=1\nclip_norm=0.5\ndecay=2\neps=0.01"
    ours = network_from(tmp_path, TINY_CFG.replace("subdivisions=2", options)).to(device)
    theirs = deepcopy(ours)
    groups = [
        {"params": [p for p in theirs.parameters() if p.ndim > 1], "weight_decay": 2},
        {"params": [p for p in theirs.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    trainer, peer = dusknet.Trainer(ours, precision="fp32"), torch.optim.AdamW(groups, eps=0.01)
    truth = torch.tensor([0.4, 0.5, 0.3, 0.2, 1], device=device).expand(4, 1, 5)
    for images in torch.rand(3, 4, 3, 32, 64, device=device):
        peer.zero_grad()
        (theirs.loss(images, truth) / len(images)).backward()
        assert torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5) > 0.5
        peer.step()
        trainer.step(images, truth)
    torch.testing.assert_close([*ours.parameters()], [*theirs.parameters()], atol=1e-5, rtol=0)


@pytest.mark.parametrize(("policy", "quarter"), [("linear", 4), ("cosine", 3 + 2**0.5)])
def test_the_rate_falls_from_the_end_of_burn_in(policy, quarter):
    s = Settings(width=1, height=1, channels=1, burn_in=10, power=1, max_batches=110)
    s = replace(s, policy=policy, learning_rate=5, learning_rate_min=1)
    rates = [compute_learning_rate(s, iteration) for iteration in (2, 10, 35, 60, 110, 200)]
    assert rates == pytest.approx([1, 5, quarter, 3, 1, 1])
    assert compute_learning_rate(replace(s, learning_rate=0.5), 110) == 0.5


@pytest.mark.parametrize("options", ["adam=1\nadamw=1", "ema_alpha=0.9\nema_decay=0.9"])
def test_options_that_conflict_are_refused(tmp_path, options):
    with pytest.raises(dusknet.DusknetError, match=r"cfg:\d+: .* cannot both be set"):
        network_from(tmp_path, TINY_CFG.replace("[net]", f"[net]\n{options}"))


def test_bn_momentum_sets_the_pace_of_the_running_statistics(tmp_path, any_path):
    cfg = TINY_CFG.replace("subdivisions=2", "bn_momentum=0.25")
    net = network_from(tmp_path, cfg).to(any_path)
    first, images = net.layers[0], torch.rand(1, 3, 32, 32, device=any_path)
    net.loss(images, images.new_zeros(1, 1, 5))
    mean = first.linear(images, first.weight, None).mean((0, 2, 3))
    torch.testing.assert_close(first.norm.mean, 0.25 * mean, atol=1e-4, rtol=1e-3)


def test_the_average_is_what_is_scored_and_saved(recipe, run, monkeypatch, device):
    edit(Path("c/c.data"), "train=", "saveweights=4\ntrain=")
    history, scored, make_engine = [], [], classifier.make_engine
    before_steps(monkeypatch, lambda trainer, _: history.append(trainer.net.take_snapshot().values))

    def record(trainer):
        scored.append(trainer.net.take_snapshot().values)
        return make_engine(trainer)

    monkeypatch.setattr(classifier, "make_engine", record)
    assert run(f"{command('classifier')} -b 12 -device {device}").code == 0
    averages = history[:1]
    for count, latest in enumerate([*history[1:], values(LAST)], 1):
        decay = min(0.5, (1 + count) / (10 + count))
        averages.append(decay * averages[-1] + (1 - decay) * latest)
    assert distance(values("backup/classifier_4.weights"), averages[4]) < 1e-6
    assert distance(values(FINAL), averages[12]) < 1e-6 < distance(values(LAST), averages[12])
    assert np.array_equal(scored[-1], values(FINAL)) and BEST.read_bytes() == FINAL.read_bytes()

    # A resumed run first scores the best weights, and not the average that it resumes with.
    best = values(BEST)
    run(f"{RESUMED.replace(' -topk', '')} -b 14")
    scored.clear()
    run(f"{RESUMED} -b 15")
    assert np.array_equal(scored[0], best) and np.array_equal(scored[1], values(FINAL))
    assert np.array_equal(values("backup/classifier_stopped_12_final.weights"), best)


def test_a_run_resumes_exactly(recipe, run, monkeypatch):
    monkeypatch.setattr(loop, "_MIN_VALIDATION_INTERVAL", 6)
    edit(Path("classifier.cfg"), "max_batches=24", "max_batches=10")
    assert run(FRESH).code == 0
    unbroken = Path("backup").rename("unbroken")
    with monkeypatch.context() as patch:
        before_steps(patch, lambda t, _: t.iteration == 7 and signal.raise_signal(signal.SIGINT))
        assert run(FRESH).code == 130
    assert events("classifier", "score")
    assert run(RESUMED).code == 0 and files_in("backup") == files_in(unbroken)
    # Resuming a finished run returns the average, although it was given the weights themselves.
    assert dusknet.train("c/c.data", "classifier.cfg", LAST, quiet=True).samefile(FINAL)


def test_a_rollback_restores_the_average(recipe, run, monkeypatch):
    def spoil(trainer, _):
        if trainer.iteration == 3 and trainer.rate_factor == 1:
            trainer.net.layers[2].weight.data.fill_(torch.nan)

    before_steps(monkeypatch, spoil)
    result = run(f"{FRESH} -b 6")
    assert result.code == 0 and "rolling back" in result.err and np.isfinite(values(FINAL)).all()
    assert np.array_equal(read_state(LAST.with_suffix(".state")).arrays["0.average"], values(FINAL))
