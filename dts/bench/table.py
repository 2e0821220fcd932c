"""What is measured, against what, and with which target."""

from dataclasses import dataclass, replace
from typing import Iterator, Optional

from . import beds
from .probes import (GIB, KIB, MIB, ColdStart, Connections, Idle, Mpi, Perftest, Probe, Tcp,
                     Testpmd, Timing, Ucx)

SIZES = (64, 256, KIB, 4 * KIB, 16 * KIB, 64 * KIB)
_VERBS = ("write", "read", "send")
_RATES = ("Gb/s", "M/s", "/s")


@dataclass(frozen=True)
class Figure:
    """One of a probe's figures. `name` starts with its unit."""
    probe: Probe
    name: str
    scale: float = 1


@dataclass(frozen=True)
class Row:
    case: str
    ours: Figure
    against: str = ""
    peer: Optional[Figure] = None
    # How many times better than the peer; with no peer, the most that the figure may be.
    target: Optional[float] = None

    @property
    def unit(self) -> str:
        return self.ours.name.removesuffix(" p99")

    @property
    def more_is_better(self) -> bool:
        return self.unit in _RATES

    def ratio(self, ours: Optional[float], theirs: Optional[float]) -> Optional[float]:
        """How many times better the first figure is."""
        if not ours or not theirs:
            return None
        return ours / theirs if self.more_is_better else theirs / ours

    @property
    def probes(self) -> list[Probe]:
        return [figure.probe for figure in (self.peer, self.ours) if figure]


@dataclass(frozen=True)
class Group:
    """Its rows' samples are interleaved. A portable group can run between any two hosts."""
    name: str
    rows: list[Row]
    portable: bool = False


def size_text(size: int) -> str:
    unit, name = next(pair for pair in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"), (1, "B"))
                      if size >= pair[0])
    return f"{size // unit} {name}"


def _compare(case: str, unit: str, ours: Probe, against: str, peer: Probe,
             target: Optional[float] = None) -> Row:
    return Row(case, Figure(ours, unit), against, Figure(peer, unit), target)


def _against_tcp(probe: Perftest, target: float) -> Row:
    details = [f"{probe.verb} {size_text(probe.size)}"]
    details += ["shared memory"] if probe.shared_memory else []
    details += ["both ways"] if probe.both_ways else []
    details += [f"{probe.qps} QPs"] if probe.qps > 1 else []
    return _compare(", ".join(details), "Gb/s", probe, "TCP", Tcp(probe.size, probe.both_ways),
                    target)


def _latency() -> Iterator[Row]:
    ucx = Ucx(8, latency=True)
    for verb in "send", "write":
        probe = Perftest(verb, 8, latency=True)
        yield _compare(f"{verb} 8 B", "us", probe, "UCX over TCP", ucx, 2)
        yield Row(f"{verb} 8 B, p99", Figure(probe, "us p99"), "10x its median",
                  Figure(probe, "us", 10), 1)
    for verb in "read", "atomic":
        yield Row(f"{verb} 8 B", Figure(Perftest(verb, 8, latency=True), "us"),
                  "UCX's round trip", Figure(ucx, "us", 2), 2)


def _message_rate() -> Iterator[Row]:
    for case, probe, target in [("send 8 B, RC", Perftest("send", 8), 30),
                                ("send 8 B, UD", Perftest("send", 8, datagram=True), 30),
                                *((f"{verb} 8 B", Perftest(verb, 8), 8)
                                  for verb in ("write", "read", "atomic"))]:
        yield _compare(case, "M/s", probe, "UCX over TCP", Ucx(8), target)


def _conditions() -> Iterator[Row]:
    small, large = Perftest("write", 4 * KIB), Perftest("write", 64 * KIB)
    yield _compare("write 4 KiB, 10,000 QPs", "Gb/s", replace(small, qps=10_000),
                   "1 QP", small, 0.5)
    for case, probe, against, target in [
            ("path MTU 1024", replace(large, mtu=1024), "path MTU 4096", 0.6),
            ("0.1% loss", replace(large, bed=beds.LOSSY), "no loss", 0.5),
            ("IPv6", replace(large, bed=beds.IPV6), "IPv4", None),
            ("VLAN", replace(large, bed=beds.VLAN), "no VLAN", None),
            ("RoCE v1", replace(large, bed=beds.ROCE_V1), "RoCE v2", None)]:
        yield _compare(f"write 64 KiB, {case}", "Gb/s", probe, against, large, target)
    many = Perftest("read", 64 * KIB, qps=16, events=True, bed=beds.ONE_WORKER)
    yield _compare("read 64 KiB, 16 QPs, two workers", "Gb/s", replace(many, bed=beds.TWO_WORKERS),
                   "one, on one core", many, 1.5)


