"""--interface: a device that shares a kernel interface with its host."""

import pytest
from scapy.layers.inet import ICMP, IP, UDP
from scapy.layers.inet6 import ICMPv6DestUnreach, ICMPv6EchoReply, ICMPv6EchoRequest, IPv6
from scapy.layers.l2 import Ether

from framework.frames import BTH, Wire
from framework.process import wait_until
from framework.traffic import WORKLOADS, exchange, find_gid

MAC = "02:00:00:00:00:01"
ON_ETH0 = '[[device]]\ninterface = "eth0"'


@pytest.fixture
def far(lab, host):
    """The host at the other end of `host`'s eth0."""
    far = lab.host()
    host.veth("eth0", "eth0", far)
    host.ip(f"link set eth0 address {MAC}")
    host.configure("eth0", "192.0.2.1/24", "2001:db8::1/64")
    far.configure("eth0", "192.0.2.2/24", "2001:db8::2/64")
    return far


def test_two_hosts(tree, host, far):
    tree.program("verbs-check")
    server, client = (each.uroce("--interface", "eth0", root=True) for each in (host, far))
    for gid in 1, 2:
        exchange(WORKLOADS["rc_check"], server, client, (gid, gid), "192.0.2.1")


def test_through_the_kernel_s_router(tree, lab, host, far):
    tree.program("verbs-check")
    beyond = lab.host()
    far.veth("eth1", "eth0", beyond)
    far.configure("eth1", "198.51.100.254/24")
    far.run(["sh", "-c", "echo 1 >/proc/sys/net/ipv4/ip_forward"], root=True)
    beyond.configure("eth0", "198.51.100.1/24")
    beyond.ip("route add default via 198.51.100.254")
    server, client = (each.daemon(ON_ETH0, root=True) for each in (host, beyond))
    host.ip("route add 198.51.100.0/24 via 192.0.2.2")
    exchange(WORKLOADS["rc_check"], server, client, address="192.0.2.1")


def test_follows_the_kernel(host, far):
    daemon = host.daemon(ON_ETH0, root=True)
    device = daemon.device()
    assert (device["mac"], device["mtu"], device["active_mtu"]) == (MAC, 1500, 1024)
    assert [find_gid(device, ip) for ip in ("fe80::ff:fe00:1", "192.0.2.1", "2001:db8::1")] \
        == [0, 1, 2]

    def after(command, followed):
        host.ip(command)
        wait_until(lambda: followed(daemon.device()), f"the device to follow `ip {command}`")

    after("address add 203.0.113.1/24 dev eth0", lambda device: find_gid(device, "203.0.113.1"))
    after("address del 192.0.2.1/24 dev eth0", lambda device: not find_gid(device, "192.0.2.1"))
    assert find_gid(daemon.device(), "2001:db8::1") == 2
    after("link set eth0 mtu 9000", lambda device: device["active_mtu"] == 4096)
    after("link set eth0 address 02:00:00:00:00:07",
          lambda device: {gid["mac"] for gid in device["gids"]} == {"02:00:00:00:00:07"})
    after("link set eth0 down", lambda device: device["link"] == "down")
    after("link set eth0 up", lambda device: device["link"] == "up")
    after("link delete eth0", lambda device: device["link"] == "down")


@pytest.mark.parametrize("ip, echo, is_reply", [
    (IP(src="192.0.2.2", dst="192.0.2.1"), ICMP(), lambda f: ICMP in f and f[ICMP].type == 0),
    (IPv6(src="2001:db8::2", dst="2001:db8::1"), ICMPv6EchoRequest(),
     lambda f: ICMPv6EchoReply in f),
], ids=["ipv4", "ipv6"])
def test_the_kernel_sends_no_errors_and_nothing_is_answered_twice(host, far, ip, echo, is_reply):
    wire = Wire(far, "eth0")
    header = Ether(src="02:00:00:00:00:02", dst=MAC) / ip

    def errors_and_replies():
        wire.seen.clear()
        wire.send(header / UDP(sport=0xc000, dport=4791) / BTH(opcode=4, dqpn=99, icrc=0))
        wire.send(header / echo)
        wire.expect(is_reply)
        list(wire.frames(0.2))
        errors = [f for f in wire.seen if ICMPv6DestUnreach in f or ICMP in f and f[ICMP].type == 3]
        return len(errors), sum(map(is_reply, wire.seen))

    assert errors_and_replies() == (1, 1)
    daemon = host.daemon(ON_ETH0, root=True)
    assert errors_and_replies() == (0, 1)
    wait_until(lambda: daemon.device()["counters"]["rx_drop_icrc"] == 1, "the frame to be counted")


def test_in_a_user_namespace(host):
    if host.run("unshare -Urn true", check=False).returncode != 0:
        pytest.skip("an ordinary user may not make a user namespace here")
    listing = host.run(["unshare", "-Urn", "sh", "-ec", """
        ip link add name eth0 up type veth peer name eth1
        ip address add 192.0.2.1/24 dev eth0
        uroce run --interface eth0 -- ibv_devinfo -v"""])
    assert "::ffff:192.0.2.1" in listing.stdout


@pytest.mark.parametrize("name, root, words", [
    ("eth0", False, "needs CAP_NET_RAW"),
    ("eht0", True, 'no interface "eht0"; this network namespace has lo'),
])
def test_refusals(host, far, name, root, words):
    refused = host.uroce("--interface", name, root=root).run("true", check=False)
    assert refused.returncode != 0
    assert words in refused.stderr


def test_one_device_for_each_interface(host, far):
    host.daemon(ON_ETH0, root=True)
    refused = host.uroce("--interface", "eth0", root=True).run("true", check=False)
    assert "already has a uroce device" in refused.stderr
