"""Each addressing rule as scapy and tshark see it, on the device of config/trunk.toml."""

import errno
import itertools
from collections import namedtuple

import pytest
from scapy.contrib.roce import AETH, GRH
from scapy.layers.inet import ICMP, IP, UDP
from scapy.layers.inet6 import (ICMPv6EchoReply, ICMPv6EchoRequest, ICMPv6MLReport2, ICMPv6ND_NA,
                                ICMPv6ND_NS, ICMPv6NDOptSrcLLAddr, IPv6)
from scapy.layers.l2 import ARP, Dot1Q

from framework.frames import BTH, Wire, tshark
from framework.neighbor import Neighbor, datagram, ethernet, mac_of, roce, vlan_of
from framework.probe import Probe
from framework.process import wait_until
from framework.rdma_cm import run_example, run_rping
from framework.traffic import WORKLOADS, as_gid, exchange, find_gid
from framework.tree import CHECKOUT

MAC, SECOND_MAC = "02:00:00:00:00:01", "02:00:00:00:02:01"
RC, UC, UD = 2, 3, 4
LOC_QP_OP_ERR, RETRY_EXC_ERR = 2, 12
PATH_MIG, PORT_ACTIVE, PORT_ERR, GID_CHANGE = 6, 9, 10, 18
UNTAGGED = 0xffff
MULTICAST_QP = 0xffffff

Gid = namedtuple("Gid", "index version address peer vlan mac")
GIDS = [Gid(2 * pair + version - 1, version, *rest) for pair, rest in enumerate([
    ("fe80::ff:fe00:1", "fe80::2", None, MAC),
    ("192.0.2.1", "192.0.2.2", None, MAC),
    ("2001:db8::1", "2001:db8::2", None, MAC),
    ("198.51.100.1", "198.51.100.2", 100, MAC),
    ("198.51.100.1", "198.51.100.2", 200, SECOND_MAC),
]) for version in (1, 2)]
IPV4, IPV6, VLAN_100, VLAN_200 = GIDS[3::2]


def network_of(gid):
    """As a ConnectX numbers them: GRH, IPv6, IPv4."""
    return 0 if gid.version == 1 else 1 if ":" in gid.address else 2


class Rig:
    """The device, a program on it with one UD QP, and scapy at the far end of its link."""

    def __init__(self, host, port):
        host.run(["sh", "-c", "echo 1 >/proc/sys/net/ipv6/conf/default/disable_ipv6"], root=True)
        host.veth("eth0", "far")
        self.wire = Wire(host, "far")
        self.far = Neighbor(self.wire)
        config = (CHECKOUT / "config/trunk.toml").read_text()
        if port == "interface":
            host.ip(f"link set eth0 address {MAC}")
            config = config.replace('port = "net_af_packet0,iface=eth0"', 'interface = "eth0"')
        self.daemon = host.daemon(config, root=True)
        self.probe = Probe(host, self.daemon, self.far.listen)
        self.ud = self.probe.create_qp(type=UD)

    def send(self, handle, peer=77):
        """The frame of one datagram."""
        self.probe.send(**self.ud, **handle, peer=peer)
        assert self.probe.sent() == {"status": 0}
        return self.far.expect()

    def send_from(self, gid, **address):
        return self.send(self.probe.create_ah(**{"gid": gid.index, "to": gid.peer, **address}))

    def inject(self, gid, transport=None, priority=0):
        transport = datagram(self.ud["qp"]) if transport is None else transport
        self.wire.send(ethernet(mac_of(gid.peer, gid.vlan), gid.mac, gid.vlan, priority)
                       / roce(gid.peer, gid.address, transport, gid.version))

    def connect(self, gid, kind=RC, peer=0xc4, **more):
        qp = self.probe.create_qp(type=kind)
        self.probe.connect(**qp, peer=peer, gid=gid.index, to=gid.peer, **more)
        return qp

    def wait_for_count(self, counter, count):
        wait_until(lambda: self.daemon.device()["counters"][counter] == count,
                   f"{counter} to be {count}")


