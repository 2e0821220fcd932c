"""Stock librdmacm programs, as an ordinary user."""

import json
import re
import signal
from glob import glob

import pytest

from framework.lab import require
from framework.process import TIMEOUT, wait_until
from framework.rdma_cm import listens, run_cm_pair, run_example, run_rping, wait_rping
from framework.runner import run_pair, start_pair, wait_pair

LOOPBACK = "127.0.0.1"
ADDRESSES = {"ipv4": "192.0.2.{}", "ipv6": "2001:db8::{}", "vlan": "198.51.100.{}"}


def device(number, port=""):
    return f"""
        [[device]]
        name = "uroce{number}"
        mac = "02:00:00:00:00:0{number}"
        {port}
        address = [{{ip = "192.0.2.{number}/24"}}, {{ip = "2001:db8::{number}/64"}},
                   {{ip = "198.51.100.{number}/24", vlan = 100}}]
        """


def two_daemons(lab):
    """They have addresses 1 and 2, and a memif link between them."""
    host = lab.host()
    link = lab.directory / lab.unique("memif")
    daemons = [host.daemon(device(number, 'port = "net_memif0"'),
                           eal=f"--vdev net_memif0,role={role},socket={link},socket-abstract=no")
               for number, role in ((1, "server"), (2, "client"))]
    wait_until(lambda: all(daemon.status()["devices"][0]["link"] == "up" for daemon in daemons),
               "the link")
    return daemons


@pytest.fixture(scope="module")
def nic(module_lab):
    """The default device, on a host that has only loopback addresses."""
    return module_lab.host().daemon()


@pytest.fixture(scope="module")
def linked(module_lab):
    return two_daemons(module_lab)


def explanations(daemon):
    return "\n".join(entry["text"] for entry in daemon.status()["explanations"])


def counts(daemon):
    status = daemon.status()
    manager = status["connection_manager"]
    return {"clients": status["clients"], **status["devices"][0]["objects"],
            **{name: value for name, value in manager.items() if name != "counters"}}


def test_two_terminals_are_enough(host):
    """The default daemon, started on demand."""
    server = host.uroce().start("rping -s -C 3 -V")
    server.wait_for(lambda: host.run("uroce status", check=False).returncode == 0
                    and listens(host.uroce()), "the server to listen")
    client = host.uroce().start(f"rping -c -a {LOOPBACK} -C 3 -V -v")
    wait_rping(server, client, rounds=3)


@pytest.mark.parametrize("address, options", [(LOOPBACK, ""), ("::1", ""), (LOOPBACK, "-q")])
def test_rping(nic, address, options):
    run_rping(nic, nic, address, options)


@pytest.mark.parametrize("program", [
    "ucmatose -c 20", "ucmatose -m", "ucmatose -P ib", "ucmatose -t 104 -a 14", "udaddy -c 4"])
def test_example(nic, program):
    run_example(program, nic, nic, LOOPBACK)


@pytest.mark.parametrize("network", ADDRESSES)
def test_between_daemons(linked, network):
    address = ADDRESSES[network].format(1)
    run_rping(*linked, address)
    run_example("ucmatose", *linked, address)
    run_example("udaddy", *linked, address)


def test_between_devices_of_one_daemon(host):
    daemon = host.daemon(device(1) + device(2))
    run_rping(daemon.using("--device", "uroce1"), daemon.using("--device", "uroce2"), "192.0.2.1")
    for each in daemon.status()["devices"]:
        assert each["counters"]["rcvd_pkts"] > 0


@pytest.mark.parametrize("server, client", [
    ("rdma_server", "rdma_client"), ("rdma_xserver -c x", "rdma_xclient -c x")])
def test_synchronous_calls(nic, server, client):
    for process in run_cm_pair(nic, server, nic, f"{client} -s {LOOPBACK}"):
        assert "end 0" in process.stdout


