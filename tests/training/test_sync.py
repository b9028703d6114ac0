"""The overlap of the all-reduce with the backward pass, in a fake group whose sum doubles."""

from copy import deepcopy

import pytest
import torch
from support.projects import cfg_text, network_from
from support.runs import distance

from dusknet import DusknetError
from dusknet.data.shard import Shard
from dusknet.training.distributed.group import ProcessGroup
from dusknet.training.trainer import Trainer

CONV = "[convolutional] size=3 pad=1 activation=tanh filters={}".format
NET = "[net] width=4 height=4 channels=3 batch=8 subdivisions=2 decay=0 learning_rate={}".format
LAYERS = (
    *(CONV(8), CONV(8), CONV(16), "[route] layers=0", CONV(8) + " share_index=1"),
    *("[route] layers=-1,2", CONV(32), CONV(64), "[avgpool]", "[cost]"),
)


class Doubling(ProcessGroup):
    is_connected = True

    def __init__(self):
        self.sent, self.whole = [], None

    def start_all_reduce(self, tensor):
        tensor.mul_(2)
        if not tensor.is_cuda:
            self.sent.append(self.whole.clone())
            return None
        self.sent.append(done := torch.cuda.Event(enable_timing=True))
        done.record()
        return done


def train_against_reference(tmp_path, device, side, steps):
    net = network_from(tmp_path, cfg_text(NET(0.01), *LAYERS)).to(device)
    reference = network_from(tmp_path, cfg_text(NET(0.02), *LAYERS)).to(device)
    reference.load_state_dict(deepcopy(net.state_dict()))
    process_group, start = Doubling(), net.take_snapshot().values
    trainers = (
        Trainer(reference, precision="fp32"),
        Trainer(net, precision="fp32", process_group=process_group),
    )
    process_group.whole = trainers[1]._optimizer.gradients
    for _ in range(steps):
        batch = torch.rand(8, 3, side, side, device=device), torch.rand(8, 64, device=device)
        for trainer in trainers:
            process_group.sent.clear()
            trainer.step(*batch)
    assert (
        distance(net.take_snapshot().values - start, reference.take_snapshot().values - start)
        < 1e-3
    )
    return process_group.sent


def test_a_complete_bucket_is_sent_before_the_backward_pass_ends(tmp_path):
    first, *_, last = sent = train_against_reference(tmp_path, "cpu", 4, 2)
    assert len(sent) >= 4 and not torch.equal(2 * first[0], last[0])


@pytest.mark.gpu
def test_buckets_overlap_inside_a_cuda_graph_too(tmp_path):
    """The images are large, so that the host is far ahead of the device."""
    first, *_, last = train_against_reference(tmp_path, "cuda", 512, 5)
    torch.cuda.synchronize()
    print(f"the first bucket leaves {first.elapsed_time(last):.2f} ms before the last")
    assert first.elapsed_time(last) > 0.2


def make_group(size):
    process_group = ProcessGroup()
    process_group.shard = Shard(0, size)
    return process_group


@pytest.mark.parametrize(("given", "processes", "raised"), [(1, 2, 2), (3, 2, 4), (4, 3, 6)])
def test_subdivisions_are_raised_to_divide_evenly(tmp_path, caplog, given, processes, raised):
    net = network_from(tmp_path, cfg_text(f"{NET(1)} batch=12 subdivisions={given}", *LAYERS))
    with caplog.at_level("INFO", "dusknet"):
        Trainer(net, process_group=make_group(processes))
    assert f"subdivisions={given} is raised to {raised}," in caplog.text


def test_a_batch_that_cannot_be_sharded(tmp_path):
    with pytest.raises(DusknetError, match=r"made\.cfg:5: .* among 3 processes; batch=9 can"):
        Trainer(network_from(tmp_path, cfg_text(NET(1), *LAYERS)), process_group=make_group(3))
