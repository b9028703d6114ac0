from copy import deepcopy

import pytest
import torch
from support.projects import TINY_CFG, network_from
from support.recordings import error

from dusknet import DusknetError
from dusknet.model.weights_io import take_snapshot
from dusknet.training.optimizer import GradScaler
from dusknet.training.trainer import Trainer


def batch(height=32, width=64):
    truth = torch.rand(4, 3, 5) * 0.5 + 0.1
    return torch.rand(4, 3, height, width), truth * torch.tensor([1, 1, 1, 1, 0])


def weights(net, layers=None):
    return torch.from_numpy(take_snapshot(net.layers[:layers], net.dialect, 0).values)


def test_loss_trains_the_same_in_anyones_loop(tmp_path):
    ours = network_from(tmp_path, TINY_CFG.replace("subdivisions=2", "decay=0"))
    theirs = deepcopy(ours)
    trainer, optimizer = Trainer(ours), torch.optim.SGD(theirs.parameters(), 0.001, momentum=0.9)
    for images, truth in batch(), batch():
        optimizer.zero_grad()
        cost = theirs.loss(images, truth) / len(images)
        cost.backward()
        optimizer.step()
        assert float(trainer.step(images, truth)) == pytest.approx(cost.item(), rel=1e-5)
    assert error(weights(ours), weights(theirs)) < 1e-5


def test_stopbackward_freezes_weights_and_statistics(tmp_path, device):
    net = network_from(tmp_path, TINY_CFG.replace("[maxpool]", "[maxpool]\nstopbackward=1"))
    before, trainer = weights(net), Trainer(net.to(device))
    for _ in range(3):
        trainer.step(*batch())
    frozen = weights(net, 1)
    assert torch.equal(frozen, before[: len(frozen)]) and not torch.equal(weights(net), before)


def test_stopbackward_lets_go_at_its_iteration(tmp_path, device):
    net = network_from(tmp_path, TINY_CFG.replace("[maxpool]", "[maxpool]\nstopbackward=3"))
    trainer, moved = Trainer(net.to(device)), []
    for _ in range(5):
        trainer.step(*batch())
        moved.append(bool(net.layers[0].bias.any()))
    assert moved == [False, False, False, True, True]


def test_survives_what_else_is_done_to_the_network(tmp_path, device):
    net = network_from(tmp_path, TINY_CFG).to(device)
    trainer = Trainer(net)
    for disturb in net.zero_grad, lambda: Trainer(net).step(*batch()), net.eval, net.cpu:
        disturb()
        # The clone keeps an autograd graph alive, as a user's might.
        bias, mean = net.layers[0].bias.clone().cpu(), net.layers[0].norm.mean.clone().cpu()
        trainer.step(*batch())
        assert not torch.equal(net.layers[0].bias.cpu(), bias)
        assert not torch.equal(net.layers[0].norm.mean.cpu(), mean)


def test_shared_weights_stay_shared(tmp_path, device):
    block = "[convolutional]\nbatch_normalize=1\nfilters=8\nactivation=leaky\n"
    cfg = TINY_CFG.replace("[maxpool]", f"{block}{block}share_index=-1\n[maxpool]")
    net = network_from(tmp_path, cfg).to(device)
    trainer, (_, first, second, *_) = Trainer(net), net.layers
    for _ in range(2):
        trainer.step(*batch())
    assert first.bias.any() and all(
        map(torch.Tensor.is_set_to, first.parameters(), second.parameters())
    )
    assert all(isinstance(parameter, torch.nn.Parameter) for parameter in net.parameters())


def test_a_step_alone_makes_no_moving_average(tmp_path):
    net = network_from(tmp_path, TINY_CFG.replace("[net]", "[net]\nema_alpha=0.9"))
    trainer = Trainer(net)
    trainer.step(*batch())
    assert "moving_average" not in vars(trainer) and "average" in trainer.get_state()


def test_a_non_finite_step_changes_no_parameter(tmp_path, device):
    net = network_from(tmp_path, TINY_CFG).to(device)
    trainer, (images, truth) = Trainer(net), batch()
    trainer.step(images, truth)
    before = [parameter.clone() for parameter in net.parameters()]
    trainer.step(images * torch.nan, truth)
    assert all(map(torch.equal, net.parameters(), before)) and trainer.skipped_in_a_row == 1
    assert trainer.step(images, truth).isfinite() and trainer.skipped_in_a_row == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, t: (x[:3], t[:3]), "batch of 4"),
        (lambda x, t: (x.byte(), t), "floats from 0 to 1"),
        (lambda x, t: (x.permute(0, 2, 3, 1), t), r"\(N, 3, H, W\)"),
        (lambda x, t: (x, t[..., :4]), r"\(N, boxes, 5\)"),
        (lambda x, t: (x, t + torch.tensor([0, 0, 0, 0, 2])), "the network's are 0 to 1"),
    ],
)
def test_refuses_a_wrong_batch(tmp_path, change, message):
    with pytest.raises(DusknetError, match=message):
        Trainer(network_from(tmp_path, TINY_CFG)).step(*change(*batch()))


def test_the_scaler_clips_only_a_spike():
    scaler = GradScaler(torch.device("cpu"), scales_loss=False)
    norms = [1.0] * 12 + [1000.0, 5.0]
    scales = [float(scaler.compute_scale(torch.tensor([norm]))) for norm in norms]
    assert scales == pytest.approx([1] * 12 + [0.01, 1])


def test_the_scaler_halves_the_loss_scale_on_overflow_and_wins_it_back():
    scaler = GradScaler(torch.device("cpu"), scales_loss=True)
    assert scaler.compute_scale(torch.tensor([torch.inf])) == 0 and scaler.loss_scale == 0.5
    assert {float(scaler.compute_scale(torch.ones(1))) for _ in range(200)} == {2}
    assert scaler.loss_scale == 1


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["triton", "plain"])
def test_graphs_of_several_sizes_match_the_cpu(tmp_path, monkeypatch, kernels):
    on_cpu = network_from(tmp_path, TINY_CFG)
    on_gpu, start = deepcopy(on_cpu).cuda(), weights(on_cpu)
    data = [batch(*size) for size in [(64, 96), (64, 96), (32, 64), (96, 96), (32, 64), (64, 96)]]
    reference = Trainer(on_cpu)
    costs = [float(reference.step(*one)) for one in data]
    monkeypatch.setenv("DUSKNET_KERNELS", kernels)
    trainer = Trainer(on_gpu, precision="fp32")
    assert [float(trainer.step(*one)) for one in data] == pytest.approx(costs, rel=1e-3)
    assert error(weights(on_gpu) - start, weights(on_cpu) - start) < 1e-3
    assert len(trainer._accumulate.graphs) == 3 and len(trainer._update.graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_step_never_waits_for_the_host(tmp_path, precision):
    trainer = Trainer(network_from(tmp_path, TINY_CFG).cuda(), precision=precision)
    images, truth = (tensor.cuda() for tensor in batch())
    first = [trainer.step(images, truth) for _ in range(2)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        later = [trainer.step(images, truth) for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert later[-1] < first[0]
