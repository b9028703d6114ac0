"""The model that a command's arguments name."""

from typing import NamedTuple, TypedDict, Unpack

from dusknet.compiler.engine import Engine
from dusknet.compiler.pipeline import Target
from dusknet.dialect import Dialect
from dusknet.formats.datafile import DataFile
from dusknet.formats.lists import read_names
from dusknet.kernels.filters import Border
from dusknet.network import Network
from dusknet.notices import log
from dusknet.tasks.detector.finding import Detector, last_head


class ModelFlags(TypedDict, total=False):
    device: str
    precision: str
    dialect: str
    xnor_padding: Border


class Project(NamedTuple):
    data: DataFile
    names: list[str]
    detector: Detector
    dialect: Dialect


def open_project(data: str, cfg: str, weights: str | None, **flags: Unpack[ModelFlags]) -> Project:
    data_file, net = DataFile(data), Network.from_cfg(cfg, flags.get("dialect"))
    names = read_names(data_file.file("names"), last_head(net).classes)
    if weights is None:
        log.warning("no weights were given, so the network's are random")
    return Project(data_file, names, Detector(open_engine(net, weights, flags)), net.dialect)


def open_engine(net: Network, weights: str | None, flags: ModelFlags) -> Engine:
    target = Target.chosen(
        flags.get("device"), flags.get("precision"), flags.get("xnor_padding", 0)
    )
    if weights is not None:
        net.load_weights(weights)
    return Engine(net, target)
