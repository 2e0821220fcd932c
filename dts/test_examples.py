"""Each file in config/ starts a daemon that carries checked traffic."""

import os

import pytest

from framework.traffic import WORKLOADS, exchange, find_gid
from framework.tree import CHECKOUT

EXAMPLES = {path.stem: path.read_text() for path in (CHECKOUT / "config").glob("*.toml")}
ON_ETH0 = ["af-packet", "af-xdp", "pcap", "interface", "trunk"]


def check_traffic(tree, server, client, gids=(1, 1)):
    tree.program("verbs-check")
    for workload in "rc_check", "ud_check":
        exchange(WORKLOADS[workload], server, client, gids)


def peer_on(host, interface):
    return host.daemon(f'[[device]]\ninterface = "{interface}"\naddress.ip = "192.0.2.2/24"',
                       root=True)


def gids_of(server, client):
    return (find_gid(server.device(), "192.0.2.1"),
            find_gid(client.device(), "192.0.2.2"))


def test_no_example_lacks_a_test():
    # test_pci.py starts "pci", and test_install.py "shared".
    assert set(EXAMPLES) == {*ON_ETH0, "tap", "two-devices", "memif-server", "memif-client", "pci",
                             "shared"}


def test_two_devices(tree, host):
    daemon = host.daemon(EXAMPLES["two-devices"])
    check_traffic(tree, daemon.using("--device", "uroce0"), daemon.using("--device", "uroce1"))


def test_memif(tree, host):
    server, client = (host.daemon(EXAMPLES[f"memif-{role}"]) for role in ("server", "client"))
    for daemon in server, client:
        daemon.wait_for_link()
        assert daemon.device()["active_mtu"] == 4096
    check_traffic(tree, server, client)


def test_tap(tree, host):
    daemon = host.daemon(EXAMPLES["tap"], root=True)
    peer = peer_on(host, "roce0")
    check_traffic(tree, daemon, peer, gids_of(daemon, peer))


@pytest.mark.parametrize("name", ON_ETH0)
def test_on_a_kernel_interface(tree, host, name):
    if name == "af-xdp" and os.geteuid() != 0:
        pytest.skip("only root may load an XDP program")
    host.veth("eth0", "far", mtu=1500 if name == "af-xdp" else 4200)
    if name == "interface":
        host.configure("eth0", "192.0.2.1/24")
    daemon, peer = host.daemon(EXAMPLES[name], root=True), peer_on(host, "far")
    check_traffic(tree, daemon, peer, gids_of(daemon, peer))