@pytest.mark.parametrize("mode", ["blocking", "nonblocking"])
def test_rstream(nic, mode):
    command = f"rstream -S 70000 -C 20 -I 2 -T verify -T {mode}"
    _, client = run_cm_pair(nic, command, nic, f"{command} -s {LOOPBACK}")
    assert re.search(r"^custom +68k +20 +2 ", client.stdout, re.MULTILINE)


def test_forking_socket_server_over_rsockets(nic):
    """The sockets start as TCP, and become rsockets in the server's child."""
    library = glob("/usr/lib/*/rsocket/librspreload.so")[0]
    command = ["sh", "-c", f'RDMAV_FORK_SAFE=1 LD_PRELOAD="{library} $LD_PRELOAD" exec "$@"', "sh",
               *"rstream -S 1000 -C 20 -I 2 -T verify -T fork -T blocking".split()]
    before = nic.status()["connection_manager"]["counters"]["received"]
    wait_pair(*start_pair(nic, command, nic, command + ["-s", LOOPBACK], 7471))
    assert nic.status()["connection_manager"]["counters"]["received"] >= before + 3


def test_cmtime(nic):
    server, client = start_pair(nic, "cmtime", nic, f"cmtime -s {LOOPBACK} -c 200",
                                lambda: listens(nic))
    client.wait()
    server.stop()
    assert re.search(r"^connect +:", client.stdout, re.MULTILINE)
    assert "error" not in client.output


def start_mckey(receiver, receiver_options, sender, sender_options):
    receiving = receiver.start(f"stdbuf -oL mckey {receiver_options}")
    receiving.expect("joined dgid")
    return receiving, sender.start(f"mckey -s {sender_options}")


def test_mckey(nic, linked):
    """All at once, since each sleeps for three seconds."""
    pairs = [start_mckey(nic, "-m 239.1.2.3", nic, "-m 239.1.2.3")]
    for network, group in ("ipv4", "239.1.2.3"), ("ipv6", "ff0e::1234"), ("vlan", "239.1.2.4"):
        first, second = (f"-m {group} -b {ADDRESSES[network].format(n)}" for n in (1, 2))
        pairs.append(start_mckey(linked[0], first, linked[1], second))
    for receiving, sending in pairs:
        wait_pair(receiving, sending)
        assert "data transfers complete" in receiving.stdout


@pytest.mark.parametrize("command", [
    "ib_write_bw", "ib_read_lat", "ib_atomic_bw", "ib_send_bw -q 4", "ib_send_lat -c UD"])
def test_perftest(nic, command):
    require("ib_write_bw")
    command += " -R -F -n 100"
    _, client = run_cm_pair(nic, command, nic, f"{command} {LOOPBACK}")
    assert re.search(r"^ \d+ +[14]00 +\d", client.stdout, re.MULTILINE)


def test_xsrq_pingpong(nic):
    _, client = run_pair(nic, nic, "ibv_xsrq_pingpong -g 1 -n 50")
    assert "success" in client.stdout


def test_qperf(nic):
    require("qperf")
    # Its other RDMA tests address by LID, which no RoCE device has.
    tests = """rc_bw rc_bi_bw rc_lat rc_rdma_read_bw rc_rdma_read_lat rc_rdma_write_bw
        rc_rdma_write_lat rc_rdma_write_poll_lat rc_compare_swap_mr rc_fetch_add_mr
        ver_rc_compare_swap ver_rc_fetch_add""".split()
    server, client = start_pair(nic, "qperf", nic,
                                ["qperf", LOOPBACK, "-cm1", "-t", "1", *tests], 19765)
    client.wait()
    server.stop()
    assert re.findall(r"^(\w+):\n +\w+ += +[1-9]", client.stdout, re.MULTILINE) == tests


