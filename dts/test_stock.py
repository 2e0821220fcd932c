"""Debian's unmodified verbs programs, each end under its own `uroce run`, as an ordinary user.

None of them notices wrong data: test_data.py does.
"""

import ipaddress
import re

import pytest

from framework.retries import LONG_ACK_TIMEOUT, no_retries
from framework.runner import run_pair

ADDRESS = "192.0.2.1"
GIDS = [pytest.param(0, id="ipv6"), pytest.param(1, id="ipv4")]


@pytest.fixture(scope="module")
def uroce(module_lab):
    """The default daemon of a host that has one address."""
    host = module_lab.host()
    host.veth("eth0", "eth1")
    host.configure("eth0", f"{ADDRESS}/24")
    return host.uroce().hold()


def test_devinfo(uroce):
    assert uroce.run("id -u").stdout.strip() != "0"
    text = uroce.run("ibv_devinfo -v").stdout
    for line in (r"hca_id:\s+uroce0", r"state:\s+PORT_ACTIVE", r"active_mtu:\s+4096",
                 r"link_layer:\s+Ethernet", r"atomic_cap:\s+ATOMIC_HCA"):
        assert re.search(line, text), text
    gids = [ipaddress.IPv6Address(gid) for gid in re.findall(r"GID\[.*\]:\s+(\S+), RoCE v2", text)]
    assert gids[0].is_link_local
    assert str(gids[1].ipv4_mapped) == ADDRESS


@pytest.mark.parametrize("gid", GIDS)
@pytest.mark.parametrize("events", ["", "-e"])
@pytest.mark.parametrize("kind", ["rc", "uc", "ud", "srq"])
def test_pingpong(uroce, kind, events, gid):
    for end in run_pair(uroce, uroce, f"ibv_{kind}_pingpong -g {gid} -n 100 {events}"):
        assert "100 iters in" in end.stdout
        assert re.search(rf"remote address:.*GID {'::ffff:' if gid else 'fe80:'}", end.stdout)


def perftest_rows(uroce, command):
    """Runs both ends, and returns each result line's size and number of iterations."""
    with no_retries(uroce):
        _, client = run_pair(uroce, uroce, f"{command} -F -u {LONG_ACK_TIMEOUT}")
    return [(int(size), int(count))
            for size, count in re.findall(r"^ (\d+) +(\d+) +\S+ ", client.stdout, re.M)]


@pytest.mark.parametrize("gid", GIDS)
@pytest.mark.parametrize("measure", ["bw", "lat"])
@pytest.mark.parametrize("verb", ["write", "read", "send", "atomic"])
def test_perftest(uroce, verb, measure, gid):
    size = 8 if verb == "atomic" else 65536 if measure == "bw" else 2
    assert perftest_rows(uroce, f"ib_{verb}_{measure} -x {gid} -n 200") == [(size, 200)]


@pytest.mark.parametrize("verb", ["write", "read", "send"])
def test_perftest_over_xrc(uroce, verb):
    """It gives both halves the attributes of an RC QP."""
    assert perftest_rows(uroce, f"ib_{verb}_bw -c XRC -x 1 -n 200") == [(65536, 200)]


# Perftest times its clock again for each size, which takes seconds, so the GIDs take turns.
@pytest.mark.parametrize("program, gid", [("write_bw", 0), ("read_bw", 1), ("send_bw", 0),
                                          ("write_lat", 1), ("read_lat", 0), ("send_lat", 1)])
def test_perftest_all_sizes(uroce, program, gid):
    assert perftest_rows(uroce, f"ib_{program} -x {gid} -n 5 -a") \
        == [(1 << power, 5) for power in range(1, 24)]


# With fewer receives than messages, send_bw may outrun them and rightly be told to retry.
@pytest.mark.parametrize("program", ["send_lat", "send_bw --rx-depth 3000", "read_lat"])
def test_perftest_with_events(uroce, program):
    """It takes one completion for each event, and fails on an event too many."""
    assert perftest_rows(uroce, f"ib_{program} -e -s 8 -n 3000") == [(8, 3000)]


def test_perftest_sends_inline(uroce):
    """It decides that by the device's vendor and part."""
    _, client = run_pair(uroce, uroce, "ib_send_lat -F -n 50")
    assert int(re.search(r"Max inline data : (\d+)", client.stdout)[1]) > 0
