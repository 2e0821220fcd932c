"""Two workers in one daemon. devtools/test also runs this suite under ThreadSanitizer."""

import pytest

from framework.runner import start_pair, wait_pair
from framework.traffic import exchange

CHECKS = {
    "shared_cq": "-q 64 -t 4 -n 3 --max-size 9000",
    "shared_cq_with_events": "-q 16 -t 4 -n 10 -e",
    "shared_cq_with_threads": "-q 16 -t 4 -n 5 --threads 4",
    "shared_srq": "-q 32 -t 4 -n 3 --srq",
    "one_counter": "-q 32 -n 8 --shared-counter",
    "datagrams": "-q 16 -t 4 -n 5 -c ud",
}
# With one queue, the second worker gets and sends every frame through the first.
PORTS = {"one_queue": 'port = "net_af_packet0,iface={},framecnt=4096"',
         "two_queues": 'port = "net_af_packet0,iface={},framecnt=4096,qpairs=2"',
         "interface": 'interface = "{}"'}


@pytest.fixture(autouse=True)
def verbs_check(tree):
    tree.program("verbs-check")


def run_checks(server, client, names):
    for name in names:
        exchange(f"verbs-check --ack-timeout 18 {CHECKS[name]} -g", server, client)


@pytest.mark.parametrize("name", CHECKS)
def test_on_the_switch(host, name):
    daemon = host.daemon(lcores=2)
    run_checks(daemon, daemon, [name])


@pytest.mark.parametrize("port", PORTS)
def test_on_a_link(host, port):
    host.run(["sh", "-c", "echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6"], root=True)
    host.veth("eth1", "eth2")
    a, b = (host.daemon(f'[[device]]\n{PORTS[port].format(f"eth{n}")}\n'
                        f'address.ip = "192.0.2.{n}/24"', lcores=2, root=True) for n in (1, 2))
    run_checks(a, b, ["shared_cq", "shared_srq", "one_counter"])


def test_both_workers_carry_traffic_while_the_tables_change(host):
    daemon = host.daemon(lcores=2)
    command = "verbs-check -n 0 -q 8 -t 4 --ack-timeout 18 -g 1"
    server, client = start_pair(daemon, command, daemon, f"{command} 127.0.0.1")
    client.expect("^running")
    assert {qp["worker"] for qp in daemon.device()["qps"] if qp["pid"] == client.pid
            and qp["sent_pkts"]} == {0, 1}
    for change in ["add", "del"] * 3:
        daemon.control(f"address {change} 203.0.113.1/24 --vlan 7")
    client.stop()
    wait_pair(server, client)
