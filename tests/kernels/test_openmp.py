import os
import subprocess
import sys

import pytest

ON_A_MAC = """
import sys, numba, torch
from dusknet.kernels.cpu.bits import pool_bits

sys.platform = "darwin"
x, pooled = torch.ones(1, 1, 8, 8).int(), torch.zeros(1, 1, 4, 4).int()
pool_bits(x, pooled, 2, (2, 2), 0).run()
assert pooled.all() and numba.threading_layer() != "omp"
assert "numba.np.ufunc.omppool" not in sys.modules
"""


def run_python(script):
    env = {k: v for k, v in os.environ.items() if "OMP_" not in k and "THREADING_LAYER" not in k}
    subprocess.run([sys.executable, "-c", script], env=env, check=True, timeout=300)


def test_macos_gets_no_second_openmp_runtime():
    run_python(ON_A_MAC)


TRAINING = """
import itertools, threading, time, torch, dusknet
from dusknet.kernels.cpu import openmp

def train(waiting, use_by_others):
    openmp._seconds_waited_for_cores = itertools.count(step=waiting).__next__
    openmp._seconds_used_by_others = itertools.count(step=use_by_others).__next__
    torch.manual_seed(0)
    trainer = dusknet.Trainer(net := dusknet.Network.from_cfg("net.cfg"))
    for _ in range(3):
        time.sleep(0.3)
        trainer.step(torch.rand(4, 3, 32, 64), torch.full((4, 1, 5), 0.5).mul(torch.arange(5) < 4))
    parked = [thread for thread in threading.enumerate() if thread.name == "dusknet-spin"]
    return net.take_snapshot().values.tobytes(), parked

torch.set_num_threads(2)
for idle in (100, 0), (0, 100):
    idle_weights, parked = train(*idle)
    assert not parked
busy_weights, parked = train(100, 100)
assert parked and busy_weights == idle_weights
for thread in parked:
    thread.join()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP")
def test_spinning_is_limited_only_while_cores_are_contended_and_changes_no_result(project):
    run_python(TRAINING)
