"""Stock programs and verbs-check between two RoCE devices, whoever made them."""

import ipaddress
from dataclasses import dataclass
from typing import Any, Optional

from .process import Process
from .runner import Runner, run_pair

# Each ends with its option for the GID index. The reliable ones send over 100 frames.
RELIABLE = {
    "rc_pingpong": "ibv_rc_pingpong -e -n 12 -m 1024 -s 5001 -g",
    "write_bw": "ib_write_bw -F -n 24 -m 1024 -s 5001 -u 15 -x",
    "read_bw": "ib_read_bw -F -n 24 -m 1024 -s 5001 -u 15 -x",
    "send_bw": "ib_send_bw -F -n 24 -m 1024 -s 5001 -u 15 -x",
    "atomic_bw": "ib_atomic_bw -F -n 60 -u 15 -x",
    "rc_check": "verbs-check -e -n 3 -q 2 -g",
}
WORKLOADS = RELIABLE | {
    "uc_pingpong": "ibv_uc_pingpong -e -n 5 -s 2501 -g",
    "ud_pingpong": "ibv_ud_pingpong -e -n 5 -s 301 -g",
    "uc_check": "verbs-check -e -n 2 -q 2 -t 8 -c uc -g",
    "ud_check": "verbs-check -e -n 2 -q 2 -t 8 -c ud -g",
}


@dataclass(frozen=True)
class End:
    """Where programs run, with an address and a GID index on each named network."""
    runner: Runner
    address: dict[str, str]
    gid_index: dict[str, int]


def as_gid(address: str) -> ipaddress.IPv6Address:
    return ipaddress.IPv6Address(address if ":" in address else f"::ffff:{address}")


def find_gid(device: Any, address: str, vlan: Optional[int] = None) -> Optional[int]:
    """The index of a RoCE v2 GID, in a device's status."""
    return next((entry["index"] for entry in device["gids"]
                 if (as_gid(entry["gid"]), entry["vlan"], entry["type"])
                 == (as_gid(address), vlan, "v2")), None)


def exchange(command: str, server: Runner, client: Runner, gids: tuple[int, int] = (1, 1),
             address: str = "127.0.0.1") -> tuple[Process, Process]:
    """Runs a workload with these GID indices. `address` is the server's, for TCP."""
    return run_pair(server, client, command, address, server_args=[gids[0]], client_args=[gids[1]])
