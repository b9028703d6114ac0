"""Checks a cfg and its weights, and prints the result as JSON: `python -m ... CFG [WEIGHTS]`."""

import json
import sys
from typing import Any

from dusknet.model.network import Network
from dusknet.model.pretrained import find_local_checkpoint
from dusknet.project.adapt_cfg import is_task_aligned
from dusknet.project.check.findings import Findings, NetworkFacts
from dusknet.project.fine_tune import count_checked_classes
from dusknet.tasks.base import check_batch, check_iterations, require_single_frames


def check_network(cfg: str, weights: str | None = None) -> dict[str, Any]:
    findings, facts = Findings(), NetworkFacts()
    with findings.collect():
        net = Network.from_cfg(cfg)
        with findings.collect():
            facts = _get_facts(net)
        with findings.collect():
            check_batch(net)
        with findings.collect():
            net.check_trainable()
            require_single_frames(net)
        with findings.collect():
            if find_local_checkpoint(net.settings, net.net_section):
                net.load_start_weights(weights)
            elif weights:  # A backbone on Hugging Face is not downloaded just to check it.
                net.load_weights(weights, partial=True)
        check_iterations(net, weights)
    return {"findings": list(findings.items), "facts": facts}


def _get_facts(net: Network) -> NetworkFacts:
    size = net.settings.height, net.settings.width
    anchors = set()
    # The task-aligned loss trains on every box, whether or not an anchor fits it.
    for index, head in () if is_task_aligned(net) else net.heads.items():
        x_units, y_units = head.get_anchor_units(net.shapes[index], size)
        anchors |= {
            (width / x_units, height / y_units) for width, height in head.list_own_anchors()
        }
    classes = count_checked_classes(net)
    unused_anchors = sorted(net.find_unused_anchors())
    return NetworkFacts(bool(net.heads), classes, size[::-1], sorted(anchors), unused_anchors)


if __name__ == "__main__":
    json.dump(check_network(*sys.argv[1:]), sys.stdout)