def _ports() -> Iterator[Row]:
    for driver, bed in ("memif", beds.MEMIF), ("af_packet", beds.AF_PACKET):
        yield _compare(f"write 64 KiB, two daemons over {driver}", "Gb/s",
                       Perftest("write", 64 * KIB, bed=bed), "testpmd", Testpmd(driver), 0.7)


def _middleware() -> Iterator[Row]:
    for name, kind in ("UCX tag_bw", Ucx), ("MPI", Mpi):
        yield _compare(f"{name} 64 KiB", "Gb/s", kind(64 * KIB, rdma=True), "the same over TCP",
                       kind(64 * KIB), 2)


def _guest() -> Iterator[Row]:
    for case, unit, probe in [("write 64 KiB", "Gb/s", Perftest("write", 64 * KIB)),
                              ("send 8 B, latency", "us", Perftest("send", 8, latency=True)),
                              ("send 8 B, rate", "M/s", Perftest("send", 8))]:
        ours = replace(probe, bed=beds.GUEST)
        yield _compare(case, unit, ours, "Soft-RoCE", replace(ours, native=True), 2)


def _interfaces() -> Iterator[Row]:
    for case, unit, probe in [("send 8 B, latency", "us", Perftest("send", 8, latency=True)),
                              ("send 64 KiB", "Gb/s", Perftest("send", 64 * KIB))]:
        yield _compare(f"{case}, events", unit, replace(probe, events=True), "polling", probe)
    classic = Timing("post", 1, 2e6)
    yield _compare("write 8 B, extended interfaces", "M/s", Timing("post-extended", 1, 2e6),
                   "classic", classic)
    yield _compare("write 8 B, 4 threads on one CQ", "M/s", Timing("post", 4, 2e6), "1 thread",
                   classic)


def _costs() -> Iterator[Row]:
    for size in 4 * KIB, MIB, GIB:
        yield Row(f"register and deregister {size_text(size)}",
                  Figure(Timing("register", size, min(1e4, 10 * GIB / size)), "us"))
    yield Row("create, connect and destroy a QP", Figure(Timing("qp", 16, 3e3), "us"))
    yield Row("RDMA-CM connections", Figure(Connections(), "/s"))
    yield Row("`uroce run -- true` from cold", Figure(ColdStart(), "ms"), target=1000)
    yield Row("idle daemon, CPU", Figure(Idle(), "% of a core"), target=1)
    yield Row("idle daemon, resident memory", Figure(Idle(), "MiB"), target=128)
    for size in 8, 64 * KIB:
        yield Row(f"worker time for a frame, write {size_text(size)}",
                  Figure(Perftest("write", size), "cycles"))


BANDWIDTH_CURVE = [_against_tcp(Perftest("write", size), 2) for size in SIZES]
LATENCY_CURVE = [_compare(f"send {size_text(size)}", "us", Perftest("send", size, latency=True),
                          "UCX over TCP", Ucx(size, latency=True)) for size in SIZES]

GROUPS = [
    Group("bandwidth", [_against_tcp(Perftest(verb, size), target) for verb in _VERBS
                        for size, target in ((64 * KIB, 2), (MIB, 1.5))], portable=True),
    Group("shared", [_against_tcp(Perftest(verb, 64 * KIB, shared_memory=True), 3)
                     for verb in _VERBS]),
    Group("latency", list(_latency()), portable=True),
    Group("rate", list(_message_rate()), portable=True),
    Group("sizes", [_against_tcp(Perftest("write", size, both_ways=both_ways, qps=qps), 2)
                    for size in SIZES for both_ways in (False, True) for qps in (1, 64)],
          portable=True),
    Group("latency-sizes", LATENCY_CURVE, portable=True),
    Group("conditions", list(_conditions())),
    Group("ports", list(_ports())),
    Group("middleware", list(_middleware())),
    Group("guest", list(_guest())),
    Group("interfaces", list(_interfaces())),
    Group("costs", list(_costs())),
]
