import os
import platform
import subprocess
import sys
from pathlib import Path

import numba
import numpy as np
import pytest
import torch
from support.convolutions import check_sums
from support.recordings import error

from dusknet.data.resize import Resize, to_input
from dusknet.kernels.backend import import_backend

PATH = import_backend("cpu"), torch.device("cpu")

# A CPU with NEON has the same vector width as one with AVX2, and so the same LLVM IR.
FOR_AVX2 = """
import gc, sys, torch
from pathlib import Path
from numba.core.registry import CPUDispatcher
from support import int8_layers
from support.convolutions import check_sums, check_thresholds
from support.float_layers import CASES, check_convolution
from dusknet.kernels.backend import import_backend
from dusknet.kernels.cpu import xnor_lookup

backend = import_backend("cpu")
for xnor_lookup._MAX_WORDS in xnor_lookup._MAX_WORDS, 0:  # NEON runs the kernel with popcounts.
    for seed in range(36):
        for check in check_sums, check_thresholds:
            check((backend, torch.device("cpu")), seed)
for case in CASES:
    for variant in "residual", "slices":
        check_convolution(case, variant)
check_convolution("direct, ragged", "head")
check_convolution("direct, ragged", "bits")
x, y = torch.zeros(2, 1, 1, 1, 32)[..., :1]  # A launch does not keep its buffers alive.
backend.resample(x, y, 1, (1, 1), 0, 1).run()

for kernel in [each for each in gc.get_objects() if type(each) is CPUDispatcher]:
    name = kernel.py_func.__qualname__
    if kernel.overloads and name.partition("_")[0] in sys.argv[2:]:
        (x86,), (source,) = kernel.inspect_asm().values(), kernel.inspect_llvm().values()
        assert ("%ymm" in x86 or "chain" in name) and "%zmm" not in x86 and "vpopcnt" not in x86
        # The x86 compiler has already rewritten an atomic in Numba's own reference counting.
        Path(sys.argv[1], f"{name}.ll").write_text(source.replace("llvm.x86.atomic.", ""))

for case in "winograd, ragged", "direct, ragged", "depthwise":  # These kernels are only for x86.
    int8_layers.check_sums(*int8_layers.make_layer(case, 131))
    int8_layers.check_epilogue(case, reads_bytes=True, writes_bytes=True)
"""
FOR_NEON = """
import sys
from pathlib import Path
from llvmlite import binding

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
arm = binding.Target.from_triple("aarch64-linux-gnu").create_target_machine(features="+neon")
for path in Path(sys.argv[1]).glob("*.ll"):
    with binding.parse_assembly(path.read_text()) as module:
        module.triple, module.data_layout = arm.triple, str(arm.target_data)
        path.with_suffix(".s").write_text(arm.emit_assembly(module))
"""
NEON_INSTRUCTIONS = {"direct": "fmla", "depthwise": "fmla", "winograd": "fmla", "convolve": "cnt"}
NEON_INSTRUCTIONS |= {"resample": "fcmgt", "chain": "blr"}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
def test_compiled_for_avx2_alone_and_for_neon(tmp_path):
    haswell = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2"}
    env = os.environ | haswell | {"NUMBA_CACHE_DIR": str(tmp_path)}
    for script in FOR_AVX2, FOR_NEON:
        command = sys.executable, "-c", script, tmp_path, *NEON_INSTRUCTIONS
        subprocess.run(command, cwd=Path(__file__).parents[1], env=env, check=True)
    for kind, instruction in NEON_INSTRUCTIONS.items():
        listings = [path.read_text().split() for path in tmp_path.glob(f"{kind}_*.s")]
        assert listings and all(instruction in words for words in listings), kind
    assert list(tmp_path.rglob("*.nbc")), "nothing was cached"


