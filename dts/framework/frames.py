"""Frames as others see them: scapy on a host's interface, and tshark on a capture."""

import errno
import socket
import struct
import subprocess
import time
from pathlib import Path
from typing import Callable, Iterator

from scapy.contrib.roce import BTH
from scapy.layers.inet6 import IPv6  # noqa: F401 (teaches Ether to decode it)
from scapy.layers.l2 import Ether
from scapy.packet import Packet
from scapy.utils import wrpcap

from .host import Host
from .process import TIMEOUT

__all__ = ["BTH", "Wire", "tshark"]

_ETH_P_ALL = 3
_SOL_PACKET = 263
_PACKET_AUXDATA = 8
_SO_TIMESTAMP = 29
_TP_STATUS_VLAN_VALID = 1 << 4
_AUXDATA = struct.Struct("IIIHHHH")


class Wire:
    """Sends and receives scapy packets on one interface. It sees both directions, bar its own."""

    def __init__(self, host: Host, interface: str) -> None:
        self.seen: list[Packet] = []
        self._lab = host.lab
        self._socket = host.open_socket(socket.AF_PACKET, socket.SOCK_RAW)
        self._socket.setsockopt(_SOL_PACKET, _PACKET_AUXDATA, 1)
        self._socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 20)
        self._socket.bind((interface, _ETH_P_ALL))

    def send(self, frame: Packet) -> float:
        """Returns the time. That of a received frame is its `time`."""
        data = bytes(frame)
        now = time.time()
        self._socket.send(data)
        return now

    def frames(self, duration: float = 0) -> Iterator[Packet]:
        """The frames that wait, and those that arrive within `duration` seconds."""
        deadline = time.monotonic() + duration
        while True:
            self._socket.settimeout(max(0, deadline - time.monotonic()))
            try:
                data, ancillary, _, _ = self._socket.recvmsg(1 << 16, 128)
            except (BlockingIOError, TimeoutError):
                return
            except OSError as error:
                # Said once, each time that the interface goes down.
                if error.errno != errno.ENETDOWN:
                    raise
                continue
            notes = {level: value for level, _, value in ancillary}
            # The kernel takes the VLAN tag out of the frame.
            status, *_, tci, tpid = _AUXDATA.unpack(notes[_SOL_PACKET])
            if status & _TP_STATUS_VLAN_VALID:
                data = data[:12] + struct.pack("!HH", tpid, tci) + data[12:]
            self.seen.append(Ether(data))
            seconds, microseconds = struct.unpack("ll", notes[socket.SOL_SOCKET])
            self.seen[-1].time = seconds + microseconds / 1e6
            yield self.seen[-1]

    def expect(self, wanted: Callable[[Packet], object], timeout: float = TIMEOUT) -> Packet:
        """The next frame that `wanted` accepts."""
        for frame in self.frames(timeout):
            if wanted(frame):
                return frame
        last = "\n".join(frame.summary() for frame in self.seen[-10:])
        raise TimeoutError(f"no such frame in {timeout:g} s; the last of {len(self.seen)}:\n{last}")

    def save(self) -> Path:
        """Writes every frame so far to a capture, for tshark."""
        list(self.frames())
        path = self._lab.directory / self._lab.unique("wire.pcap")
        wrpcap(str(path), self.seen)
        return path


def tshark(capture: Path, *fields: str, where: str = "") -> list[dict[str, str]]:
    """The named fields of each frame that the display filter `where` accepts."""
    argv = ["tshark", "-n", "-r", str(capture), "-Y", where, "-T", "fields"]
    argv += [f"-e{field}" for field in fields]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stderr
    return [dict(zip(fields, line.split("\t"))) for line in done.stdout.splitlines()]