@pytest.fixture
def rig(request, host):
    return Rig(host, getattr(request, "param", "af_packet"))


on_both_ports = pytest.mark.parametrize("rig", ["af_packet", "interface"], indirect=True)


def link_of(frame):
    return frame.src, frame.dst, vlan_of(frame)


def link_from(gid):
    return gid.mac, mac_of(gid.peer, gid.vlan), gid.vlan


def error_of(command, **arguments):
    with pytest.raises(OSError) as caught:
        command(**arguments)
    return caught.value.errno


@on_both_ports
def test_the_source_gid_decides_tag_mac_and_header(rig):
    for gid in GIDS:
        assert rig.probe.query_gid(gid=gid.index) == {
            "address": gid.address, "type": gid.version, "mac": gid.mac,
            "vlan": gid.vlan or UNTAGGED}
        rig.send_from(gid, sl=5, hops=9, tclass=0x68, flow=0x5ba59)

    rows = tshark(rig.wire.save(), "eth.src", "eth.dst", "vlan.id", "vlan.priority", "udp.srcport",
                  "ip.src", "ip.dst", "ip.ttl", "ip.dsfield",
                  "ipv6.src", "ipv6.dst", "ipv6.hlim", "ipv6.tclass", "ipv6.flow",
                  *(f"infiniband.grh.{f}" for f in "sgid dgid hoplmt tclass flowlabel".split()),
                  where="infiniband.bth.opcode == 100")
    for gid, row in zip(GIDS, rows, strict=True):
        values = list(row.values())
        tag = [str(gid.vlan), "5"] if gid.vlan else ["", ""]
        assert values[:5] == [*link_from(gid)[:2], *tag, str(0xfa4f) if gid.version == 2 else ""]
        source, destination, *numbers = [values[14:], values[9:14], values[5:9]][network_of(gid)]
        assert (as_gid(source), as_gid(destination)) == (as_gid(gid.address), as_gid(gid.peer))
        assert [int(number, 0) for number in numbers] == [9, 0x68, 0x5ba59][:len(numbers)]


@on_both_ports
def test_every_gid_receives_reports_the_link_and_replies_the_same_way(rig):
    for gid, extended in itertools.product(GIDS, (0, 1)):
        rig.inject(gid, priority=3)
        assert rig.probe.receive(extended=extended) == {
            "status": 0, **rig.ud, "peer": 77, "mac": mac_of(gid.peer, gid.vlan),
            "vlan": gid.vlan or UNTAGGED, "priority": 3 if gid.vlan else 0, "gid": gid.index,
            "network": network_of(gid), "sl": network_of(gid) | (8 if gid.version == 2 else 0)}
        reply = rig.send(rig.probe.reply_ah())
        assert link_of(reply) == link_from(gid)
        assert [GRH, IPv6, IP][network_of(gid)] in reply


@on_both_ports
def test_a_priority_tag_counts_as_no_tag(rig):
    rig.inject(IPV4._replace(vlan=0), priority=6)
    received = rig.probe.receive()
    assert (received["vlan"], received["priority"]) == (UNTAGGED, 6)


@on_both_ports
def test_frames_for_others_are_dropped_and_counted(rig):
    for stray, counter, count in [
        (VLAN_100._replace(vlan=300), "rx_drop_other_vlan", 1),
        (VLAN_100._replace(vlan=None), "rx_drop_other_vlan", 2),
        (IPV4._replace(vlan=100), "rx_drop_other_vlan", 3),
        (IPV4._replace(address="192.0.2.7"), "rx_drop_unknown_gid", 1),
        (IPV4._replace(mac="02:00:00:00:00:07"), "rx_drop_other_mac", 1),
        (VLAN_200._replace(mac=MAC), "rx_drop_other_mac", 2),
    ]:
        rig.inject(stray)
        rig.wait_for_count(counter, count)
    rig.inject(IPV4, datagram(rig.ud["qp"], source_qp=78))
    assert rig.probe.receive()["peer"] == 78


