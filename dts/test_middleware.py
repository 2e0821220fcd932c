"""UCX, libfabric and Open MPI, told nothing but the device and the transport."""

import os
import re

import pytest
from scapy.layers.inet import UDP
from scapy.layers.l2 import Ether
from scapy.utils import RawPcapNgReader

from framework.allocators import ALLOCATORS, using_allocator
from framework.confined import FORBIDDEN, Confined
from framework.lab import require
from framework.runner import run_pair

ADDRESS = "192.0.2.1"
UCX_PORT = 13337
FABRIC_PORT = 47592
# RC alone cannot make the first contact, so UCX's name for it brings UD too.
UCX = {"rc_verbs": "rc_v", "ud_verbs": "ud_v"}


def default_device(host, options=(), forbidden=()):
    host.veth("eth0", "eth1")
    host.configure("eth0", f"{ADDRESS}/24")
    return Confined(host, *forbidden).daemon(options=options)


@pytest.fixture(scope="module")
def nic(module_lab):
    return default_device(module_lab.host())


def sent_bytes(daemon):
    return daemon.device()["counters"]["sent_bytes"]


def on_ucx(transport):
    return ["env", "UCX_NET_DEVICES=uroce0:1", f"UCX_TLS={UCX[transport]},self"]


def run_ucx_perftest(nic, prefix, options, size):
    require("ucx_perftest")
    before = sent_bytes(nic)
    pair = run_pair(nic, nic, [*prefix, "ucx_perftest"], ADDRESS, ready=UCX_PORT,
                    client_args=f"{options} -s {size} -n 50 -w 5 -f")
    assert re.search(r"^ +50 +\d", pair[1].stdout, re.MULTILINE)
    for end in pair:
        assert not re.search(r"UCX +(WARN|ERROR)", end.output)
    assert sent_bytes(nic) - before > 50 * size


@pytest.mark.parametrize("transport, test, size", [
    ("rc_verbs", "am_lat", 8), ("rc_verbs", "put_bw -D zcopy", 100000),
    ("rc_verbs", "get -D zcopy", 100000), ("rc_verbs", "fadd", 8),
    ("ud_verbs", "am_lat", 8), ("ud_verbs", "am_bw -D bcopy", 1000)])
def test_ucx_transport(nic, transport, test, size):
    run_ucx_perftest(nic, [], f"-d uroce0:1 -x {transport} -t {test}", size)


@pytest.mark.parametrize("transport", UCX)
def test_ucx_chooses_the_ipv4_gid(lab, host, transport):
    capture = lab.directory / "capture.pcapng"
    nic = default_device(host, ["--pcap", capture])
    run_ucx_perftest(nic, [], f"-d uroce0:1 -x {transport} -t am_lat", 8)
    nic.process.stop()
    frames = [Ether(data) for data, _ in RawPcapNgReader(str(capture))]
    sources = [frame.payload.src for frame in frames if UDP in frame]
    assert len(sources) >= 100 and set(sources) == {ADDRESS}


@pytest.mark.parametrize("test, size", [("tag_lat", 8), ("tag_bw", 1000000)])
@pytest.mark.parametrize("transport", UCX)
def test_ucx_protocols(nic, transport, test, size):
    run_ucx_perftest(nic, on_ucx(transport), f"-t {test}", size)


def test_ucx_tears_down_with_completions_unpolled(nic):
    """It unmaps its receive buffers by a system call of its own, and then destroys their QP."""
    require("ucx_info")
    assert "rc_verbs" in nic.run("env UCX_TLS=rc_verbs,ud_verbs ucx_info -e -u t").stdout


@pytest.mark.parametrize("endpoint, largest", [("msg", "1m"), ("rdm", "1m"), ("dgram", "4k")])
def test_libfabric(nic, endpoint, largest):
    """With -c, it checks the data."""
    require("fi_pingpong")
    before = sent_bytes(nic)
    _, client = run_pair(nic, nic, f"fi_pingpong -p verbs -e {endpoint} -I 5 -c", ADDRESS,
                         ready=FABRIC_PORT)
    assert re.findall(r"^(\w+) +5 +=5 ", client.stdout, re.MULTILINE)[-1] == largest
    assert sent_bytes(nic) - before > 10 * {"1m": 1 << 20, "4k": 4096}[largest]


