"""Daemons with a chosen set of threads, whatever number of CPUs this machine has."""

import os
from dataclasses import dataclass
from typing import Literal

from .host import Host
from .uroce import Daemon, Uroce, small_eal
from .workspace import Workspace


def memif_pair(lab: Workspace) -> tuple[str, ...]:
    """Two ports that are wired together."""
    socket = lab.directory / lab.unique("memif.sock")
    return tuple(f"net_memif0,role={role},socket={socket},socket-abstract=no,bsize=4352"
                 for role in ("server", "client"))


@dataclass(frozen=True)
class Ends:
    """Where the two programs of a pair run. Each finds its address at GID 1."""
    server: Uroce
    client: Uroce
    daemons: list[Daemon]


@dataclass(frozen=True)
class Arrangement:
    """On the built-in switch both ends share a daemon. On a DPDK port each has its own."""
    workers: int
    helpers: bool
    link: Literal["one_device", "two_devices", "memif", "af_packet"] = "one_device"

    def __str__(self) -> str:
        return f"{self.workers}_workers-{'helped' if self.helpers else 'alone'}-{self.link}"

    def start(self, host: Host, idle: str = "sleep") -> Ends:
        devices = [f'[[device]]\nname = "end{n}"\naddress.ip = "192.0.2.{n}/24"\n' for n in (1, 2)]
        if self.link == "one_device":
            configs = devices[:1]
        elif self.link == "two_devices":
            configs = ["".join(devices)]
        else:
            ports = self._ports(host)
            configs = [f'{device}port = "{port}"' for device, port in zip(devices, ports)]
        daemons = [self._daemon(host, f'idle = "{idle}"\n{config}') for config in configs]
        for daemon in daemons:
            daemon.wait_for_link()
        client_device = "end1" if self.link == "one_device" else "end2"
        return Ends(daemons[0].using("--device", "end1"),
                    daemons[-1].using("--device", client_device), daemons)

    def _ports(self, host: Host) -> tuple[str, ...]:
        if self.link == "memif":
            return memif_pair(host.lab)
        host.veth("eth1", "eth2")
        return tuple(f"net_af_packet0,iface=eth{n},framecnt=4096" for n in (1, 2))

    def _daemon(self, host: Host, config: str) -> Daemon:
        """A daemon gives its workers helpers when it has two CPUs for each."""
        wanted = self.workers * (2 if self.helpers else 1)
        cpus = sorted(os.sched_getaffinity(0))[:wanted]
        env = {}
        if self.helpers and len(cpus) < wanted:
            env = {"LD_PRELOAD": str(host.lab.tree.program("more-cpus.so")),
                   "MORE_CPUS": str(wanted - len(cpus))}
        return host.daemon(config, base_eal=small_eal(self.workers, cpus), env=env,
                           launcher=["taskset", "--cpu-list", ",".join(map(str, cpus))],
                           root=self.link == "af_packet")


ON_THE_SWITCH = [Arrangement(1, False), Arrangement(1, False, "two_devices"),
                 Arrangement(1, True), Arrangement(1, True, "two_devices"),
                 Arrangement(2, False), Arrangement(2, False, "two_devices"),
                 Arrangement(2, True), Arrangement(2, True, "two_devices")]
ON_A_PORT = [Arrangement(1, True, "memif"), Arrangement(1, True, "af_packet"),
             Arrangement(2, True, "af_packet")]
