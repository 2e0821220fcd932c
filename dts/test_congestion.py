"""Rates on a running daemon. Load only makes things slower, so each time is a lower bound.

test/transport has the incast's throughput and fairness, in virtual time.
"""

import re
import time

import pytest

from framework.runner import run_pair

BOTTLENECK = """
switch = {{rate = "100 Mb/s", queue = "128 KiB"}}
device = [{{name = "senders", congestion_control = {0}, address = [{{ip = "192.0.2.1/24"}}]}},
          {{name = "sink", congestion_control = {0}, address = [{{ip = "192.0.2.2/24"}}]}}]
"""


@pytest.mark.parametrize("control", ["true", "false"])
def test_eight_senders_into_a_slow_port(host, tree, control):
    daemon = host.daemon(BOTTLENECK.format(control))
    start = time.monotonic()
    run_pair(daemon.using("--device", "sink"), daemon.using("--device", "senders"),
             f"{tree.program('verbs-check')} -g 1 -o write -s 65536 -q 8 -t 4 -n 2 --one-way -e")
    taken = time.monotonic() - start
    senders, sink = (device["counters"] for device in daemon.status()["devices"])
    print(taken, sink["rx_drop_switch_queue"])
    assert taken > sink["rcvd_bytes"] * 8 / 100e6
    assert sink["rx_drop_switch_queue"] > 0
    for count in sink["np_cnp_sent"], senders["rp_cnp_handled"]:
        assert (count > 0) == (control == "true")


def test_a_qps_rate_can_be_limited(host):
    process = host.run("uroce peer --remote 127.0.0.1 --qpn 17 --type uc --send send --size 1000 "
                       "--count 500 --rate '10 Mb/s'")
    assert float(re.search(r"^total (\S+) s: sent 500 frames", process.stdout, re.M)[1]) > 0.4