def test_a_connection_takes_frames_only_from_its_own_vlan(rig):
    qp = rig.connect(VLAN_200)
    request = BTH(opcode=4, dqpn=qp["qp"], ackreq=1)
    rig.inject(VLAN_100, request)
    rig.wait_for_count("rx_drop_wrong_path", 1)
    rig.inject(VLAN_200, request, priority=2)
    received = rig.probe.receive()
    assert (received["mac"], received["vlan"], received["priority"]) == \
        (mac_of(VLAN_200.peer, 200), 200, 2)
    assert link_of(rig.far.expect(lambda frame: AETH in frame)) == link_from(VLAN_200)


def test_handles_and_paths_give_back_what_they_were_given(rig):
    given = {"gid": IPV6.index, "to": IPV6.peer, "flow": 0xfedcb, "hops": 1, "tclass": 7, "sl": 13}
    assert rig.probe.query_ah(**rig.probe.create_ah(**given)) == given
    qp = rig.probe.create_qp(type=RC)
    rig.probe.connect(**qp, **given)
    assert rig.probe.query_path(**qp) == given


def test_wrong_addresses_are_refused(rig):
    assert error_of(rig.probe.query_gid, gid=10) == errno.ENODATA
    assert error_of(rig.probe.query_gid, gid=256) == errno.EINVAL
    assert error_of(rig.probe.create_ah, gid=10, to=IPV4.peer) == errno.EINVAL
    assert error_of(rig.probe.create_ah, gid=IPV4.index, to=IPV6.peer) == errno.EINVAL
    assert error_of(rig.probe.create_ah, gid=VLAN_100.index, to=IPV4.peer) == errno.ENETUNREACH


def test_a_handle_from_another_pd_works(rig):
    handle = rig.probe.create_ah(gid=IPV4.index, to=IPV4.peer, other_pd=1)
    assert rig.send(handle, peer=77)[BTH].dqpn == 77


def test_a_handle_can_be_destroyed_right_after_a_post(rig):
    handle = rig.probe.create_ah(gid=IPV4.index, to=IPV4.peer)
    rig.probe.send(**rig.ud, **handle, peer=77)
    rig.probe.destroy_ah(**handle)
    assert rig.probe.sent()["status"] in (0, LOC_QP_OP_ERR)
    rig.ud = rig.probe.create_qp(type=UD)
    rig.probe.send(**rig.ud, **rig.probe.create_ah(gid=IPV6.index, to=IPV6.peer), peer=77)
    assert link_of(rig.far.expect(lambda f: BTH in f and IPv6 in f)) == link_from(IPV6)


@pytest.mark.parametrize("gid, remote, gateway", [(IPV4, "203.0.113.5", "192.0.2.254"),
                                                  (IPV6, "2001:db8:5::5", "2001:db8::fe")])
def test_another_subnet_is_reached_through_the_gateway(rig, gid, remote, gateway):
    frame = rig.send_from(gid, to=remote)
    assert (frame.dst, frame.payload.dst) == (mac_of(gateway), remote)
    assert set(rig.far.asked) == {(gateway, None)}


def test_a_static_neighbor_is_not_asked(rig):
    assert rig.send_from(IPV4, to="192.0.2.9").dst == "02:00:00:00:00:09"
    assert not rig.far.asked


def test_a_silent_neighbor_is_asked_again_and_holds_up_nobody(rig, host):
    rig.far.answers = False
    waiting = host.start(["uroce", "run", "--", "address-probe"], env=rig.daemon.env, root=True,
                         stdin=True)
    waiting.write(f"create_ah gid={VLAN_100.index} to={VLAN_100.peer}\n")
    for _ in range(2):
        question = rig.far.expect(lambda frame: ARP in frame and frame.pdst == VLAN_100.peer)
        assert link_of(question) == (MAC, "ff:ff:ff:ff:ff:ff", 100)
        assert rig.send_from(IPV4, to="192.0.2.9")[BTH].dqpn == 77


