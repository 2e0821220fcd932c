"""The harness itself, and its checker on a device that is not ours."""

import pytest
from scapy.layers.l2 import Dot1Q, Ether

from framework.frames import Wire
from framework.lab import Lab
from framework.runner import run_pair


def test_commands_run_without_privilege_on_a_host_of_their_own(host):
    assert "CapEff:\t0000000000000000" in host.run("cat /proc/self/status").stdout
    assert host.run("ip link add a type veth peer name b", check=False).returncode != 0
    assert [line.split()[0] for line in host.run("ip -brief link show up").stdout.splitlines()] \
        == ["lo"]


def test_a_failure_carries_the_programs_output(host):
    with pytest.raises(AssertionError, match=r"exit status 3\]\nout\nerr"):
        host.run(["sh", "-c", "echo out; echo err >&2; exit 3"])


def test_a_pair_fails_with_its_server(host):
    with pytest.raises(AssertionError, match="ended before the server to listen"):
        run_pair(host, host, "false")


def test_closing_a_lab_ends_even_orphans(tree):
    lab = Lab(tree)
    host = lab.host()
    orphan = int(host.run(["sh", "-c", "setsid sleep 1000 & echo $!"]).stdout)
    assert host.pids() == [orphan]
    lab.close()
    assert not lab.directory.exists()
    with pytest.raises(OSError):
        open(f"/proc/{orphan}/exe")


def test_a_wire_keeps_vlan_tags(host):
    host.veth("a", "b")
    sender, receiver = Wire(host, "a"), Wire(host, "b")
    frame = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / Dot1Q(vlan=7, prio=3) / b"hi"
    sender.send(frame)
    assert bytes(receiver.expect(lambda seen: seen.src == frame.src)) == bytes(frame)


@pytest.mark.parametrize("options", ["-c rc --poll-last-byte", "-c uc --events", "-c ud --srq"])
def test_the_checker_accepts_soft_roce(soft_roce, tree, options):
    guest, gid = soft_roce.guest, soft_roce.rxe.gid_index["ipv4"]
    for end in run_pair(guest, guest, f"{tree.program('verbs-check')} -g {gid} -n 3 {options}"):
        assert "verified 3 rounds" in end.stdout
