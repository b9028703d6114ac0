import argparse
import platform
from pathlib import Path

import torch

from benchmarks import iteration, loader, recipe
from dusknet.data.workers import usable_cores

parser = argparse.ArgumentParser(prog="python -m benchmarks")
commands = parser.add_subparsers(required=True)
for module in iteration, recipe, loader:
    name, summary = module.__name__.rpartition(".")[2], module.__doc__
    command = commands.add_parser(name, help=summary, description=summary)
    command.add_argument("data", type=Path, help="a .data file")
    command.add_argument("cfg", type=Path)
    module.add_arguments(command)
    command.set_defaults(measure=module.measure)
options = vars(parser.parse_args())

gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
print(f"{gpu}, {usable_cores()} {platform.machine()} cores, torch {torch.__version__}")
options.pop("measure")(**options)