@pytest.mark.parametrize("verb", ["write", "read", "send"])
def test_fio(nic, verb):
    """fio has no flow control and no RNR retries, so the server posts all its receives at once."""
    require("fio")
    common = "fio --name=rdma --ioengine=rdma --port=8998 --bs=64k --size=4m --output-format=json"
    _, client = run_cm_pair(
        nic, f"{common} --rw=read --iodepth=128",
        nic, f"{common} --rw=write --iodepth=1 --hostname={LOOPBACK} --verb={verb}")
    job = json.loads(client.stdout[client.stdout.index("{"):])["jobs"][0]
    assert (job["error"], job["write"]["io_bytes"]) == (0, 4 << 20)


@pytest.mark.parametrize("case", """
    readable migrate dup closed-descriptors fork killed-peer cancel signals threads bad-commands
    closed-while-waiting destroyed-while-waking fork-while-waiting no-flicker edges signal-handler
    jumps fork-handlers small-stack main-exits closefrom late-listener late-ud-listener""".split())
def test_event_channel(nic, tree, case):
    nic.run([tree.program("cm-check"), case])


def test_a_reject_is_explained_at_both_ends(linked):
    server, client = linked
    refused = client.using("--explain").run("rping -c -a 192.0.2.1 -p 9", check=False)
    assert "RDMA_CM_EVENT_REJECTED, error 8" in refused.stderr
    assert "192.0.2.1:9 was rejected: nothing listens there (reason 8)" in refused.stderr
    assert "from 192.0.2.2: nothing listens on 192.0.2.1:9" in explanations(server)


def test_a_failed_call_is_explained(linked):
    refused = linked[0].using("--explain").run("rping -s -a 192.0.2.77", check=False)
    assert "rdma_bind_addr: no device has the address 192.0.2.77" in refused.stderr


def test_an_address_without_a_device_differs_from_one_that_the_host_lacks(host):
    host.run("ip address add 203.0.113.7/32 dev lo", root=True)
    daemon = host.daemon(device(1))
    for address, error in ("203.0.113.7", "No such device"), ("203.0.113.8", "Cannot assign"):
        assert error in daemon.run(f"rping -s -a {address}", check=False).stderr


def test_a_route_without_a_device_differs_from_no_route(host):
    host.run("ip address add 203.0.113.7/32 dev lo", root=True)
    daemon = host.daemon(device(1))
    for address, error in ("203.0.113.7", "ADDR_ERROR, error -19"), ("203.0.113.8", "unreachable"):
        assert error in daemon.run(f"rping -c -a {address}", check=False).stderr


def start_endless_rping(server, client):
    pair = start_pair(server, "rping -s", client, "rping -c -a 192.0.2.1",
                      lambda: listens(server))
    pair[0].wait_for(lambda: any(qp["sent_pkts"] for qp in server.status()["devices"][0]["qps"]),
                     "traffic")
    return pair


def test_a_killed_server_disconnects_and_can_start_again_at_once(linked):
    server, client = start_endless_rping(*linked)
    server.stop(signal.SIGKILL)
    client.expect("client DISCONNECT EVENT")
    run_rping(*linked, "192.0.2.1")
    client.stop()


def test_a_daemon_that_is_told_to_end_disconnects_its_peers(lab):
    ours, theirs = two_daemons(lab)
    server, _ = start_endless_rping(ours, theirs)
    theirs.process.stop()
    server.expect("server DISCONNECT EVENT")


def test_calls_fail_once_the_daemon_is_killed(host, tree):
    daemon = host.daemon()
    waiting = daemon.start([tree.program("cm-check"), "daemon-ends"])
    waiting.expect("^waiting")
    daemon.process.stop(signal.SIGKILL)
    waiting.wait()


def test_ten_thousand_cycles_leave_nothing_behind(host, tree):
    daemon = host.daemon()
    before = counts(daemon)
    daemon.run([tree.program("cm-cycle"), 10000], timeout=5 * TIMEOUT)
    wait_until(lambda: counts(daemon) == before, f"the counts to return to {before}")
    # REQ, REP, RTU, DREQ and DREP
    assert daemon.status()["connection_manager"]["counters"]["received"] >= 50000
