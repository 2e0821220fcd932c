"""What `uroce run --pcap` records, as tshark and scapy read it."""

import shlex

import pytest
from scapy.layers.inet import IP
from scapy.layers.l2 import Ether
from scapy.utils import RawPcapNgReader

from framework.frames import BTH, tshark
from framework.lab import require

# RC: SEND, WRITE, READ and its responses, ACK, and the atomics. UC: SEND and WRITE. UD: SEND.
ALL_OPCODES = {*range(0x00, 0x15), *range(0x20, 0x2c), 0x64, 0x65}
# A device announces its addresses and groups as it starts.
NOT_HELLO = "not (arp or icmpv6 or igmp)"
# 4853 is the port of the exchange, in hexadecimal.
_PAIR = """{command} &
until grep -q ':4853 [0:]* 0A' /proc/net/tcp6 /proc/net/tcp; do sleep 0.02; done
{command} 127.0.0.1; wait $!
"""


def record(host, *commands):
    """Runs each command against itself, all on one private daemon."""
    capture = host.lab.directory / host.lab.unique("capture.pcapng")
    script = "".join(_PAIR.format(command=command) for command in commands)
    host.uroce("--pcap", capture).run(["sh", "-ec", script])
    return capture


def record_every_opcode(lab, gid):
    check = f"{shlex.quote(str(lab.tree.program('verbs-check')))} -g {gid} -m 256 -q 1 -n 3"
    return record(lab.host(), *(f"{check} --max-size 800 -c {kind}" for kind in ("rc", "uc", "ud")))


@pytest.fixture(scope="module")
def captures(module_lab):
    return {"ipv6": record_every_opcode(module_lab, 0), "ip": record_every_opcode(module_lab, 1)}


@pytest.mark.parametrize("network", ["ip", "ipv6"])
def test_tshark_decodes_every_frame(captures, network):
    require("tshark")
    frames = tshark(captures[network], "frame.protocols", "infiniband.bth.opcode", where=NOT_HELLO)
    assert all(frame["frame.protocols"].startswith(f"eth:ethertype:{network}:udp:infiniband")
               for frame in frames)
    assert {int(frame["infiniband.bth.opcode"]) for frame in frames} == ALL_OPCODES


def test_every_icrc_is_scapys(captures):
    """Scapy computes it for IPv4 only."""
    frames = [data for data, _ in RawPcapNgReader(str(captures["ip"])) if BTH in Ether(data)]
    assert len(frames) > 200
    for data in frames:
        frame = Ether(data)
        frame[BTH].icrc = None
        del frame[IP].chksum
        assert bytes(frame) == data


def test_a_write_is_on_the_wire_once_with_its_length(host, tree):
    require("tshark")
    capture = record(host, f"{tree.program('verbs-check')} -g 1 -o write -s 10000 -q 1 -t 1 -n 1 "
                           "--one-way")
    frames = tshark(capture, "infiniband.bth.opcode", "infiniband.reth.dmalen", "frame.len",
                    "_ws.malformed", where=NOT_HELLO)
    assert [list(frame.values()) for frame in frames] == [
        ["6", "10000", str(58 + 16 + 4096), ""], ["7", "", str(58 + 4096), ""],
        ["8", "", str(58 + 1808), ""], ["17", "", str(58 + 4), ""]]
