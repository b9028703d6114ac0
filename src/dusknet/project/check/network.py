"""Checks a cfg and its weights, and prints the result as JSON: `python -m ... CFG [WEIGHTS]`."""

import json
import sys
from typing import Any

from dusknet.inference.classifier import count_classes
from dusknet.inference.detector import get_head_options
from dusknet.model.network import Network
from dusknet.project.check.findings import Findings
from dusknet.tasks.base import check_batch, check_iterations, require_single_frames


def examine(cfg: str, weights: str | None = None) -> dict[str, Any]:
    findings, facts = Findings(), {}
    with findings.gathering():
        net = Network.from_cfg(cfg)
        with findings.gathering():
            facts = _facts(net)
        with findings.gathering():
            check_batch(net)
        with findings.gathering():
            net.check_trainable()
            require_single_frames(net)
        with findings.gathering():
            if weights:
                net.load_weights(weights, partial=True)
        check_iterations(net, weights)
    return {"findings": list(findings.found), "facts": facts}


def _facts(net: Network) -> dict[str, Any]:
    size = net.settings.height, net.settings.width
    anchors = {
        tuple(
            side / units
            for side, units in zip(anchor, head.anchor_units(net.shapes[index], size), strict=True)
        )
        for index, head in net.heads.items()
        for anchor in head.own_anchors()
    }
    classes = get_head_options(net).classes if net.heads else count_classes(net)
    return {
        "detects": bool(net.heads),
        "classes": classes,
        "size": size[::-1],
        "anchors": sorted(anchors),
        "idle_anchors": sorted(net.idle_anchors()),
    }


if __name__ == "__main__":
    json.dump(examine(*sys.argv[1:]), sys.stdout)
