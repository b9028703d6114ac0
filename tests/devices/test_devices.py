import pytest
import torch

from dusknet.devices import capture_graph


@pytest.mark.gpu
def test_garbage_that_holds_a_graph_does_not_break_a_capture():
    x = torch.zeros((), device="cuda").add_(1)
    cycle = [capture_graph(lambda: x + 1)]
    cycle.append(cycle)
    holder = [cycle]
    del cycle

    def work():
        holder.clear()
        return x.add_(len([[] for _ in range(500_000)]))  # So many lists trigger a full GC.

    capture_graph(work)[0].replay()
    assert x == 500_001