@on_both_ports
def test_the_device_answers_arp_discovery_and_ping(rig):
    mac = mac_of(VLAN_200.peer)
    for vlan in 300, 200:
        rig.wire.send(ethernet(mac, "ff:ff:ff:ff:ff:ff", vlan)
                      / ARP(hwsrc=mac, psrc=VLAN_200.peer, pdst=VLAN_200.address))
    answer = rig.far.expect(lambda frame: ARP in frame and frame.op == 2)
    assert (link_of(answer), answer.hwsrc) == ((SECOND_MAC, mac, 200), SECOND_MAC)

    rig.wire.send(ethernet(mac, "33:33:ff:00:00:01", None)
                  / IPv6(src=IPV6.peer, dst="ff02::1:ff00:1")
                  / ICMPv6ND_NS(tgt=IPV6.address) / ICMPv6NDOptSrcLLAddr(lladdr=mac))
    answer = rig.far.expect(lambda frame: ICMPv6ND_NA in frame and frame[ICMPv6ND_NA].S)
    assert (answer.dst, answer.tgt, answer.lladdr) == (mac, IPV6.address, MAC)

    rig.wire.send(ethernet(mac, SECOND_MAC, 200) / IP(src=VLAN_200.peer, dst=VLAN_200.address)
                  / ICMP(seq=4) / b"odd")
    answer = rig.far.expect(lambda frame: ICMP in frame)
    assert (link_of(answer), answer[ICMP].seq, answer.load) == ((SECOND_MAC, mac, 200), 4, b"odd")

    rig.wire.send(ethernet(mac, MAC, None) / IPv6(src=IPV6.peer, dst=IPV6.address)
                  / ICMPv6EchoRequest(data=b"odd"))
    assert rig.far.expect(lambda frame: ICMPv6EchoReply in frame).data == b"odd"
    verdicts = tshark(rig.wire.save(), "icmp.checksum.status", "icmpv6.checksum.status",
                      where="icmp or icmpv6")
    assert {"".join(row.values()) for row in verdicts} == {"1"}


@pytest.mark.parametrize("kind", [RC, UC])
def test_a_connection_s_source_port_comes_from_the_flow_label_or_the_qpns(rig, kind):
    def port(**path):
        qp = rig.connect(IPV4, kind, **path)
        rig.probe.send(**qp)
        return qp["qp"], rig.far.expect()[UDP].sport

    assert port(flow=0x5ba59)[1] == 0xfa4f
    qpn, chosen = port(peer=0xabcdef)
    label = qpn * 0xabcdef
    label ^= label >> 20
    label = (label ^ label >> 40) & 0xfffff
    assert chosen == 0xc000 | (label & 0x3fff) ^ (label >> 14)


def test_each_handle_keeps_a_source_port_of_its_own(rig):
    handles = [rig.probe.create_ah(gid=IPV4.index, to=IPV4.peer) for _ in range(8)]
    ports = [rig.send(handle)[UDP].sport for handle in handles]
    assert min(ports) >= 0xc000 and len(set(ports)) > 4
    assert rig.send(handles[0])[UDP].sport == ports[0]


