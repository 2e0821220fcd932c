"""Probes: each runs one program once, and returns its figures by name."""

import json
import math
import os
import re
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Optional

from framework.arrangement import memif_pair
from framework.lab import Lab, Unavailable, require
from framework.process import Command, Process, cpu_seconds, resident_bytes, words
from framework.runner import Runner, run_pair, start_pair, wait_pair
from framework.uroce import small_eal

from . import beds
from .beds import Bed, End, Link

Sample = dict[str, float]

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30


@dataclass(frozen=True)
class Trial:
    """What a probe works with. It aims to run for `seconds`."""
    lab: Lab
    link: Link
    seconds: float
    verbs_check: str

    def count(self, per_second: float, size: int = 1, gbps: float = 50, least: int = 5) -> int:
        """How many messages to send, at a guess of their rate and of the bandwidth."""
        rate = min(per_second, gbps * 1e9 / 8 / size)
        return max(least, int(rate * self.seconds * self.link.speed))


@dataclass(frozen=True, kw_only=True)
class Probe(ABC):
    bed: Bed = beds.DEFAULT

    @abstractmethod
    def measure(self, trial: Trial) -> Sample: ...

    def verify(self, trial: Trial) -> bool:
        """Has verbs-check run the shape that is timed, and returns False if there is none."""
        return False


def _last_row(process: Process) -> list[float]:
    """The last line of output that is all numbers."""
    rows = re.findall(r"^[ \t]*\d+(?:[ \t,]+(?:[\d.]+|inf|-?nan))+[ \t]*$", process.stdout, re.M)
    if not rows:
        raise RuntimeError(f"no figures in the output of {process.report()}")
    return [float(field) for field in rows[-1].replace(",", " ").split()]


def _throughput(per_second: float, size: int) -> Sample:
    return {"Gb/s": per_second * size * 8 / 1e9, "M/s": per_second / 1e6}


def _worker_totals(link: Link) -> tuple[int, int]:
    counters = [daemon.totals("busy_cycles", "sent_pkts") for daemon in link.daemons]
    return sum(c["busy_cycles"] for c in counters), sum(c["sent_pkts"] for c in counters)


