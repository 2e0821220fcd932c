"""A network namespace that stands for one host."""

import contextlib
import os
import signal
import socket
from pathlib import Path
from typing import Optional, Sequence

from .machine import Machine
from .process import TIMEOUT, Argument, Command, LocalProcess, Process, wait_until, words
from .runner import Environment
from .workspace import PYTHON, Workspace

# Without duplicate address detection an IPv6 address works as soon as it is added.
_SET_UP = """mount -t sysfs sysfs /sys
echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
ip link set lo up"""

_SEND_SOCKET = """import socket, sys
channel, *kind = map(int, sys.argv[1:])
made = socket.socket(*kind)
socket.send_fds(socket.socket(fileno=channel), [b"s"], [made.fileno()])"""


class Host(Machine):
    """Commands run as an ordinary user with no capability, or with `root` as in `unshare -Urn`."""

    def __init__(self, lab: Workspace) -> None:
        super().__init__(lab)
        self.pid = lab.hold(lab.as_root + ["unshare", "--net", "--mount"], _SET_UP)
        # Put before a command, it leads from the test to root on this host.
        self.entrance = lab.as_root + ["nsenter", f"--target={self.pid}", "--net", "--mount"]

    def start(self, command: Command, *, env: Environment = None, root: bool = False,
              stdin: bool = False, pass_fds: Sequence[int] = ()) -> LocalProcess:
        """With `stdin`, the process's standard input stays open for its write()."""
        launcher = self.entrance + ([] if root else self.lab.root_to_user)
        process = self.lab.spawn(launcher, words(command), env, pass_fds)
        if not stdin:
            process.close_stdin()
        return process

    def tcp_table(self) -> str:
        return "".join(Path(f"/proc/{self.pid}/net/{name}").read_text() for name in ("tcp", "tcp6"))

    def python(self, source: str, *arguments: Argument, root: bool = False,
               timeout: float = TIMEOUT) -> Process:
        return self.run([PYTHON, "-c", source, *arguments], root=root, timeout=timeout)

    def open_socket(self, family: int, kind: int, protocol: int = 0) -> socket.socket:
        """A socket that belongs to this host, for use in the test's own process."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            numbers = [theirs.fileno(), int(family), int(kind), protocol]
            self.start([PYTHON, "-S", "-c", _SEND_SOCKET, *numbers], root=True,
                       pass_fds=[theirs.fileno()]).wait()
            made = socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])
        return self.lab.resources.enter_context(made)

    def veth(self, name: str, peer_name: str, peer: Optional["Host"] = None,
             mtu: int = 1500) -> None:
        """Joins this host to `peer`, or to itself, and brings both ends up."""
        peer = peer or self
        self.ip(f"link add name {name} type veth peer name {peer_name} netns {peer.pid}")
        for host, interface in (self, name), (peer, peer_name):
            # Otherwise the kernel's own frames leave with unfinished checksums.
            host.run(["ethtool", "--offload", interface, "tx", "off"], root=True)
            host.configure(interface, mtu=mtu)

    def tap(self, name: str, mtu: int = 1500, multi_queue: bool = False) -> None:
        self.ip(f"tuntap add dev {name} mode tap {'multi_queue' if multi_queue else ''}")
        self.configure(name, mtu=mtu)

    def bridge(self, name: str, *members: str) -> None:
        self.ip(f"link add name {name} up type bridge mcast_snooping 0")
        for member in members:
            self.ip(f"link set dev {member} master {name}")

    def pids(self) -> list[int]:
        """Every live process on this host, also those that left their parents."""
        own = os.readlink(f"/proc/{self.pid}/ns/net")
        found = []
        for link in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(link / "ns/net") == own:
                    found.append(int(link.name))
        return [pid for pid in found if pid != self.pid]

    def daemon_pids(self) -> list[int]:
        """Those of pids() that run dpdk-uroce."""
        found = []
        for pid in self.pids():
            with contextlib.suppress(OSError):
                if Path(f"/proc/{pid}/exe").readlink().name == "dpdk-uroce":
                    found.append(pid)
        return found

    def stop_daemons(self) -> None:
        for pid in self.daemon_pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        wait_until(lambda: not self.daemon_pids(), "the daemons to end")

    def kill_all(self) -> None:
        while pids := self.pids():
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
