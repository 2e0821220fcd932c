"""The rest of a device's link, played by scapy."""

import ipaddress
import struct
import zlib
from typing import Callable, Optional

from scapy.contrib.roce import GRH
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import ICMPv6ND_NA, ICMPv6ND_NS, ICMPv6NDOptDstLLAddr, IPv6
from scapy.layers.l2 import ARP, Dot1Q, Ether
from scapy.packet import Packet, Raw, bind_layers

from .frames import BTH, Wire
from .process import wait_until
from .traffic import as_gid

QKEY = 0x11111111
UD_SEND = 0x64

bind_layers(Dot1Q, GRH, type=0x8915)


def vlan_of(frame: Packet) -> Optional[int]:
    return int(frame[Dot1Q].vlan) if Dot1Q in frame else None


def mac_of(address: str, vlan: Optional[int] = None) -> str:
    """Every address has a MAC of its own on every VLAN."""
    return f"06:00:00:00:{(vlan or 0) % 256:02x}:{ipaddress.ip_address(address).packed[-1]:02x}"


def ethernet(source: str, destination: str, vlan: Optional[int], priority: int = 0) -> Packet:
    header = Ether(src=source, dst=destination)
    return header if vlan is None else header / Dot1Q(vlan=vlan, prio=priority)


def _ipv6_or_grh_icrc(packet: Packet) -> int:
    """scapy computes only that of IPv4."""
    masked = bytearray(bytes(packet)[:-4])
    masked[:4] = b"\x6f\xff\xff\xff"
    masked[7] = 0xff
    if UDP in packet:
        masked[46:48] = b"\xff\xff"
    masked[(48 if UDP in packet else 40) + 4] = 0xff
    return int.from_bytes(zlib.crc32(b"\xff" * 8 + masked).to_bytes(4, "little"), "big")


def roce(source: str, destination: str, transport: Packet, version: int = 2) -> Packet:
    """Puts the network header in front of a BTH and what follows it."""
    if version == 2 and ":" not in source:
        return IP(src=source, dst=destination) / UDP(sport=0xc123, dport=4791, chksum=0) / transport
    transport = transport.copy()
    transport.icrc = 0
    header = IPv6(src=source, dst=destination) / UDP(sport=0xc123, dport=4791, chksum=0) \
        if version == 2 else GRH(sgid=int(as_gid(source)), dgid=int(as_gid(destination)),
                                 flowlabel=0, nexthdr=0x1b, hoplmt=64, paylen=len(transport))
    transport.icrc = _ipv6_or_grh_icrc(header / transport)
    return header / transport


def datagram(qp: int, source_qp: int = 77) -> Packet:
    return BTH(opcode=UD_SEND, dqpn=qp) / Raw(struct.pack("!II", QKEY, source_qp) + b"ping")


class Neighbor:
    """While `answers` is set, answers ARP and neighbour discovery for any address, with mac_of."""

    def __init__(self, wire: Wire) -> None:
        self.wire = wire
        self.answers = True
        self.asked: list[tuple[str, Optional[int]]] = []
        self._unread: list[Packet] = []

    def listen(self) -> None:
        for frame in self.wire.frames():
            self._unread.append(frame)
            if ARP in frame and frame[ARP].op == 1 and frame.psrc != frame.pdst:
                self._answer(frame, frame.pdst)
            elif ICMPv6ND_NS in frame:
                self._answer(frame, frame.tgt)

    def expect(self, wanted: Callable[[Packet], object] = lambda frame: BTH in frame) -> Packet:
        """Takes the oldest unread frame that `wanted` accepts."""
        def take() -> Optional[Packet]:
            self.listen()
            index = next((i for i, frame in enumerate(self._unread) if wanted(frame)), None)
            return None if index is None else self._unread.pop(index)
        return wait_until(take, "a frame")

    def _answer(self, question: Packet, address: str) -> None:
        vlan = vlan_of(question)
        self.asked.append((address, vlan))
        mac = mac_of(address, vlan)
        if ARP in question:
            answer = ARP(op=2, hwsrc=mac, psrc=address, hwdst=question.hwsrc, pdst=question.psrc)
        else:
            answer = IPv6(src=address, dst=question[IPv6].src) \
                / ICMPv6ND_NA(tgt=address, R=0, S=1) / ICMPv6NDOptDstLLAddr(lladdr=mac)
        if self.answers:
            self.wire.send(ethernet(mac, question.src, vlan) / answer)
