"""Concat fusion in training, compared with running the layers one by one."""

import pickle
import weakref
from collections import Counter
from copy import deepcopy

import pytest
import torch
from support.projects import cfg_text, network_from
from support.recordings import error
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from dusknet import DusknetError

CONV = "[convolutional] batch_normalize=1 size=3 pad=1 activation=swish filters={}".format
ROUTE = "[route] layers={}".format
HALF = "[route] layers=-1 groups=2 group_id=1"
ADD = "[shortcut] from={}".format
# Each entry has a network's sections, and the number of concats and additions left unfused.
NETWORKS = {
    "csp": ([CONV(8), HALF, CONV(4), CONV(4), ROUTE("-1,-2"), CONV(8), ROUTE("0,-1"), CONV(3)], 0),
    "residual": ([CONV(8), CONV(4), CONV(8), ADD(-3), CONV(8), ADD(-2), CONV(3)], 0),
    "resnet": ([CONV(4), CONV(4), ADD(0) + " activation=relu", CONV(3)], 0),
    "three readers": ([CONV(4), CONV(4), ADD(0), CONV(4), ADD(2), ROUTE("4,2"), CONV(3)], 0),
    "aliases": ([CONV(5), ROUTE(0), CONV(3), ROUTE("1,2,0"), CONV(3)], 0),
    "a part from a maxpool": ([CONV(4), "[maxpool] size=3 stride=1", ROUTE("0,1"), CONV(3)], 0),
    "a group alone": ([CONV(4), HALF, CONV(3)], 0),
    "a concat last": ([CONV(4), CONV(4), ROUTE("0,1")], 0),
    "a concat of groups": ([CONV(4), CONV(4), ROUTE("0,1") + " groups=2", CONV(3)], 1),
    "read again": ([CONV(4), CONV(4), ADD(0), ROUTE("1,2"), CONV(3)], 1),
    "added to itself": ([CONV(4), ADD(-1), CONV(3)], 1),
    "scaled": ([CONV(4), CONV(4), ADD(0) + " beta=2", CONV(3)], 1),
    "narrower": ([CONV(3), CONV(4), ADD(0), CONV(3)], 1),
    "an unfused activation": ([CONV(4), CONV(4) + " activation=elu", ADD(0), CONV(3)], 1),
}


def run_fused(net, x, layer):
    return net.compute_loss_and_outputs(x, None, None, [layer])[1][0]


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, _, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.counts[function.overloadpacket.__name__] += getattr(result, "ndim", 0) == 4
        return result


def network(folder, sections, device):
    net = "[net] width=6 height=4 channels=3"
    return network_from(folder, cfg_text(net, *sections)).to(device)


@pytest.mark.parametrize("name", NETWORKS)
def test_outputs_and_gradients(tmp_path, triton_device, name):
    sections, left = NETWORKS[name]
    net, x = network(tmp_path, sections, triton_device), torch.rand(2, 3, 4, 6)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        with Calls() as calls:
            got = run_fused(net, x.to(triton_device), len(sections) - 1)
        dy = torch.randn_like(got)
        gradients = torch.autograd.grad(got, list(net.parameters()), dy)

    (want,) = net.cpu().double()(x.double())
    wanted = torch.autograd.grad(want, list(net.parameters()), dy.cpu().double())
    assert all(error(*pair) < 1e-4 for pair in zip((got, *gradients), (want, *wanted), strict=True))
    assert calls.counts["cat"] + calls.counts["add"] == left


def test_frozen_layers_are_fused_and_keep_their_statistics(tmp_path, triton_device):
    frozen = CONV(4), "[maxpool] size=3 stride=1", CONV(4), ADD(1) + " activation=relu"
    net = network(tmp_path, [*frozen, CONV(4) + " stopbackward=1", CONV(3)], triton_device).train()
    for buffer in net.buffers():
        buffer.uniform_(0.5, 2)
    x, reference = torch.rand(2, 3, 4, 6), deepcopy(net).cpu().double()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False), Calls() as calls:
        got = run_fused(net, x.to(triton_device), 5)
    assert error(got, reference(x.double())[0]) < 1e-4
    assert all(error(*pair) < 1e-4 for pair in zip(net.buffers(), reference.buffers(), strict=True))
    assert calls.counts["add"] == calls.counts["max_pool2d_with_indices"] == 0


