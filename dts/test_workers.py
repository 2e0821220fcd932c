"""Every arrangement of a daemon's threads. devtools/test also runs this under the sanitizers."""

import signal

import pytest

from framework.arrangement import ON_A_PORT, ON_THE_SWITCH
from framework.bystander import Culprit
from framework.retries import LONG_ACK_TIMEOUT, no_retries
from framework.runner import run_pair, start_pair, wait_pair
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
# Deep queues of large messages, which give a helper work. Each worker gets some of the QPs.
BULK = "verbs-check -g 1 --qps 4 --depth 16 --min-size 100000 --max-size 300000"


@pytest.fixture(autouse=True)
def verbs_check(tree):
    tree.program("verbs-check")


def run_checks(server, client, names, ack_timeout=18):
    for name in names:
        exchange(f"verbs-check --ack-timeout {ack_timeout} {CHECKS[name]} -g", server, client)


@pytest.mark.parametrize("name", CHECKS)
def test_on_the_switch(host, name):
    daemon = host.daemon(lcores=2)
    with no_retries(daemon):
        run_checks(daemon, daemon, [name], LONG_ACK_TIMEOUT)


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


@pytest.mark.parametrize("arrangement", ON_THE_SWITCH, ids=str)
def test_bulk_traffic_needs_no_retries(host, arrangement):
    """In one direction, no other traffic comes to wake a worker that has overslept."""
    ends = arrangement.start(host)
    for options in ("--op write --one-way", "--op read --one-way --events",
                    "--op send --one-way --events --memory memfd", "--poll-last-byte"):
        with no_retries(ends.daemons[0]):
            run_pair(ends.server, ends.client,
                     f"{BULK} --rounds 2 --ack-timeout {LONG_ACK_TIMEOUT} {options}")


def start_endless_bulk(ends, port):
    command = f"{BULK} --rounds 0 --events --ack-timeout 18 --port {port}"
    pair = start_pair(ends.server, command, ends.client, f"{command} 127.0.0.1", ready=port)
    pair[1].expect("^running")
    return pair


@pytest.mark.parametrize("idle", ["sleep", "poll"])
@pytest.mark.parametrize("arrangement", ON_THE_SWITCH + ON_A_PORT, ids=str)
def test_commands_during_bulk_traffic(host, arrangement, idle):
    ends = arrangement.start(host, idle)
    daemon = ends.daemons[0]
    server, client = start_endless_bulk(ends, 18515)

    def await_growth(counter, amount):
        goal = daemon.totals(counter)[counter] + amount
        client.wait_for(lambda: daemon.totals(counter)[counter] >= goal, f"{counter} to grow")

    # These clients make, use and destroy objects of every kind, and are killed as they do.
    culprit = Culprit(host, daemon, "kills", 3)
    victims = start_endless_bulk(ends, 18516)
    await_growth("rcvd_pkts", 2000)
    for victim in victims:
        victim.stop(signal.SIGKILL)
    culprit.finish()

    capture = host.start("uroce capture /dev/null", env=daemon.env, root=daemon.root)
    capture.expect("capturing")
    await_growth("rcvd_pkts", 500)
    assert capture.stop().returncode == 0

    # With a count, the last rule gets a later frame if another rule has taken its own.
    daemon.control("fault add drop,opcode=write,nth=50 duplicate,rate=1% reorder,nth=100,count=1")
    await_growth("duplicate_request", 1)
    client.wait_for(lambda: all(rule["hits"] for rule in daemon.status()["faults"]), "the faults")
    daemon.control("fault clear")

    for change in "add", "del":
        daemon.control(f"address {change} 203.0.113.1/24 --vlan 7 --device end1")
    client.send_signal(signal.SIGTERM)
    wait_pair(server, client)