@pytest.mark.parametrize("forbidden", [(), FORBIDDEN], ids=["free", "confined"])
def test_libfabric_s_cache_learns_of_a_free(host, tree, forbidden):
    default_device(host, forbidden=forbidden).run([tree.program("fabric-cache"), "free"])


def mpirun(tree, transport, *options, program="mpi-allreduce", ranks=3):
    """`transport` is one of UCX's, or "libfabric"."""
    require("mpirun")
    # Debian's configuration leaves both out, and Open MPI knows only some vendors' devices.
    if transport == "libfabric":
        prefix, choice = [], "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include verbs"
    else:
        prefix, choice = on_ucx(transport), """--mca pml ucx --mca pml_ucx_tls any
            --mca pml_ucx_devices any -x UCX_NET_DEVICES -x UCX_TLS"""
    return [*prefix, "mpirun", "-n", ranks, "--oversubscribe", "--bind-to", "none",
            "--mca", "btl", "self", *choice.split(), *options, tree.program(program)]


def require_right_results(process, ranks=3):
    assert sorted(re.findall(rf"^rank (\d) of {ranks}: every result is right", process.stdout,
                             re.MULTILINE)) == [str(rank) for rank in range(ranks)]
    assert not re.search(r"UCX +(WARN|ERROR)", process.output)


@pytest.mark.parametrize("transport", UCX)
def test_mpi_on_one_device(nic, tree, transport):
    before = sent_bytes(nic)
    require_right_results(nic.run(mpirun(tree, transport)))
    assert sent_bytes(nic) - before > 16 << 20


@pytest.mark.parametrize("transport", ["rc_verbs", "libfabric"])
@pytest.mark.parametrize("allocator", ALLOCATORS)
@pytest.mark.parametrize("forbidden", [(), FORBIDDEN], ids=["free", "confined"])
def test_mpi_frees_its_buffers(host, tree, forbidden, allocator, transport):
    """Both keep a cache of registrations, which has to learn of each free."""
    nic = default_device(host, forbidden=forbidden)
    command = mpirun(tree, transport, program="mpi-buffers", ranks=2)
    require_right_results(nic.run(command, env=using_allocator(allocator)), ranks=2)
    assert sent_bytes(nic) > 240 << 20


def test_mpi_across_two_daemons(lab, tree):
    """mpirun's own traffic takes a veth pair, and the ranks' a memif link."""
    near, far = lab.host(), lab.host()
    near.veth("eth0", "eth0", far)
    daemons = []
    for number, host, role in (1, near, "server"), (2, far, "client"):
        host.configure("eth0", f"198.51.100.{number}/24")
        daemons.append(host.daemon(
            f'[[device]]\nport = "net_memif0"\naddress = [{{ip = "192.0.2.{number}/24"}}]',
            eal=f"--vdev net_memif0,role={role},socket={lab.directory}/memif,socket-abstract=no"))
    for daemon in daemons:
        daemon.wait_for_link()

    # In place of ssh, a pipe takes the command to a shell on the other host.
    pipe = lab.directory / "commands"
    os.mkfifo(pipe)
    pipe.chmod(0o666)
    agent = lab.write("agent", f'#!/bin/sh\nshift\necho "$*" >{pipe}\n')
    agent.chmod(0o755)
    far.start(["sh", "-c", f'TMPDIR=$(mktemp -d) sh -c "$(cat {pipe})"'])
    placement = ["--host", "198.51.100.1:2,198.51.100.2", "--mca", "plm_rsh_agent", agent,
                 "--mca", "orte_launch_agent", f"uroce run --socket {daemons[1].socket} -- orted"]
    require_right_results(daemons[0].run(mpirun(tree, "rc_verbs", *placement)))
    for daemon in daemons:
        assert sent_bytes(daemon) > 4 << 20
