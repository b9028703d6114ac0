"""How a batch is cut into passes, and dealt among processes."""

from dusknet.network import Network
from dusknet.notices import log


def count_micro_batches(net: Network, processes: int) -> int:
    """How many subdivisions each process runs in an iteration."""
    s = net.settings
    if reads_sequences(net):
        # Each subdivision goes on from the last one's state, so the streams are dealt instead.
        streams = s.batch // (s.subdivisions * s.time_steps)
        _check_even(net, streams, "streams", s.subdivisions, processes)
        return s.subdivisions
    _check_even(net, s.batch, "images", 1, processes)
    passes = find_next_divisor(s.batch // processes, -(-s.subdivisions // processes))
    if passes * processes != s.subdivisions:
        raised = f"subdivisions={s.subdivisions} is raised to {passes * processes}"
        log.info(f"{raised}, to be dealt among {processes} processes")
    return passes


def find_next_divisor(images: int, least: int) -> int:
    return next(passes for passes in range(least, images + 1) if images % passes == 0)


def reads_sequences(net: Network) -> bool:
    return any(layer.remembers or layer.steps > 1 for layer in net.recurrent)


def _check_even(net: Network, count: int, unit: str, batch_for_one: int, processes: int) -> None:
    if count % processes:
        fitting = -(-count // processes) * processes * batch_for_one
        cause = f"a batch's {count} {unit} cannot be dealt evenly among {processes} processes"
        raise net.net_section.error(f"{cause}; batch={fitting} can", "batch")