FOR_AMX = """
from dusknet.kernels.cpu import amx, direct
from dusknet.kernels.cpu.codegen import specialize
from dusknet.kernels.cpu.jobs import get_address

for_vnni = specialize(direct.emit, 4, None, False, "bytes", True)
for instruction, kernel in ("tdpbusd", specialize(amx.emit, "swish")), ("vpdpbusd", for_vnni):
    get_address(kernel)
    assert instruction in next(iter(kernel.inspect_asm().values())).split(), instruction
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs x86")
def test_compiled_for_vnni_and_amx(tmp_path):
    features = "+avx2,+avx512f,+avx512bw,+avx512vnni,+amx-tile,+amx-int8"
    xeon = {"NUMBA_CPU_NAME": "sapphirerapids", "NUMBA_CPU_FEATURES": features}
    env = os.environ | xeon | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", FOR_AMX], env=env, check=True)


def test_obeys_pytorchs_number_of_threads():
    before = torch.get_num_threads()
    try:
        for wanted in 1, 2, 1000:
            torch.set_num_threads(min(wanted, 2 * os.cpu_count()))
            check_sums(PATH, 3)
            assert numba.get_num_threads() == min(wanted, numba.config.NUMBA_NUM_THREADS)
            assert torch.get_num_threads() == min(wanted, 2 * os.cpu_count())
    finally:
        torch.set_num_threads(before)


POOLING = """
import os, torch
from dusknet.kernels.cpu.bits import pool_bits

def pool():
    x, pooled = torch.ones(1, 1, 8, 8).int(), torch.zeros(1, 1, 4, 4).int()
    pool_bits(x, pooled, 2, (2, 2), 0).run()
    return int(not pooled.all())

assert pool() == 0
if (child := os.fork()) == 0:
    os._exit(pool())
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_survives_a_fork_and_a_damaged_cache(tmp_path):
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", POOLING], env=env, check=True)
    files = list(tmp_path.rglob("*.nbc"))
    assert files
    for cached in files:
        cached.write_bytes(cached.read_bytes()[:100])
    subprocess.run([sys.executable, "-c", POOLING], env=env, check=True)


FORKING_WHILE_COMPILING = """
import os, signal, threading, time, torch
from numba.core.compiler_lock import global_compiler_lock
from dusknet.kernels.cpu.bits import pool_bits
from dusknet.kernels.cpu.cache import KernelCache

def load_slowly(*arguments):
    KernelCache.load_overload = load
    assert global_compiler_lock.is_locked()
    compiling.set()
    time.sleep(0.3)
    return load(*arguments)

load, KernelCache.load_overload = KernelCache.load_overload, load_slowly
compiling = threading.Event()
x, pooled = torch.ones(1, 1, 8, 8).int(), torch.zeros(1, 1, 4, 4).int()
launch = pool_bits(x, pooled, 2, (2, 2), 0)
threading.Thread(target=launch.run).start()
assert compiling.wait(60)
if (child := os.fork()) == 0:
    signal.alarm(60)
    pooled.zero_()
    launch.run()
    os._exit(int(not pooled.all()))
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_survives_a_fork_while_another_thread_compiles():
    subprocess.run([sys.executable, "-c", FORKING_WHILE_COMPILING], check=True)


# Numba 0.61 has no setting that removes every cache folder, so the script clears its locators.
WITHOUT_A_CACHE = """
from numba.core.caching import CacheImpl
from dusknet.cli.main import main

CacheImpl._locator_classes.clear()
main(["explain", "net.cfg", "-nogpu"])
"""


def test_compiling_is_announced_and_needs_no_cache(project):
    result = subprocess.run([sys.executable, "-c", WITHOUT_A_CACHE], capture_output=True, text=True)
    assert "compiling the CPU kernels" in result.stderr and "Numba" in result.stdout


@pytest.mark.parametrize("letter_box", [False, True])
@pytest.mark.parametrize("shape", [(31, 50, 3), (90, 1, 3), (5, 4, 1)])
def test_resizing_bytes(shape, letter_box):
    image = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)[:, ::-1]
    resize, backend = Resize.from_sizes(shape[1::-1], (24, 16), letter_box), import_backend("cpu")
    buffer = backend.allocate_input((2, shape[2], 16, 24), torch.device("cpu"), 1)
    backend.resize(image, buffer[1], resize.inner, 0.5)
    want = resize.apply(to_input(image, 3, buffer.device))
    assert error(buffer[1:], want) < 1e-6 and buffer._base.count_nonzero() == want.count_nonzero()
