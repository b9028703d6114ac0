"""The error that ends a run which can no longer learn."""

from dusknet.errors import DusknetError
from dusknet.network import Network


def diverged(net: Network, symptom: str) -> DusknetError:
    iteration = net.seen // net.settings.batch
    return net.net_section.error(
        f"training diverged by iteration {iteration}: {symptom}. Lower "
        f"learning_rate={net.settings.learning_rate:g} or raise burn_in; earlier checkpoints are "
        "untouched",
        "learning_rate",
    )
