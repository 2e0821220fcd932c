"""Beside another DPDK application: dpdk-testpmd as the switch, and as a noisy neighbour."""

import contextlib
import re

import pytest

from framework.lab import require
from framework.traffic import WORKLOADS, exchange
from framework.uroce import small_eal

MAC = "02:00:00:00:00:01"


@contextlib.contextmanager
def running_testpmd(host, ports, options, root=False):
    """It spins on a core, so it lives no longer than the block."""
    require("dpdk-testpmd")
    process = host.start(["stdbuf", "-oL", "dpdk-testpmd", *small_eal(lcores=2),
                          *(f"--vdev={port}" for port in ports), "--", "--total-num-mbufs=4096",
                          "--mbuf-size=4608", "--disable-link-check", "--no-mlockall", *options],
                         stdin=True, root=root)
    process.expect("Press enter to exit")
    yield process
    process.write("\n")
    process.wait()


def config(port, host_number):
    return f"""[[device]]
        port = "{port}"
        mac = "02:00:00:00:00:0{host_number}"
        address = [{{ip = "192.0.2.{host_number}/24"}}, {{ip = "2001:db8::{host_number}/64"}},
                   {{ip = "198.51.100.{host_number}/24", vlan = 100}}]"""


@pytest.fixture(autouse=True)
def verbs_check(tree):
    tree.program("verbs-check")


def test_two_daemons_through_io_forwarding(host):
    # As memif's server, testpmd 22.11 can crash on its way out.
    links = {n: f"socket=link{n},bsize=4352" for n in (1, 2)}
    daemons = [host.daemon(config(f"net_memif0,role=server,{links[n]}", n)) for n in links]
    ports = [f"net_memif{n},role=client,{links[n]}" for n in links]
    with running_testpmd(host, ports, ["--forward-mode=io"]) as testpmd:
        for daemon in daemons:
            daemon.wait_for_link()
        for command in WORKLOADS.values():
            for gid in 1, 2, 3:
                exchange(command, *daemons[::1 if gid % 2 else -1], (gid, gid))
        a, b = (daemon.device()["counters"] for daemon in daemons)

    for each in a, b:
        assert each["rcvd_pkts"] > 1000
        assert (each["out_of_sequence"], each["rx_drop_port_missed"]) == (0, 0)
    totals = testpmd.stdout.partition("Accumulated forward statistics")[2]
    assert int(re.search(r"TX-packets: (\d+)", totals)[1]) >= a["rcvd_pkts"] + b["rcvd_pkts"]


def test_a_flooded_device_keeps_serving(host):
    for name in "device", "peer", "noise":
        host.veth(name, f"to-{name}")
    host.bridge("bridge", "to-device", "to-peer", "to-noise")
    flooded, peer = (host.daemon(config(f"net_af_packet0,iface={name},framecnt=4096", n), root=True)
                     for n, name in ((1, "device"), (2, "peer")))

    def noise_seen():
        return flooded.device()["counters"]["rx_drop_other_protocol"]

    with running_testpmd(host, ["net_af_packet0,iface=noise"],
                         ["--forward-mode=txonly", f"--eth-peer=0,{MAC}"], root=True):
        flooded.process.wait_for(lambda: noise_seen() > 10_000, "the flood")
        before = noise_seen()
        exchange("verbs-check -e -n 5 -q 2 --ack-timeout 17 -g", flooded, peer)
        assert noise_seen() > before