@on_both_ports
def test_multicast(rig):
    other = rig.probe.create_qp(type=UD)
    for gid, group, mac in [(VLAN_100, "239.129.2.3", "01:00:5e:01:02:03"),
                            (IPV6, "ff0e::8102:304", "33:33:81:02:03:04")]:
        for qp in rig.ud, other:
            rig.probe.attach(**qp, group=group)
        rig.inject(gid._replace(address=group, mac=mac), datagram(MULTICAST_QP))
        assert {rig.probe.receive()["qp"] for _ in range(2)} == {rig.ud["qp"], other["qp"]}

        rig.probe.attach(**rig.ud, group=group, leave=1)
        frame = rig.send(rig.probe.create_ah(gid=gid.index, to=group), peer=MULTICAST_QP)
        assert (link_of(frame), frame[BTH].dqpn) == ((MAC, mac, gid.vlan), MULTICAST_QP)
        assert rig.probe.receive()["qp"] == other["qp"]
        rig.probe.attach(**other, group=group, leave=1)

    rig.far.expect(lambda frame: ICMPv6MLReport2 in frame and frame.records[0].rtype == 3)
    capture = rig.wire.save()
    igmp = tshark(capture, "vlan.id", "igmp.record_type", where="igmp.maddr == 239.129.2.3 and "
                  "igmp.checksum.status == 1 and ip.dst == 224.0.0.22 and ip.ttl == 1")
    assert {tuple(row.values()) for row in igmp} == \
        {(vlan, record) for vlan in ("", "100", "200") for record in "43"}
    mld = tshark(capture, "icmpv6.mldr.mar.record_type", where="ipv6.src == fe80::ff:fe00:1 and "
                 "icmpv6.mldr.mar.multicast_address == ff0e::8102:304")
    assert {record for row in mld for record in row.values()} == {"4", "3"}


@pytest.mark.parametrize("cause", ["command", "timeout", "peer"])
def test_migration_to_a_path_with_another_vlan_and_mac(rig, cause):
    alternate = {"gid": VLAN_200.index, "to": VLAN_200.peer, "flow": 0, "hops": 7, "tclass": 0,
                 "sl": 4}
    qp = rig.connect(VLAN_100, timeout=10 if cause == "timeout" else 0)
    rig.probe.arm(**qp, **alternate)
    assert rig.probe.query_path(**qp, alternate=1) == alternate

    if cause == "command":
        rig.probe.migrate(**qp)
    if cause == "peer":
        rig.inject(VLAN_200, BTH(opcode=4, dqpn=qp["qp"], migreq=1))
        assert rig.probe.receive()["vlan"] == 200
    rig.probe.send(**qp)
    if cause == "timeout":
        first = rig.far.expect()
        assert (link_of(first), first[BTH].migreq) == (link_from(VLAN_100), 0)

    frame = rig.far.expect(lambda f: BTH in f and f[BTH].migreq and f[BTH].opcode == 4)
    assert (link_of(frame), frame[Dot1Q].prio, frame[IP].ttl) == (link_from(VLAN_200), 4, 7)
    assert rig.probe.event() == {"type": PATH_MIG}
    assert rig.probe.query_path(**qp) == alternate
    rig.inject(VLAN_200, BTH(opcode=0x11, dqpn=qp["qp"], migreq=1) / AETH(syndrome=0x1f, msn=1))
    assert rig.probe.sent() == {"status": 0}


@on_both_ports
def test_adding_and_deleting_an_address_that_is_in_use(rig):
    added = Gid(10, 2, "203.0.113.1", "203.0.113.2", 300, "02:00:00:00:03:01")
    rig.daemon.control(f"address add {added.address}/24 --vlan 300 --mac {added.mac}")
    assert rig.probe.event() == {"type": GID_CHANGE}
    added = added._replace(index=find_gid(rig.daemon.device(), added.address, 300))
    announcement = rig.far.expect(lambda frame: ARP in frame and frame.psrc == added.address)
    assert (announcement.hwsrc, vlan_of(announcement)) == (added.mac, 300)
    handle = rig.probe.create_ah(gid=added.index, to=added.peer)
    assert link_of(rig.send(handle)) == link_from(added)
    rig.inject(added)
    assert rig.probe.receive()["vlan"] == 300
    qp = rig.connect(added, timeout=10)

    rig.daemon.control(f"address del {added.address}/24 --vlan 300")
    assert rig.probe.event() == {"type": GID_CHANGE}
    assert error_of(rig.probe.query_gid, gid=added.index) == errno.ENODATA
    rig.probe.send(**qp)
    assert rig.probe.sent() == {"status": RETRY_EXC_ERR}
    rig.probe.send(**rig.ud, **handle, peer=77)
    rig.probe.sent()
    assert link_of(rig.send_from(IPV4)) == link_from(IPV4)


