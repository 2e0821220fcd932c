"""ATOMIC WRITE and FLUSH, on one daemon and against Soft-RoCE in both roles."""

import signal

import pytest
from scapy.utils import rdpcap

from framework.frames import BTH, Wire, tshark
from framework.lab import newer_rdma_core, require
from framework.runner import run_pair, start_pair, wait_pair

CASES = ["atomic-write", "flush", "log", "atomic-write-errors", "flush-errors"]
FLUSH, ATOMIC_WRITE, READ_RESPONSE_ONLY = 0x1c, 0x1d, 0x10


@pytest.fixture(scope="module")
def check(tree):
    return tree.program("placement-check")


@pytest.fixture(scope="module")
def uroce(module_lab):
    return module_lab.host().uroce().hold()


@pytest.mark.parametrize("case", [*CASES, "log-on-demand"])
def test_on_one_daemon(uroce, check, case):
    run_pair(uroce, uroce, f"{check} {case} heap 20 1")


@pytest.mark.parametrize("memory", ["heap", "memfd"])
def test_a_word_is_never_torn(uroce, check, memory):
    """The kernel stores into the first, and the daemon itself into the second."""
    run_pair(uroce, uroce, f"{check} never-torn {memory} 500 1")


def test_under_faults(host, check):
    daemon = host.daemon()
    daemon.control(["fault", "add", *(f"{action},rate=0.02,opcode={opcode}"
                                      for action in ("drop", "duplicate")
                                      for opcode in ("flush", "atomic-write", "read-response"))])
    run_pair(daemon, daemon, f"{check} log heap 50 1")
    assert min(fault["hits"] for fault in daemon.status()["faults"]) > 0


def test_the_icrc_is_the_specifications_by_default(lab, host, check):
    daemon, file = host.daemon(), lab.directory / "log.pcapng"
    capture = host.start(["uroce", "capture", file], env=daemon.env)
    capture.expect("capturing")
    run_pair(daemon, daemon, f"{check} log heap 1 1")
    capture.stop(signal.SIGINT)
    frames = [frame for frame in rdpcap(str(file)) if BTH in frame]
    assert {frame[BTH].opcode for frame in frames} >= {FLUSH, ATOMIC_WRITE}
    for frame in frames:
        assert frame[BTH].compute_icrc(None) == bytes(frame)[-4:]


@pytest.fixture(scope="session")
def run_between(soft_roce, session_lab):
    """Soft-RoCE's end gets a newer rdma-core, as Debian's rxe provider has no FLUSH."""
    check = session_lab.tree.program("placement-check")
    libraries = newer_rdma_core(session_lab) / "lib"
    newer = f"env LD_LIBRARY_PATH={libraries} RDMAV_DRIVERS={libraries}/libibverbs/librxe"

    def run(server, client, case, rounds):
        def command(end):
            launcher = newer if end is soft_roce.rxe else ""
            return f"{launcher} {check} {case} heap {rounds} {end.gid_index['ipv4']}"
        wait_pair(*start_pair(server.runner, command(server),
                              client.runner, f"{command(client)} {server.address['ipv4']}"))
    return run


@pytest.mark.parametrize("role", ["server", "client"])
@pytest.mark.parametrize("case", CASES)
def test_with_soft_roce(soft_roce, run_between, case, role):
    run_between(*(soft_roce.uroce, soft_roce.rxe)[::1 if role == "server" else -1], case, 2)


def test_soft_roce_answers_after_a_loss(soft_roce, run_between):
    """Only as the responder, since it cannot resend these: see docs/ports.md."""
    with soft_roce.losing(one_in=53):
        run_between(soft_roce.rxe, soft_roce.uroce, "log", 3)


def test_frames_are_those_of_soft_roce(soft_roce, run_between):
    """Neither tshark nor scapy knows what follows the BTH of the two requests."""
    require("tshark")
    wire = Wire(soft_roce.switch, "to-uroce")

    def requests_of(client, server):
        wire.seen.clear()
        run_between(server, client, "log", 1)
        rows = tshark(wire.save(), "infiniband.bth.opcode", "infiniband.bth.psn",
                      where="infiniband")
        asked, answered = ({row["infiniband.bth.psn"] for row in rows
                            if int(row["infiniband.bth.opcode"]) in opcodes}
                           for opcodes in ((FLUSH, ATOMIC_WRITE), (READ_RESPONSE_ONLY,)))
        assert answered and answered <= asked

        requests = set()
        for frame in wire.seen:
            if BTH in frame and frame[BTH].opcode in (FLUSH, ATOMIC_WRITE):
                bth = frame[BTH]
                # The RETH's address and key differ from run to run.
                rest, reth = bytes(bth.payload), 4 if bth.opcode == FLUSH else 0
                requests.add((bth.opcode, bth.ackreq, rest[:reth], rest[reth + 12:]))
        return requests

    ours = requests_of(soft_roce.uroce, soft_roce.rxe)
    assert {request[0] for request in ours} == {FLUSH, ATOMIC_WRITE}
    assert ours == requests_of(soft_roce.rxe, soft_roce.uroce)
