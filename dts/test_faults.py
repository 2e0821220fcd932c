"""Fault rules on a running daemon: what programs see, and what they must never see."""

import re
import signal

import pytest

from framework.frames import tshark
from framework.lab import require
from framework.process import wait_until
from framework.rdma_cm import listens, wait_rping
from framework.runner import run_pair, start_pair, wait_pair
from framework.tree import CHECKOUT

ONE_PERCENT_EACH = [f"{action},rate=0.01" for action in ("drop", "duplicate", "reorder", "corrupt")]
# One WRITE of 100 frames. It waits so long for an answer that only a fault makes it resend.
LONG_WRITE = "-g 1 -o write -s 102400 -m 1024 -q 1 -t 1 -n 1 --one-way --ack-timeout 22"


@pytest.fixture(scope="module")
def check(tree):
    return tree.program("verbs-check")


@pytest.fixture(scope="module")
def mistakes(tree):
    return tree.program("verbs-mistakes")


@pytest.fixture
def daemon(host):
    return host.daemon()


def add(daemon, *rules):
    daemon.control(["fault", "add", *rules])


def hits(daemon):
    return [fault["hits"] for fault in daemon.status()["faults"]]


def start_endless(daemon, check, options=""):
    command = f"{check} -n 0 -q 1 -e {options}"
    pair = start_pair(daemon, command, daemon.using("--explain"), f"{command} 127.0.0.1")
    pair[1].expect("^running")
    return pair


def assert_each_fault_struck(daemon):
    print("hits", hits(daemon))
    assert min(hits(daemon)) > 0
    counters = daemon.device()["counters"]
    assert counters["rx_drop_icrc"] == hits(daemon)[3]
    assert counters["retransmitted_pkts"] > 0


@pytest.mark.parametrize("options", ["-m 1024", "--shared-counter -q 8"], ids=["bytes", "counter"])
def test_results_are_exact_under_every_fault(daemon, check, options):
    add(daemon, *ONE_PERCENT_EACH)
    for end in run_pair(daemon, daemon, f"{check} -n 10 --ack-timeout 12 {options}"):
        assert "verified 10 rounds" in end.stdout
    assert_each_fault_struck(daemon)


def test_rping_is_exact_under_every_fault(daemon):
    """The connection manager's own frames are hit too."""
    add(daemon, *ONE_PERCENT_EACH)
    common = "-a 127.0.0.1 -C 40 -S 60000 -V"
    wait_rping(*start_pair(daemon, f"rping -s {common}", daemon, f"rping -c -v {common}",
                           lambda: listens(daemon)), rounds=40)
    assert_each_fault_struck(daemon)


def test_a_dead_link_ends_in_retry_exceeded_when_the_settings_imply(host, mistakes):
    """The specification lets a timeout run up to four times as long, and never less."""
    process = host.uroce("--fault", "drop", "--explain").run(
        ["sh", "-ec", f"{mistakes} dead-link; uroce fault list"])
    implied = 3 * 4096 * 2**16
    taken = int(re.search(r"nanoseconds=(\d+)", process.stdout)[1])
    print(f"{taken} ns, {implied} implied")
    assert implied <= taken < 4 * implied
    assert re.search(r"^3 +drop$", process.stdout, re.M)
    assert re.search(r"retries exceeded: 3 frames to fe80:\S+ got no answer", process.stderr)


@pytest.mark.parametrize("rule, counted", [
    ("drop,psn=5,count=1", {"packet_seq_err": 1}),
    ("corrupt,opcode=write,nth=7", {"rx_drop_icrc": 1, "packet_seq_err": 1}),
    ("duplicate,psn=5", {"duplicate_request": 1, "retransmitted_pkts": 0}),
    ("reorder,opcode=7,nth=2,time=1s", {"packet_seq_err": 1}),
    ("delay,opcode=8,time=50ms", {"retransmitted_pkts": 0}),
    ("ecn,psn=5", {"np_ecn_marked_roce_packets": 1, "np_cnp_sent": 1, "rp_cnp_handled": 1}),
])
def test_one_fault_has_its_one_effect(daemon, check, rule, counted):
    add(daemon, rule)
    run_pair(daemon, daemon, f"{check} {LONG_WRITE}")
    assert hits(daemon) == [1]
    counters = daemon.device()["counters"]
    assert {name: counters[name] for name in counted} == counted


def test_a_delay_lasts_its_time(daemon, mistakes):
    add(daemon, "delay,opcode=ack,time=200ms")
    output = daemon.run([mistakes, "none"]).stdout
    assert int(re.search(r"nanoseconds=(\d+)", output)[1]) >= 200e6


