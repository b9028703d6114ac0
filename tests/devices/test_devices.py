import pytest
import torch

from dusknet.devices import capture_graph


@pytest.mark.gpu
def test_a_graph_in_the_garbage_breaks_no_capture():
    x = torch.zeros((), device="cuda").add_(1)
    cycle = [capture_graph(lambda: x + 1)]
    cycle.append(cycle)
    holder = [cycle]
    del cycle

    def work():
        holder.clear()
        return x.add_(len([[] for _ in range(500_000)]))  # enough for a full collection

    capture_graph(work)[0].replay()
    assert x == 500_001
