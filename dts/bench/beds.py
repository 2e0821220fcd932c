"""Test beds: the places where the two ends of a measurement run."""

import os
import shlex
from dataclasses import dataclass
from typing import Callable, Optional, Sequence

from framework.arrangement import memif_pair
from framework.guest import Guest, Nic
from framework.host import Host
from framework.lab import Lab, Unavailable
from framework.process import Command, LocalProcess, Process, wait_until, words
from framework.runner import Environment, Runner
from framework.uroce import Uroce

ETHERNET_MTU = 4200


@dataclass(frozen=True)
class End:
    """`plain` runs a program as it is, and `rdma` runs it with the device."""
    plain: Runner
    rdma: Runner
    gid: int = 1
    device: Optional[str] = None


@dataclass(frozen=True)
class Link:
    server: End
    client: End
    address: str = "127.0.0.1"
    # Whose counters to read.
    daemons: Sequence[Uroce] = ()
    # Scales the amount of work, for a slow machine.
    speed: float = 1


@dataclass(frozen=True)
class Bed:
    build: Callable[[Lab], Link]
    # It takes CPU time even when idle, so it must be gone while anything else is measured.
    spins: bool = False


def _on_one_daemon(plain: Runner, daemon: Uroce) -> Link:
    end = End(plain, daemon)
    return Link(end, end, daemons=[daemon])


def _default(lab: Lab) -> Link:
    host = lab.host()
    return _on_one_daemon(host, host.uroce().hold())


def _configured(config: str) -> Bed:
    def build(lab: Lab) -> Link:
        host = lab.host()
        return _on_one_daemon(host, host.daemon(config))
    return Bed(build)


def _dedicated(lcores: int) -> Bed:
    """Each lcore polls on a core of its own, so that one worker cannot use the second core."""
    def build(lab: Lab) -> Link:
        cpus = sorted(os.sched_getaffinity(0))[:lcores]
        if len(cpus) < lcores:
            raise Unavailable(f"{lcores} workers need as many cores")
        host = lab.host()
        eal = f"--no-huge -m 256 --no-pci --no-shconf --no-telemetry -l {','.join(map(str, cpus))}"
        return _on_one_daemon(host, host.daemon(_POLLING, base_eal=eal))
    return Bed(build, spins=True)


def _lossy(lab: Lab) -> Link:
    link = _default(lab)
    link.daemons[0].control("fault add drop,rate=0.001")
    return link


def _memif(lab: Lab) -> Link:
    host = lab.host()
    daemons = [host.daemon(f"""[[device]]
                               port = "{port}"
                               mtu = {ETHERNET_MTU}
                               address = [{{ip = "192.0.2.{number}/24"}}]""")
               for number, port in enumerate(memif_pair(lab), 1)]
    wait_until(lambda: all(daemon.status()["devices"][0]["link"] == "up" for daemon in daemons),
               "the link")
    return Link(End(host, daemons[0]), End(host, daemons[1]), daemons=daemons)


def wired_hosts(lab: Lab) -> tuple[Host, Host]:
    """Two hosts, 192.0.2.1 and 192.0.2.2, whose interfaces `wire` are a veth pair."""
    hosts = lab.host(), lab.host()
    hosts[0].veth("wire", "wire", hosts[1], mtu=ETHERNET_MTU)
    for number, host in enumerate(hosts, 1):
        host.configure("wire", f"192.0.2.{number}/24")
    return hosts


def _af_packet(lab: Lab) -> Link:
    hosts = wired_hosts(lab)
    daemons = [host.daemon('[[device]]\ninterface = "wire"', root=True) for host in hosts]
    return Link(End(hosts[0], daemons[0]), End(hosts[1], daemons[1]), "192.0.2.1", daemons, 0.2)


def _guest(lab: Lab) -> Link:
    """Here `plain` has a device too: Soft-RoCE."""
    host = lab.host()
    host.tap("tap", ETHERNET_MTU)
    guest = Guest(host, [Nic("tap")], soft_roce=True)
    guest.configure("net0", "192.0.2.1/24", mtu=ETHERNET_MTU)
    end = End(guest, guest.uroce().hold())
    return Link(end, end, speed=0.03)


_ADDRESS = '[[device]]\n{}\naddress = [{{ip = "{}"{}}}]'
_POLLING = 'idle = "poll"\n' + _ADDRESS.format("", "192.0.2.1/24", "")

DEFAULT = Bed(_default)
LOSSY = Bed(_lossy)
IPV6 = _configured(_ADDRESS.format("", "2001:db8::1/64", ""))
VLAN = _configured(_ADDRESS.format("", "192.0.2.1/24", ", vlan = 100"))
ROCE_V1 = _configured(_ADDRESS.format('roce = ["v1"]', "192.0.2.1/24", ""))
ONE_WORKER = _dedicated(1)
TWO_WORKERS = _dedicated(2)
MEMIF = Bed(_memif, spins=True)
AF_PACKET = Bed(_af_packet, spins=True)
GUEST = Bed(_guest)


class Shell(Runner):
    """Runs commands on another host. `shell`, such as `ssh HOST`, takes one command line."""

    def __init__(self, lab: Lab, shell: str, wrapper: str = "") -> None:
        self._lab = lab
        self._shell = shell
        self._wrapper = wrapper

    def start(self, command: Command, *, env: Environment = None, root: bool = False) -> Process:
        variables = [f"{name}={value}" for name, value in (env or {}).items()]
        line = shlex.join(["exec", "env", *variables, *words(self._wrapper), *words(command)])
        stem = self._lab.logs / self._lab.unique("log")
        process = LocalProcess([*words(self._shell), line], stem, [], dict(os.environ))
        process.close_stdin()
        self._lab.resources.callback(process.end)
        return process

    def tcp_table(self) -> str:
        return Shell(self._lab, self._shell).run("cat /proc/net/tcp /proc/net/tcp6",
                                                 check=False).stdout
