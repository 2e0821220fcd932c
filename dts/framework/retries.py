"""On a switch that loses nothing, a retry means that a worker or a program missed a wake-up."""

import contextlib
from typing import Iterator

from .uroce import Uroce

# The QP attribute for 8.6 s. A loaded machine answers sooner, and a lost wake-up never does.
LONG_ACK_TIMEOUT = 21

_COUNTERS = ("retransmitted_pkts", "local_ack_timeout_err")


@contextlib.contextmanager
def no_retries(daemon: Uroce) -> Iterator[None]:
    """Requires traffic meanwhile, and no retry. Its QPs should have LONG_ACK_TIMEOUT."""
    before = daemon.totals("sent_pkts", *_COUNTERS)
    yield
    grown = {name: count - before[name] for name, count in daemon.totals(*before).items()}
    assert grown.pop("sent_pkts") > 0, "the daemon carried no traffic"
    assert not any(grown.values()), f"retries on a clean switch: {grown}"
