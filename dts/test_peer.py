"""`uroce peer`, with scapy as the device that is being brought up."""

import re
import signal
import struct

import pytest
from scapy.contrib.roce import AETH
from scapy.packet import Raw

from framework.frames import BTH, Wire
from framework.neighbor import Neighbor, ethernet, mac_of, roce

MAC, OURS, THEIRS = "02:00:00:00:00:01", "192.0.2.1", "192.0.2.9"
SEND_ONLY, WRITE_ONLY, READ, READ_RESPONSE_ONLY, ACK = 0x04, 0x0a, 0x0c, 0x10, 0x11


class Bench:
    """The device under test has QP 0x55, and starts at PSN 1000."""

    def __init__(self, host, options="", setting=""):
        host.veth("eth0", "far")
        self.far = Neighbor(Wire(host, "far"))
        self.daemon = host.daemon(f"""[[device]]
            port = "net_af_packet0,iface=eth0"
            mac = "{MAC}"
            address = [{{ip = "198.51.100.1/24"}}, {{ip = "{OURS}/24"}}]
            {setting}""", root=True)
        self.peer = host.start(f"uroce peer --remote {THEIRS} --qpn 0x55 --psn 1000 {options}",
                               env=self.daemon.env, root=True)
        self.peer.wait_for(lambda: self.far.listen() or "ready" in self.peer.stdout, "the peer")
        self.told = dict(line.split() for line in self.peer.stdout.splitlines()[:7])

    def frame(self, opcode, psn, body):
        header = BTH(opcode=opcode, dqpn=int(self.told["qpn"]), psn=psn, ackreq=opcode != ACK)
        return ethernet(mac_of(THEIRS), MAC, None) / roce(THEIRS, OURS, header / body)

    def send(self, opcode, psn, body):
        self.far.wire.send(self.frame(opcode, psn, body))

    def reth(self, offset, length):
        return struct.pack("!QII", int(self.told["buffer"], 0) + offset,
                           int(self.told["rkey"], 0), length)

    def expect(self, opcode, psn):
        return self.far.expect(lambda frame: BTH in frame and (
            frame[BTH].opcode, frame[BTH].dqpn, frame[BTH].psn) == (opcode, 0x55, psn))


def test_it_sinks_and_serves_data(host, lab):
    saved = lab.directory / "buffer"
    bench = Bench(host, f"--buffer 4KiB --save {saved}")
    assert [bench.told[key] for key in ("address", "length", "mtu")] == [OURS, "4096", "1024"]
    bench.send(WRITE_ONLY, 1000, Raw(bench.reth(100, 8) + b"written!"))
    assert bench.expect(ACK, 1000)[AETH].syndrome < 0x20
    bench.send(READ, 1001, Raw(bench.reth(96, 8)))
    assert bytes(bench.expect(READ_RESPONSE_ONLY, 1001))[-12:-4] == bytes(range(96, 100)) + b"writ"
    bench.send(SEND_ONLY, 1002, Raw(b"sent"))
    bench.expect(ACK, 1002)
    bench.peer.expect(r"^\d+ s: sent \d+ frames at .*, received [123] frames at [\d.]+ k?b/s")
    assert bench.peer.stop(signal.SIGINT).returncode == 0
    assert "received 3 frames" in bench.peer.stdout
    assert "messages completed: 1, with 4 bytes" in bench.peer.stdout
    wanted = bytearray(bytes(range(256)) * 16)
    wanted[:4], wanted[100:108] = b"sent", b"written!"
    assert saved.read_bytes() == wanted


def test_it_sends(host):
    bench = Bench(host, "--send write --size 16 --count 2 --own-psn 7 --remote-buffer 0xabc00 "
                        "--rkey 0x1234")
    for psn in (7, 8):
        assert bytes(bench.expect(WRITE_ONLY, psn))[-36:-4] \
            == struct.pack("!QII", 0xabc00, 0x1234, 16) + bytes(range(16))
    bench.send(ACK, 8, AETH(syndrome=0x1f, msn=2))
    assert "messages completed: 2, with 32 bytes" in bench.peer.wait().stdout


def test_it_explains_the_other_ends_mistake_and_fails(host):
    bench = Bench(host, "--buffer 4KiB")
    bench.send(WRITE_ONLY, 1000, Raw(bench.reth(4092, 8) + b"too far!"))
    assert bench.peer.wait(check=False).returncode == 1
    assert f"ends 4 bytes past MR {bench.told['rkey']}" in bench.peer.stderr


@pytest.mark.parametrize("accept", [False, True])
def test_a_wrong_icrc_is_explained_or_on_request_accepted(host, accept):
    bench = Bench(host, setting="accept_bad_icrc = true" if accept else "")
    frame = bytes(bench.frame(SEND_ONLY, 1000, Raw(b"data")))
    bench.far.wire.send(Raw(frame[:-4] + b"\xde\xad\xbe\xef"))
    if accept:
        bench.expect(ACK, 1000)
    else:
        bench.peer.expect(f"its ICRC is 0xdeadbeef, expected 0x{frame[-4:].hex()}")
    counters = bench.daemon.device()["counters"]
    assert (counters["rx_bad_icrc_accepted"], counters["rx_drop_icrc"]) == (accept, not accept)


@pytest.mark.parametrize("operation", ["send", "write", "read"])
def test_two_peers(host, operation):
    daemon = host.daemon()
    sink = host.start("uroce peer --remote 127.0.0.1 --qpn 18", env=daemon.env)
    key = sink.expect(r"^rkey +(\S+)\nready")[1]
    sender = daemon.control(f"peer --remote 127.0.0.1 --qpn 17 --send {operation} --size 5000 "
                            f"--count 1500 --remote-buffer 0x10000000 --rkey {key}")
    assert "messages completed: 1500, with 7500000 bytes" in sender.stdout
    assert re.search(r"^total .* frames at [\d.]+ [kMG]b/s", sink.stop().stdout, re.M)


@pytest.mark.parametrize("options, complaint", [
    ("--remote nowhere --qpn 1", '"nowhere" is not an IP address'),
    ("--remote 127.0.0.1 --qpn 0x1000000", "--qpn"),
    ("--remote 127.0.0.1 --qpn 1 --send write", "needs --remote-buffer and --rkey"),
    ("--remote 127.0.0.1 --qpn 1 --size 3GiB", "--size is above 2 GiB"),
    ("--remote 127.0.0.1 --qpn 1 --rate 5", "--rate"),
])
def test_wrong_options_are_refused(host, options, complaint):
    process = host.run(f"uroce peer {options}", check=False)
    assert process.returncode != 0 and complaint in process.stderr
