"""In a guest with huge pages: poll-mode drivers on emulated PCI NICs, and the kernel's VLANs."""

import json
from types import SimpleNamespace

import pytest

from framework.guest import Guest, Nic, pci_address
from framework.process import wait_until
from framework.traffic import WORKLOADS, exchange, find_gid
from framework.tree import CHECKOUT

PEER_FOR_TCP = "203.0.113.9"

PEER = """[[device]]
    interface = "bridge"
    address = [{ip = "192.0.2.9/24"}, {ip = "198.51.100.9/24", vlan = 100}]"""


def guest_config():
    example = (CHECKOUT / "config/pci.toml").read_text()
    # The guest has no core to spare.
    example = example.replace("0000:3b:00.0", pci_address(0)).replace('"poll"', '"sleep"')
    return example + f"""
        [[device.address]]
        ip = "198.51.100.1/24"
        vlan = 100
        [[device]]
        port = "{pci_address(1)}"
        address = [{{ip = "192.0.2.2/24"}}, {{ip = "198.51.100.2/24", vlan = 100}}]
        mtu = 1500
        [[device]]
        interface = "net2"
        """


@pytest.fixture(scope="module")
def rig(module_lab):
    """The guest's first two NICs are DPDK's, net2 is for --interface, and net3 carries TCP."""
    module_lab.tree.program("verbs-check")
    host = module_lab.host()
    nics = [Nic("tap0", queues=2, properties=",iommu_platform=on,disable-legacy=on,mq=on,rss=on"),
            Nic("tap1", "e1000"), Nic("tap2"), Nic("tap3")]
    for nic in nics:
        host.tap(nic.tap, multi_queue=nic.queues > 1)
    host.bridge("bridge", *(nic.tap for nic in nics))
    host.run("ethtool --offload bridge tx off", root=True)
    host.configure("bridge", f"{PEER_FOR_TCP}/24")
    guest = Guest(host, nics, modules=["vfio-pci", "vfio_iommu_type1"], huge_pages=160, cpus=1,
                  qemu_args="-machine q35 -device intel-iommu,intremap=on",
                  kernel_args="intel_iommu=on iommu=pt")
    guest.run(["sh", "-ec", f"""
        for nic in {pci_address(0)} {pci_address(1)}; do
            echo vfio-pci >/sys/bus/pci/devices/$nic/driver_override
            echo $nic >/sys/bus/pci/devices/$nic/driver/unbind
            echo $nic >/sys/bus/pci/drivers_probe
        done
        echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore
        ip link set net2 up
        ip link set net3 up
        ip address add 203.0.113.1/24 dev net3"""])
    daemon = guest.daemon(guest_config(),
                          base_eal=f"--lcores 0@0,1@0 -a {pci_address(0)} -a {pci_address(1)}")
    return SimpleNamespace(guest=guest, daemon=daemon, peer=host.daemon(PEER, root=True))


def check_traffic(rig, runner, gid, workload, vlan):
    peer_gid = find_gid(rig.peer.device(), "198.51.100.9" if vlan else "192.0.2.9", vlan)
    exchange(WORKLOADS[workload], rig.peer, runner, (peer_gid, gid), PEER_FOR_TCP)


@pytest.mark.parametrize("index", [0, 1], ids=["virtio", "e1000"])
@pytest.mark.parametrize("workload, vlan", [("rc_check", None), ("write_bw", 100)])
def test_poll_mode_driver(rig, index, workload, vlan):
    rig.daemon.wait_for_link(index=index)
    check_traffic(rig, rig.daemon.using("--device", f"uroce{index}"), 2 if vlan else 1, workload,
                  vlan)


def test_rss_spreads_connections_over_the_workers(rig):
    rig.daemon.wait_for_link()
    exchange("verbs-check -e -n 1 -q 24 -t 2 --max-size 2000 -g", rig.peer, rig.daemon,
             (find_gid(rig.peer.device(), "192.0.2.9"), 1), PEER_FOR_TCP)
    answer = rig.guest.run(["sh", "-c", "echo /ethdev/stats,0 | dpdk-telemetry.py"]).stdout
    received = json.loads(answer.splitlines()[-1])["/ethdev/stats"]["q_ipackets"]
    assert min(received[:2]) > 0


def test_the_daemon_uses_huge_pages(rig):
    free = rig.guest.run("cat /sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages").stdout
    assert int(free) < 160


def add_vlan(guest, parent, address):
    guest.run(["sh", "-ec", f"""ip link add link {parent} name {parent}.100 up type vlan id 100
                                ip address add {address}/24 dev {parent}.100"""])


def test_an_interface_picks_up_a_kernel_vlan(rig):
    def gid():
        return find_gid(rig.daemon.device(2), "198.51.100.3", vlan=100)

    add_vlan(rig.guest, "net2", "198.51.100.3")
    check_traffic(rig, rig.daemon.using("--device", "uroce2"), wait_until(gid, "the VLAN's GID"),
                  "rc_check", vlan=100)
    rig.guest.ip("link delete net2.100")
    wait_until(lambda: gid() is None, "the GID to go")


def test_on_a_vlan_interface_itself(rig):
    add_vlan(rig.guest, "net3", "198.51.100.4")
    check_traffic(rig, rig.guest.uroce("--interface", "net3.100"), 1, "rc_check", vlan=100)
