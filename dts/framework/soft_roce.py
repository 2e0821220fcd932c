"""A guest with Linux Soft-RoCE and a daemon, on one Ethernet link."""

import contextlib
import functools
from typing import Iterator

from .guest import Guest, Nic
from .lab import Lab, require
from .process import wait_until
from .traffic import End, as_gid
from .uroce import Daemon

NETWORKS = ("ipv4", "ipv6", "vlan")
VLAN = 100
MTU = 4200

_OUR_ADDRESSES = {"ipv4": "192.0.2.1", "ipv6": "2001:db8::1", "vlan": "198.51.100.1"}
_RXE_ADDRESSES = {"ipv4": "192.0.2.2", "ipv6": "2001:db8::2", "vlan": "198.51.100.2"}

# The host's kernel may lack 802.1Q, so the VLAN address is the device's alone.
_CONFIG = f"""
[[device]]
interface = "uplink"
soft_roce_flush_icrc = true
address = [{{ip = "{_OUR_ADDRESSES["vlan"]}/24", vlan = {VLAN}}}]
"""

_LOSS = """table bridge loss {{
    chain forward {{
        type filter hook forward priority 0;
        udp dport 4791 numgen inc mod {period} == {period_half} counter drop
    }}
}}"""


class SoftRoce:
    """`uroce` and `rxe` are the two ends. Between them is `switch`, a host with a bridge.

    Their networks are NETWORKS. TCP reaches either end on "ipv4" and "ipv6".
    """

    def __init__(self, lab: Lab) -> None:
        self.host = lab.host()
        self.switch = lab.host()
        self.host.veth("uplink", "to-uroce", self.switch, mtu=MTU)
        self.host.configure("uplink", f"{_OUR_ADDRESSES['ipv4']}/24",
                            f"{_OUR_ADDRESSES['ipv6']}/64")
        self.switch.tap("to-rxe", mtu=MTU)
        self.switch.bridge("bridge", "to-uroce", "to-rxe")
        self.guest = Guest(self.switch, [Nic("to-rxe")], soft_roce=True, cpus=1, memory="1G")
        self.guest.run(["sh", "-ec", f"""
            ip link set net0 up mtu {MTU}
            ip link add link net0 name net0.{VLAN} up type vlan id {VLAN}
            ip address add {_RXE_ADDRESSES["ipv4"]}/24 dev net0
            ip address add {_RXE_ADDRESSES["ipv6"]}/64 dev net0
            ip address add {_RXE_ADDRESSES["vlan"]}/24 dev net0.{VLAN}"""])
        self.rxe = End(self.guest, _RXE_ADDRESSES, wait_until(self._rxe_gids, "rxe's GIDs"))

    @functools.cached_property
    def daemon(self) -> Daemon:
        return self.host.daemon(_CONFIG, root=True)

    @functools.cached_property
    def uroce(self) -> End:
        gids = self.daemon.device()["gids"]
        indices = {as_gid(entry["gid"]): entry["index"] for entry in gids}
        return End(self.daemon, _OUR_ADDRESSES,
                   {name: indices[as_gid(address)] for name, address in _OUR_ADDRESSES.items()})

    @contextlib.contextmanager
    def losing(self, one_in: int) -> Iterator[None]:
        """Has nftables drop that share of the RoCE v2 frames, and checks that it dropped some."""
        require("nft")
        self.switch.run(["nft", _LOSS.format(period=one_in, period_half=one_in // 2)], root=True)
        try:
            yield
            rules = self.switch.run("nft list table bridge loss", root=True).stdout
            assert "counter packets 0 " not in rules, "no frame was dropped"
        finally:
            self.switch.run("nft delete table bridge loss", root=True)

    def _rxe_gids(self) -> dict[str, int]:
        """Empty until the kernel, which fills its table in the background, has them all."""
        table = self.guest.run(
            ["sh", "-c", "cat /sys/class/infiniband/rxe0/ports/1/gids/[0-9]"]).stdout
        gids = [as_gid(line) for line in table.split()]
        if any(as_gid(address) not in gids for address in _RXE_ADDRESSES.values()):
            return {}
        return {name: gids.index(as_gid(address)) for name, address in _RXE_ADDRESSES.items()}