def test_wrong_address_commands_are_explained(rig):
    for command, words in [("add 192.0.2.1/24", "already has 192.0.2.1"),
                           ("del 192.0.2.7/24", "192.0.2.7"),
                           ("add 192.0.2.7/24 --vlan 4095", "4094")]:
        refused = rig.daemon.control(f"address {command}", check=False)
        assert refused.returncode != 0 and words in refused.stderr


def test_a_link_that_is_down_carries_nothing(rig):
    handle = rig.probe.create_ah(gid=IPV4.index, to=IPV4.peer)
    rig.daemon.control("link down")
    assert rig.probe.event() == {"type": PORT_ERR}
    rig.probe.send(**rig.ud, **handle, peer=1234)
    rig.probe.sent()
    rig.inject(IPV4)
    rig.wait_for_count("tx_drop_link_down", 1)
    rig.wait_for_count("rx_drop_link_down", 1)

    rig.daemon.control("link up")
    assert rig.probe.event() == {"type": PORT_ACTIVE}
    assert rig.send(handle)[BTH].dqpn == 77


@on_both_ports
def test_losing_the_carrier_raises_the_port_events(rig, host):
    for state, event in ("down", PORT_ERR), ("up", PORT_ACTIVE):
        host.ip(f"link set far {state}")
        assert rig.probe.event() == {"type": event}
    assert link_of(rig.send_from(IPV4)) == link_from(IPV4)


def test_stock_programs_over_roce_v1(tree, host):
    tree.program("verbs-check")
    host.veth("eth1", "eth2")
    wire = Wire(host, "eth1")
    a, b = (host.daemon(f"""[[device]]
        interface = "eth{n}"
        roce = ["v1"]
        address = [{{ip = "192.0.2.{n}/24", vlan = 100}}]""", root=True) for n in (1, 2))
    for workload in "rc_check", "uc_check", "ud_check":
        for gid in 0, 1:
            exchange(WORKLOADS[workload], a, b, (gid, gid))
    run_rping(a, b, "192.0.2.1")
    run_example("udaddy", a, b, "192.0.2.1")
    rows = tshark(wire.save(), "eth.type", "vlan.etype", where="infiniband")
    assert {tuple(row.values()) for row in rows} == {("0x8915", ""), ("0x8100", "0x8915")}


def test_every_entry_of_full_tables_carries_traffic(host):
    host.veth("eth0", "far")
    far = Neighbor(Wire(host, "far"))
    gids = [Gid(n, 2, f"10.0.{n}.1", f"10.0.{n}.2", 1 + n % 128, f"02:00:00:01:00:{n % 128:02x}")
            for n in range(1, 256)]
    daemon = host.daemon('[[device]]\ninterface = "eth0"\n' + "".join(
        f'[[device.address]]\nip = "{gid.address}/24"\nvlan = {gid.vlan}\nmac = "{gid.mac}"\n'
        for gid in gids), root=True)
    probe = Probe(host, daemon, far.listen)
    ud = probe.create_qp(type=UD)
    for gid in gids:
        far.wire.send(ethernet(mac_of(gid.peer, gid.vlan), gid.mac, gid.vlan)
                      / roce(gid.peer, gid.address, datagram(ud["qp"])))
        assert probe.receive()["vlan"] == gid.vlan
        probe.send(**ud, **probe.reply_ah(), peer=77)
        assert probe.sent() == {"status": 0}
        assert link_of(far.expect()) == link_from(gid)
    assert "GID table is full" in daemon.control("address add 10.1.0.1/24", check=False).stderr
