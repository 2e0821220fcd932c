"""The optional parts of verbs, and that the device claims only what a case here shows."""

import re
import shutil
import struct

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from framework.frames import BTH, Wire

CASES = """window-1 window-2 local-invalidate send-with-invalidate reregistration iova
    explicit-paging implicit-paging prefetch device-memory xrc srq-limit srq-resize last-wqe
    cq-resize timestamps drain domains queue-limits path-migration receiver-not-ready qkey-counter
    rate-limit sysfs arm-with-unpolled held-back filled-before-complete
    destroy-among-flushes steady-wall-clock""".split()

# The case of verbs-features that shows each flag to be true.
CLAIMS = {
    "AUTO_PATH_MIG": "path-migration",
    "BAD_PKEY_CNTR": "pkey-counter",
    "BAD_QKEY_CNTR": "qkey-counter",
    "MEM_MGT_EXTENSIONS": "local-invalidate, send-with-invalidate",
    "MEM_WINDOW": "window-1",
    "MEM_WINDOW_TYPE_2B": "window-2",
    "PORT_ACTIVE_EVENT": "port-events",
    "RC_RNR_NAK_GEN": "receiver-not-ready",
    "SRQ_RESIZE": "srq-resize",
    "SYS_IMAGE_GUID": "sysfs",
    "XRC": "xrc",
}


@pytest.fixture(scope="module")
def features(tree):
    return tree.program("verbs-features")


@pytest.fixture(scope="module", params=[1, 2], ids=["one-worker", "two-workers"])
def nic(request, module_lab):
    daemon = module_lab.host().daemon(lcores=request.param)
    assert daemon.status()["workers"] == request.param
    return daemon


@pytest.mark.parametrize("case", CASES)
def test_feature(nic, features, case):
    nic.run([features, case])


@pytest.mark.parametrize("case", ["verbs-inside-a-batch", "reset-beside-posts", "srq-beside-posts"])
def test_other_threads(nic, features, case):
    """devtools/test also runs this under TSan, which some kernels' address randomization stops."""
    nic.machine.run(["setarch", "--addr-no-randomize", "uroce", "run", "--", features, case],
                    env=nic.env)


def test_every_claim_has_a_case(host):
    text = host.uroce().run("ibv_devinfo -v").stdout
    flags = re.search(r"device_cap_flags:.*\n((?:\t{4,}.*\n)*)", text)[1]
    assert set(flags.split()) == set(CLAIMS)
    basic, extended = (int(word, 16) for word in re.findall(r"device_cap_flags\w*:\s+(\w+)", text))
    flush_global, atomic_write = 1 << 38, 1 << 40  # see test_placement.py
    assert extended == basic | flush_global | atomic_write


def test_probing_for_the_inline_limit_is_quiet_and_leaks_nothing(host, features):
    daemon = host.daemon()
    before = daemon.device()["objects"]
    assert daemon.using("--strict").run([features, "inline-limit"]).output == ""
    assert daemon.device()["objects"] == before
    assert [entry["text"] for entry in daemon.status()["explanations"]] == [
        "ibv_create_qp: max_inline_data is 8192, above the limit of 976"]


def test_reported_sizes(host, features):
    """CQ entries, sends, receives, inline bytes, and an SRQ's receives and SGEs."""
    daemon = host.daemon()
    assert daemon.run([features, "queue-sizes"]).stdout == "31 204 4 272 15 3\n"
    assert daemon.run(["env", "UROCE_STRICT=1", features, "queue-sizes"]).stdout == (
        "16 128 1 64 8 2\n")
    nested = daemon.using("--strict").run(["uroce", "run", "--", features, "queue-sizes"])
    assert nested.output == "16 128 1 64 8 2\n"
    daemon.control("fault add limit,max_cqe=20,max_qp_wr=130,max_srq_wr=9,max_sge=2")
    assert daemon.run([features, "queue-sizes"]).stdout == "20 130 4 272 9 2\n"


def test_valgrind_sees_received_bytes_as_initialised(host, features, tree):
    if tree.sanitized or not shutil.which("valgrind"):
        pytest.skip("it needs valgrind, and a build without sanitizers")
    report = host.uroce().run(["valgrind", "-q", features, "received-bytes"]).stderr
    assert "depends on uninitialised" not in report


def test_port_events(host, features):
    daemon = host.daemon()
    waiting = daemon.start([features, "port-events"])
    waiting.expect("^waiting")
    daemon.control("link down")
    daemon.control("link up")
    waiting.wait()


def test_pkey_counter(lab, host, features):
    far = lab.host()
    host.veth("eth0", "eth0", far)
    host.configure("eth0", "192.0.2.1/24")
    daemon = host.daemon('[[device]]\ninterface = "eth0"', root=True)
    daemon.wait_for_link()
    waiting = daemon.start([features, "pkey-counter"])
    qpn = int(waiting.expect(r"^QP (\d+)\n")[1])
    wire = Wire(far, "eth0")
    for pkey in 0x8001, 0xffff:
        wire.send(Ether(src="02:00:00:00:00:09", dst=daemon.device()["mac"])
                  / IP(src="192.0.2.9", dst="192.0.2.1") / UDP(sport=50000, dport=4791, chksum=0)
                  / BTH(opcode=0x64, pkey=pkey, dqpn=qpn) / struct.pack("!II", 0x11111111, 9))
    waiting.wait()