def test_a_wanted_layer_gives_its_own_output(tmp_path, triton_device):
    net = network(tmp_path, NETWORKS["residual"][0], triton_device)
    x = torch.rand(2, 3, 4, 6, device=triton_device)
    assert error(run_fused(net, x, 2), net.layer_outputs(x)[2]) < 1e-3


def test_parts_of_different_sizes_get_the_routes_error(tmp_path, triton_device):
    sections = CONV(4), CONV(4) + " stride=2", "[upsample]", CONV(4), ROUTE("0,3")
    net, x = network(tmp_path, sections, triton_device), torch.rand(2, 3, 5, 6)
    with pytest.raises(DusknetError, match="cannot concatenate"):
        run_fused(net, x.to(triton_device), 4)


def test_large_outputs_are_recomputed_and_not_saved(tmp_path, triton_device, monkeypatch):
    sections = NETWORKS["csp"][0]
    net, x = network(tmp_path, sections, triton_device), torch.rand(2, 3, 4, 6)
    inputs = []
    for index in 2, 3:  # Layer 3 reads a whole output. Layer 2's channel group is always kept.
        net.layers[index].register_forward_pre_hook(lambda _, xs: inputs.append(weakref.ref(xs[0])))

    def kept_and_gradients():
        inputs.clear()
        y = run_fused(net, x.to(triton_device), len(sections) - 1)
        kept = [each() is not None for each in inputs]
        return kept, torch.autograd.grad(y.square().sum(), list(net.parameters()))

    kept, wanted = kept_and_gradients()
    monkeypatch.setattr("dusknet.model.concat_fusion._BYTES_WORTH_RECOMPUTING", 0)
    still_kept, got = kept_and_gradients()
    assert kept == [True, True] and still_kept == [True, False]
    assert all(error(*pair) < 1e-4 for pair in zip(got, wanted, strict=True))


@pytest.mark.parametrize("index", [2, 3])
def test_a_hook_sees_and_changes_its_layers_own_output(tmp_path, triton_device, index):
    net = network(tmp_path, NETWORKS["residual"][0], triton_device)
    x = torch.rand(2, 3, 4, 6, device=triton_device)
    run_fused(net, x, 6)  # The hook is added after the table of readers is built.
    net.layers[index].register_forward_hook(lambda _, __, y: y.flip(1))
    assert error(run_fused(net, x, 6), net.layer_outputs(x)[6]) < 1e-3


def test_a_network_that_has_trained_can_be_copied_and_pickled(tmp_path, triton_device):
    net = network(tmp_path, NETWORKS["aliases"][0], triton_device)
    arguments = torch.rand(2, 3, 4, 6, device=triton_device), 4
    want = run_fused(net, *arguments)
    for copy in deepcopy(net), pickle.loads(pickle.dumps(net)):
        assert error(run_fused(copy, *arguments), want) < 1e-3


def test_recomputing_keeps_checkpointing_and_in_place_checks(tmp_path, triton_device, monkeypatch):
    monkeypatch.setattr("dusknet.model.concat_fusion._BYTES_WORTH_RECOMPUTING", 0)
    net = network(tmp_path, [CONV(4), CONV(3)], triton_device)
    given = torch.rand(2, 3, 4, 6, device=triton_device), 1
    direct = run_fused(net, *given)
    checkpointed = checkpoint(run_fused, net, *given, use_reentrant=False)
    got, want = (
        torch.autograd.grad(y.sum(), net.layers[0].weight)[0] for y in (checkpointed, direct)
    )
    assert error(got, want) < 1e-3

    stale = run_fused(net, *given)
    net.layers[1].weight.detach().zero_()
    with pytest.raises(RuntimeError, match="inplace"):
        stale.sum().backward()


def test_autocast_sets_the_precision_of_fused_layers(tmp_path, triton_device):
    net = network(tmp_path, [CONV(4), CONV(3)], triton_device)
    x = torch.rand(2, 3, 4, 6, device=triton_device, requires_grad=True)
    (want,) = torch.autograd.grad(net(x)[0].square().sum(), x)
    with torch.autocast(triton_device.type, torch.float16):
        y = run_fused(net, x, 1)
    (got,) = torch.autograd.grad(y.square().sum(), x)
    assert y.dtype == torch.float16 and error(got, want) < 0.05
