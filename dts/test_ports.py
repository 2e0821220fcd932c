"""What differs between DPDK drivers. test_examples.py carries traffic over each of them."""

import statistics
import time
from pathlib import Path

import pytest
from scapy.layers.inet import ICMP, IP
from scapy.layers.l2 import Ether
from scapy.utils import rdpcap, wrpcap

from framework.frames import Wire
from framework.process import cpu_seconds
from framework.traffic import WORKLOADS, exchange
from framework.uroce import small_eal

PING = Ether(src="02:00:00:00:00:02", dst="02:00:00:00:00:01") \
    / IP(src="192.0.2.2", dst="192.0.2.1") / ICMP(seq=7)


def config(port, number=1):
    return f"""[[device]]
        port = "{port}"
        mac = "02:00:00:00:00:0{number}"
        address.ip = "192.0.2.{number}/24"
        """


def is_echo_reply(frame):
    return ICMP in frame and (frame[ICMP].type, frame[ICMP].seq) == (0, 7)


def test_a_port_from_the_eal_arguments(host):
    host.veth("eth0", "far")
    wire = Wire(host, "far")
    host.daemon(config("net_af_packet7"), eal="--vdev net_af_packet7,iface=eth0", root=True)
    wire.send(PING)
    wire.expect(is_echo_reply)


def test_a_missing_port_is_named_beside_those_there_are(lab, host):
    refused = host.run(["dpdk-uroce", *small_eal(), "--vdev=net_null3", "--", "--config",
                        lab.write("a.toml", config("0000:3b:00.0"))], check=False)
    assert refused.returncode != 0
    assert 'no port "0000:3b:00.0" and could not probe it; it has net_null3' in refused.stderr


def test_capture_files_as_a_port(lab, host):
    arriving, leaving = lab.directory / "in.pcap", lab.directory / "out.pcap"
    wrpcap(str(arriving), [PING])
    daemon = host.daemon(config(f"net_pcap0,rx_pcap={arriving},tx_pcap={leaving}"))
    daemon.process.wait_for(
        lambda: leaving.stat().st_size and any(map(is_echo_reply, rdpcap(str(leaving)))), "a reply")


@pytest.mark.parametrize("arguments, link_mtu, active_mtu", [
    ("", 1500, 1024), ("", 9000, 1024), (",framesz=8192,blocksz=8192", 9000, 4096),
    (",framesz=8192,blocksz=8192", 2200, 2048)])
def test_the_mtu_is_what_both_driver_and_link_carry(tree, host, arguments, link_mtu, active_mtu):
    tree.program("verbs-check")
    host.veth("eth1", "eth2", mtu=link_mtu)
    a, b = (host.daemon(config(f"net_af_packet0,iface=eth{n}{arguments}", n), root=True)
            for n in (1, 2))
    assert a.device()["active_mtu"] == active_mtu
    exchange(WORKLOADS["rc_check"], a, b)


def test_a_memif_client_finds_a_late_server_and_its_successor(tree, host):
    tree.program("verbs-check")
    client = host.daemon(config("net_memif0,role=client"))
    for _ in range(2):
        client.wait_for_link("down")
        server = host.daemon(config("net_memif0,role=server", 2))
        client.wait_for_link()
        server.wait_for_link()
        exchange(WORKLOADS["rc_check"], server, client)
        assert server.process.stop().returncode == 0


def wake_ups(pid):
    return sum(int(path.read_text().split()[2])
               for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))


@pytest.mark.parametrize("port", ['port = "net_af_packet0,iface=eth0"', 'interface = "eth0"'],
                         ids=["af_packet", "interface"])
def test_an_idle_daemon_sleeps_until_a_frame_wakes_it(host, port):
    host.veth("eth0", "far")
    wire = Wire(host, "far")
    pid = host.daemon(config("").replace('port = ""', port), root=True).process.pid
    before = cpu_seconds(pid), wake_ups(pid)
    time.sleep(2)
    load = (cpu_seconds(pid) - before[0]) / 2
    assert load < 0.03
    assert wake_ups(pid) - before[1] < 400, "it polls"

    delays = []
    for _ in range(21):
        time.sleep(0.02)
        sent = wire.send(PING)
        delays.append(wire.expect(is_echo_reply).time - sent)
    print(f"idle: {load:.2%} of a core; answers in {statistics.median(delays) * 1e3:.2f} ms, "
          f"at worst {max(delays) * 1e3:.2f}")
    # The rest may have waited for a core.
    assert min(delays) < 0.002