def test_the_same_seed_hits_the_same_frames(host):
    require("tshark")

    def dropped(seed):
        capture = host.lab.directory / host.lab.unique("seed.pcapng")
        host.uroce("--pcap", capture, "--fault", "drop,rate=0.1", "--seed", seed).run(
            "uroce peer --remote 127.0.0.1 --qpn 99 --type uc --send send --size 64 --count 200")
        return tshark(capture, "infiniband.bth.psn", where='frame.comment contains "fault"')

    first = dropped(5)
    assert len(first) > 5
    assert dropped(5) == first
    assert dropped(6) != first


def test_a_rule_can_name_a_device_and_a_vlan(host, check):
    daemon = host.daemon("""
        faults = ["drop,vlan=8", "drop,device=idle", "duplicate,device=right,vlan=7,psn=5"]
        device = [{name = "left", address = [{ip = "192.0.2.1/24", vlan = 7}]},
                  {name = "right", address = [{ip = "192.0.2.2/24", vlan = 7}]},
                  {name = "idle"}]""")
    run_pair(daemon.using("--device", "right"), daemon.using("--device", "left"),
             f"{check} {LONG_WRITE}")
    assert hits(daemon) == [0, 0, 1]
    assert daemon.device(1)["counters"]["duplicate_request"] == 1


@pytest.mark.parametrize("trigger", ["", ",nth=3"], ids=["now", "on-a-frame"])
def test_a_qp_is_forced_into_error(daemon, check, trigger):
    server, client = start_endless(daemon, check)
    [qpn] = [qp["qpn"] for qp in daemon.device()["qps"] if qp["pid"] != server.pid]
    add(daemon, f"qp-error,qpn={qpn}{trigger}")
    assert client.wait(check=False).returncode == 1
    assert f"QP {qpn} was put in the error state by fault rule" in client.stderr
    assert "Flushed" in client.stderr


def test_traffic_survives_a_flap(daemon, check):
    watcher = daemon.start("stdbuf -oL ibv_asyncwatch")
    watcher.expect("async event FD")
    server, client = start_endless(daemon, check)
    add(daemon, "flap,nth=5,time=50ms")
    watcher.expect(r"IBV_EVENT_PORT_ERR.*\n.*IBV_EVENT_PORT_ACTIVE")
    server.send_signal(signal.SIGTERM)
    wait_pair(server, client)
    assert daemon.device()["counters"]["retransmitted_pkts"] > 0


@pytest.mark.parametrize("rule, complaint", [
    ("fail,verb=open_device,errno=eio", "open the device: Input/output error"),
    ("fail,verb=reg_mr,nth=2", "register memory: Cannot allocate memory"),
    ("fail,verb=modify_qp,nth=3,errno=einval", "move a QP to RTS: Invalid argument"),
    ("fail,verb=post_send,errno=eagain", "post a send: Resource temporarily unavailable"),
    ("limit,max_mr=1", "register memory: Cannot allocate memory"),
])
def test_a_verb_fails_on_request_and_that_is_no_misuse(host, mistakes, rule, complaint):
    process = host.uroce("--fault", rule, "--strict").run([mistakes, "none"], check=False)
    assert (process.returncode, process.stderr) == (1, f"verbs-mistakes: {complaint}\n")


def test_a_running_program_meets_a_new_rule_for_its_posts(daemon, check):
    server, client = start_endless(daemon, check)
    add(daemon, "fail,verb=post_recv,errno=eio")
    assert "post a receive: Input/output" in "".join(
        end.wait(check=False).stderr for end in (server, client))


def test_lowered_limits_are_advertised_until_cleared(daemon):
    def advertised():
        text = daemon.run("ibv_devinfo -v").stdout
        return [int(re.search(rf"\s{name}:\s+(\d+)", text)[1]) for name in ("max_qp", "max_cqe")]

    usual = advertised()
    add(daemon, "limit,max_qp=16,max_cqe=100")
    assert advertised() == [16, 100]
    daemon.control("fault clear")
    assert advertised() == usual
    assert daemon.control("fault list --json").stdout == "[]\n"


@pytest.mark.parametrize("rule, word", [("drop,rat=0.1", '"rat"'), ("drop,device=eth9", '"eth9"'),
                                        ("qp-error,qpn=77", "no QP 77")])
def test_a_wrong_rule_is_refused_wherever_it_is_given(host, daemon, rule, word):
    file = host.lab.write("faults.toml", f'faults = ["{rule}"]')
    for process in (daemon.control(["fault", "add", rule], check=False),
                    host.uroce("--fault", rule).run("true", check=False),
                    host.uroce("--config", file).run("true", check=False)):
        assert process.returncode != 0 and word in process.stderr, process.report()
    assert hits(daemon) == []
    wait_until(lambda: host.daemon_pids() == [daemon.process.pid], "the failed daemons to end")


def test_the_manuals_example(host):
    page = (CHECKOUT / "docs/faults.md").read_text()
    script = host.lab.write("error-paths.sh", re.search(r"```sh\n(.*?)```", page, re.S)[1])
    printed = re.search(r"```text\n(.*?)```", page, re.S)[1]
    assert host.run(["sh", script]).stdout == printed
