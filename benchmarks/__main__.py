import argparse

import torch

from benchmarks import (
    accuracy,
    adversarial,
    avx2,
    binary_layers,
    check,
    compare,
    endurance,
    import_labels,
    int8,
    iteration,
    kills,
    ladder,
    loader,
    packed,
    predict,
    predict_memory,
    recipe,
    scaling,
    start_up,
    tiling,
    tracking,
)
from dusknet.data.prefetch import count_cores

parser = argparse.ArgumentParser(prog="python -m benchmarks")
commands = parser.add_subparsers(required=True)
training = accuracy, iteration, recipe, loader, endurance, kills, scaling
deployment = start_up, predict, predict_memory, tracking, tiling
others = ladder, int8, packed, binary_layers, adversarial, check, import_labels
for module in compare, avx2, *training, *deployment, *others:
    name, summary = module.__name__.rpartition(".")[2].replace("_", "-"), module.__doc__
    command = commands.add_parser(name, help=summary, description=summary)
    module.add_arguments(command)
    command.set_defaults(measure=module.measure)
options = vars(parser.parse_args())

gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
vectors = torch.backends.cpu.get_cpu_capability()
print(f"{gpu}, {count_cores()} {vectors} cores, torch {torch.__version__}")
options.pop("measure")(**options)
