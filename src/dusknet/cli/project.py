"""The model that a command's arguments name."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict, Unpack

from dusknet.compiler.engine import Engine
from dusknet.compiler.pipeline import Target
from dusknet.dialect import Dialect
from dusknet.errors import DusknetError
from dusknet.formats.datafile import DataFile
from dusknet.formats.lists import read_names
from dusknet.kernels.filters import PadValue
from dusknet.layers.class_tree import TREE_THRESHOLD
from dusknet.network import Network
from dusknet.notices import log
from dusknet.tasks.detector.finding import Detector, get_head_options


class ModelFlags(TypedDict, total=False):
    device: str
    precision: str
    dialect: str
    xnor_padding: PadValue


class Project(NamedTuple):
    data: DataFile
    names: list[str]
    detector: Detector
    dialect: Dialect


def open_project(
    data: str,
    cfg: str,
    weights: str | None,
    hier: float = TREE_THRESHOLD,
    **flags: Unpack[ModelFlags],
) -> Project:
    data_file, net = DataFile(data), open_network(cfg, weights, flags.get("dialect"))
    net.check_tree_options(hier)
    names = read_names(data_file.file("names"), get_head_options(net).classes)
    return Project(data_file, names, Detector(open_engine(net, flags)), net.dialect)


def open_network(cfg: str, weights: str | None, dialect: str | None) -> Network:
    net = Network.from_cfg(cfg, dialect)
    if weights is None:
        log.warning("no weights were given, so the network's are random")
    else:
        net.load_weights(weights)
    return net


def open_engine(net: Network, flags: ModelFlags, outputs: Sequence[int] = ()) -> Engine:
    chosen = flags.get("device"), flags.get("precision"), flags.get("xnor_padding", 0)
    return Engine(net, Target.chosen(*chosen), outputs)


def parse_layer_number(written: str, net: Network) -> int:
    if not written.isdecimal() or int(written) >= len(net.layers):
        cause = f"has the layers 0 to {len(net.layers) - 1}, so LAYER cannot be {written}"
        raise DusknetError(cause, net.net_section.path)
    return int(written)