@dataclass(frozen=True)
class Perftest(Probe):
    verb: str
    size: int
    latency: bool = False
    qps: int = 1
    both_ways: bool = False
    datagram: bool = False
    mtu: Optional[int] = None
    shared_memory: bool = False
    events: bool = False
    # On the device that the machine itself has.
    native: bool = False

    def measure(self, trial: Trial) -> Sample:
        cycles, frames = _worker_totals(trial.link)
        # Under emulation perftest sometimes fails to work out the clock rate.
        for _ in range(3):
            sample = self._run(trial)
            if all(0 < value < math.inf for value in sample.values()):
                break
        else:
            raise RuntimeError(f"perftest printed {sample}")
        cycles_after, frames_after = _worker_totals(trial.link)
        if frames_after > frames:
            sample["cycles"] = (cycles_after - cycles) / (frames_after - frames)
        return sample

    def verify(self, trial: Trial) -> bool:
        depth = 1 if self.latency else max(2, min(128, 32 * MIB // (self.size * self.qps)))
        command = words(f"""{trial.verbs_check} --size {self.size} --qps {self.qps} --depth {depth}
            --op {"fetch-add" if self.verb == "atomic" else self.verb} --sges 1 --ack-timeout 14
            --rounds {50 if self.latency else 2} --type {"ud" if self.datagram else "rc"}""")
        command += self._common_options()
        command += ["--memory", "shm"] if self.shared_memory else []
        command += ["--poll-last-byte"] if self.latency else []
        command += [] if self.both_ways or self.latency else ["--one-way"]
        self._run_pair(trial, command, "-g")
        return True

    def _common_options(self) -> list[str]:
        return (["-m", str(self.mtu)] if self.mtu else []) + (["-e"] if self.events else [])

    def _run_pair(self, trial: Trial, command: list[str], gid_option: str,
                  extra: tuple[Command, Command] = ((), ())) -> tuple[Process, Process]:
        def options(end: End) -> list[str]:
            return [gid_option, str(end.gid)] + (["-d", end.device] if end.device else [])

        def runner(end: End) -> Runner:
            return end.plain if self.native else end.rdma

        link = trial.link
        return run_pair(runner(link.server), runner(link.client), command, link.address,
                        server_args=options(link.server) + words(extra[0]),
                        client_args=options(link.client) + words(extra[1]))

    def _run(self, trial: Trial) -> Sample:
        command = [f"ib_{self.verb}_{'lat' if self.latency else 'bw'}", "-F"]
        command += self._common_options()
        command += [] if self.verb == "atomic" else ["-s", str(self.size)]
        if self.latency:
            command += ["-n", str(trial.count(1e5, self.size, 15))]
            row = _last_row(self._run_pair(trial, command, "-x")[1])
            return {"us": row[4], "us p99": row[7]}
        command += ["--noPeak", "-q", str(self.qps)] + (["-b"] if self.both_ways else [])
        if self.datagram:
            # Datagrams may be lost, so the run is timed, and the receiver's figure counts.
            server = self._run_pair(trial, command + words("-c UD -D 1 -f 0"), "-x")[0]
            return _throughput(_last_row(server)[4] * 1e6, self.size)
        share = self.qps * (2 if self.both_ways else 1)
        count = max(5, trial.count(3e6, self.size) // share)
        # With several QPs, perftest hangs unless its completion interval of 100 divides this.
        command += ["-n", str(count - count % 100 if count > 100 else count)]
        client = self._run_pair(trial, command, "-x", self._memory_options(trial))[1]
        return _throughput(_last_row(client)[4] * 1e6, self.size)

    def _memory_options(self, trial: Trial) -> tuple[Command, Command]:
        if not self.shared_memory:
            return (), ()
        paths = [Path("/dev/shm", f"{trial.lab.directory.name}-{trial.lab.unique('buffer')}")
                 for _ in range(2)]
        for path in paths:
            trial.lab.resources.callback(path.unlink)
            path.write_bytes(bytes(4 * self.size * self.qps))
            path.chmod(0o666)
        return [f"--mmap={paths[0]}"], [f"--mmap={paths[1]}"]


@dataclass(frozen=True)
class Tcp(Probe):
    size: int
    both_ways: bool = False

    def measure(self, trial: Trial) -> Sample:
        link = trial.link
        total = trial.count(1e6, self.size, 40, least=1000) * self.size
        pair = start_pair(
            link.server.plain, "iperf3 --server --one-off", link.client.plain,
            f"iperf3 --client {link.address} --json --length {self.size} --bytes {total}"
            + (" --bidir" if self.both_ways else ""), ready=5201)
        wait_pair(*pair)
        end = json.loads(pair[1].stdout)["end"]
        return {"Gb/s": sum(end[name]["bits_per_second"] / 1e9 for name in end
                            if name.startswith("sum_received"))}


def _ucx_environment(rdma: bool) -> list[str]:
    return ["env", "UCX_TLS=rc_verbs,ud_verbs" if rdma else "UCX_TLS=tcp"]


@dataclass(frozen=True)
class Ucx(Probe):
    size: int
    latency: bool = False
    rdma: bool = False

    def measure(self, trial: Trial) -> Sample:
        link = trial.link
        count = trial.count(5e4 if self.latency else 2e5, self.size, 10 if self.latency else 30)
        command = _ucx_environment(self.rdma) + words(
            f"ucx_perftest -t {'tag_lat' if self.latency else 'tag_bw'} -s {self.size} -n {count} "
            f"-w {count // 10 + 1} -f -v")
        server, client = (end.rdma if self.rdma else end.plain
                          for end in (link.server, link.client))
        row = _last_row(run_pair(server, client, command, link.address, ready=13337)[1])
        return {"us": row[1]} if self.latency else _throughput(row[7], self.size)


@dataclass(frozen=True)
class Mpi(Probe):
    size: int
    rdma: bool = False

    def measure(self, trial: Trial) -> Sample:
        require("mpirun")
        transport = "pml ucx --mca btl self --mca pml_ucx_tls any --mca pml_ucx_devices any" \
            if self.rdma else "pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo"
        end = trial.link.client
        process = (end.rdma if self.rdma else end.plain).run(_ucx_environment(self.rdma) + words(
            f"""mpirun -n 2 --oversubscribe --bind-to none --mca {transport}
                {trial.lab.tree.program("mpi-rate")} {self.size} {trial.count(1e6, self.size)}"""))
        return _throughput(float(process.stdout.split()[-1]), self.size)


@dataclass(frozen=True)
class Testpmd(Probe):
    """txonly to rxonly with frames as long as RoCE's, counted as RoCE's payload."""
    driver: str

    PAYLOAD = 4096
    FRAME = PAYLOAD + 58

    def measure(self, trial: Trial) -> Sample:
        require("dpdk-testpmd")
        cpus = sorted(os.sched_getaffinity(0))
        if len(cpus) < 2:
            raise Unavailable("testpmd needs two cores")
        if self.driver == "memif":
            hosts, ports = (trial.lab.host(),) * 2, memif_pair(trial.lab)
        else:
            hosts = beds.wired_hosts(trial.lab)
            ports = ("net_af_packet0,iface=wire,framesz=8192,blocksz=8192",) * 2
        processes = []
        for host, port, mode in zip(hosts, ports, ("rxonly", "txonly")):
            command = ["stdbuf", "-oL", "dpdk-testpmd", *small_eal(2), "--vdev", port] + words(
                f"""-- --forward-mode={mode} --mbuf-size=8448 --txpkts={self.FRAME}
                    --total-num-mbufs=8192 --stats-period=1 --no-mlockall""")
            processes.append(host.start(command, root=True))
            processes[-1].expect(f"packet len={self.FRAME} " if mode == "txonly" else "Rx-pps")

        def rates() -> list[str]:
            # The first second with traffic has only some.
            return re.findall(r"Rx-pps: +([1-9]\d*)", processes[0].stdout)[1:]

        try:
            return _throughput(float(processes[0].wait_for(rates, "frames")[0]), self.PAYLOAD)
        finally:
            for process in reversed(processes):
                process.stop()


@dataclass(frozen=True)
class Timing(Probe):
    """One case of dts/programs/verbs_timing.cpp."""
    case: str
    argument: int
    per_second: float

    def measure(self, trial: Trial) -> Sample:
        process = trial.link.client.rdma.run([trial.lab.tree.program("verbs-timing"), self.case,
                                              self.argument, trial.count(self.per_second, least=2)])
        seconds = float(process.stdout)
        return {"us": seconds * 1e6, "M/s": 1e-6 / seconds}


@dataclass(frozen=True)
class Connections(Probe):
    def measure(self, trial: Trial) -> Sample:
        command = f"{trial.lab.tree.program('cm-cycle')} {trial.count(2000)}"
        return {"/s": float(trial.link.client.rdma.run(command).stdout.split()[0])}


@dataclass(frozen=True)
class ColdStart(Probe):
    def measure(self, trial: Trial) -> Sample:
        host = trial.lab.host()
        process = host.run(["bash", "-c", "TIMEFORMAT=%R; time uroce run -- true"])
        host.stop_daemons()
        return {"ms": float(process.stderr) * 1000}


@dataclass(frozen=True)
class Idle(Probe):
    """A new daemon, whose one client has a QP and waits."""

    def measure(self, trial: Trial) -> Sample:
        host = trial.lab.host()
        daemon = host.uroce()
        server = daemon.start("ibv_rc_pingpong -g 0")
        server.wait_for(lambda: daemon.listens_on(18515), "the server to listen")
        pid = daemon.status()["pid"]
        before, seconds = cpu_seconds(pid), 3 * trial.seconds
        time.sleep(seconds)
        sample = {"% of a core": 100 * (cpu_seconds(pid) - before) / seconds,
                  "MiB": resident_bytes(pid) / MIB}
        server.stop()
        host.stop_daemons()
        return sample
