"""The model that a command's arguments name."""

from typing import NamedTuple, TypedDict, Unpack

from dusknet.compiler.engine import Engine
from dusknet.devices import choose_device, choose_dtype
from dusknet.dialect import Dialect
from dusknet.formats.datafile import DataFile
from dusknet.formats.lists import read_names
from dusknet.network import Network
from dusknet.notices import log
from dusknet.tasks.detector.finding import Detector, last_head


class ModelFlags(TypedDict, total=False):
    device: str
    precision: str
    dialect: str


class Project(NamedTuple):
    data: DataFile
    names: list[str]
    detector: Detector
    dialect: Dialect


def open_project(data: str, cfg: str, weights: str | None, **flags: Unpack[ModelFlags]) -> Project:
    data_file, device = DataFile(data), choose_device(flags.get("device"))
    net = Network.from_cfg(cfg, flags.get("dialect"))
    names = read_names(data_file.file("names"), last_head(net).classes)
    if weights is None:
        log.warning("no weights were given, so the network's are random")
    else:
        net.load_weights(weights)
    engine = Engine(net, device, choose_dtype(flags.get("precision"), device))
    return Project(data_file, names, Detector(engine), net.dialect)
