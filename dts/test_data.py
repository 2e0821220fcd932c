"""Every byte and completion, as dts/programs/verbs-check sees them between two processes."""

import contextlib
import os
import re
import signal
import time

import pytest

from framework.retries import LONG_ACK_TIMEOUT, no_retries
from framework.runner import run_pair, start_pair, wait_pair

MEMORY_KINDS = ["heap", "stack", "static", "file-private", "file-shared", "memfd", "shm",
                "anonymous-shared"]
# More seconds make this the soak test.
SOAK_SECONDS = int(os.environ.get("DTS_SOAK_SECONDS", 2))


@pytest.fixture(scope="module")
def program(tree):
    return tree.program("verbs-check")


@pytest.fixture(scope="module")
def uroce(module_lab):
    return module_lab.host().uroce().hold()


@pytest.fixture
def check(uroce, program):
    def run(options, **arguments):
        # A SEND that finds no receive is rightly sent again.
        with contextlib.nullcontext() if "--late-receives" in options else no_retries(uroce):
            ends = run_pair(uroce, uroce, f"{program} --ack-timeout {LONG_ACK_TIMEOUT} {options}",
                            **arguments)
        for end in ends:
            assert re.search(r"^verified \d+ rounds, [1-9]", end.stdout, re.M)
    return run


@pytest.mark.parametrize("mtu", [256, 512, 1024, 2048, 4096])
@pytest.mark.parametrize("kind", ["rc", "uc", "ud"])
def test_each_path_mtu(check, kind, mtu):
    check(f"--type {kind} --mtu {mtu} --seed {mtu} --gid {mtu.bit_length() % 2}")


@pytest.mark.parametrize("options", ["--srq", "--extended", "--events",
                                     "--srq --extended --events"])
@pytest.mark.parametrize("kind", ["rc", "uc", "ud"])
def test_interfaces(check, kind, options):
    check(f"--type {kind} {options}")


@pytest.mark.parametrize("memory", MEMORY_KINDS)
def test_each_kind_of_memory(check, memory):
    check(f"--memory {memory} --poll-last-byte")


def test_ends_with_different_memory_and_interfaces(check):
    check("", server_args="--memory memfd --extended", client_args="--memory stack --events")


@pytest.mark.parametrize("options", [
    "--qps 256 --depth 8 --rounds 3",
    "--qps 1 --depth 4096 --max-size 300 --rounds 3",
    "--qps 2 --depth 4 --max-size 5000000 --rounds 3 --poll-last-byte",
    "--sges 32 --inline 512",
    "--sges 1 --inline 0 --max-size 100",
    "--size 0",
    "--late-receives",
    "--late-receives --srq",
    "--threads 4 --qps 8",
    "--threads 4 --qps 8 --extended",
    "--shared-counter --qps 32 --threads 4",
    "--shared-counter --qps 32 --memory shm",
])
def test_shapes(check, options):
    check(options)


@pytest.mark.parametrize("memory", ["heap", "shm"])
@pytest.mark.parametrize("operation", ["write", "read", "send"])
def test_a_deep_queue_of_large_messages(check, operation, memory):
    check(f"--op {operation} --size 65536 --depth 128 --qps 1 --sges 1 --one-way --rounds 3 "
          f"--memory {memory}")


def test_a_signal_ends_both_after_a_whole_round(uroce, program):
    server, client = start_pair(uroce, f"{program} -n 0", uroce, f"{program} -n 0 127.0.0.1")
    server.expect("^running")
    server.send_signal(signal.SIGTERM)
    wait_pair(server, client)
    assert server.stdout == client.stdout


def test_the_checker_notices_a_wrong_byte(host, program):
    """Its memory is a shared file, which this test keeps spoiling."""
    uroce = host.uroce()
    server, client = start_pair(uroce, f"{program} -n 0 --memory file-shared",
                                uroce, f"{program} -n 0 127.0.0.1")
    server.expect("^running")
    [path] = host.lab.directory.glob("verbs-check-*")
    # Without O_CREAT, which root may not use on another's file in a sticky folder.
    with open(path, "r+b", buffering=0) as memory:
        size = path.stat().st_size

        def spoil():
            os.pwrite(memory.fileno(), bytes(size // 2), size // 2)
            return not server.running or not client.running

        server.wait_for(spoil, "the checker to notice")
    outputs = [end.wait(check=False).stderr for end in (server, client)]
    assert (server.returncode, client.returncode) == (1, 1)
    assert re.search(r"byte .*is 0x00", "".join(outputs))


def test_the_retry_check_notices_one_lost_frame(host, program):
    daemon = host.daemon('faults = ["drop,opcode=write,nth=2"]')
    with pytest.raises(AssertionError, match="retries on a clean switch"), no_retries(daemon):
        run_pair(daemon, daemon, f"{program} --op write --size 65536 --rounds 1")


def test_soak_under_faults(host, program):
    daemon = host.daemon()
    rules = ["drop,rate=0.005", "duplicate,rate=0.005", "reorder,rate=0.005", "corrupt,rate=0.002",
             "delay,rate=0.001,time=1ms"]
    daemon.control(["fault", "add", *rules])
    pairs = []
    for port, options in enumerate(["--qps 16 --mtu 1024",
                                    "--qps 8 --srq --extended --events --memory memfd",
                                    "--qps 4 --max-size 300000 --poll-last-byte"], 18515):
        command = f"{program} -p {port} --seed {port} -n 0 --ack-timeout 12 {options}"
        pairs.append(start_pair(daemon, command, daemon, f"{command} 127.0.0.1", ready=port))
    for _, client in pairs:
        client.expect("^running")
    time.sleep(SOAK_SECONDS)
    # A slow machine needs longer to meet the rarest rule.
    pairs[0][1].wait_for(lambda: [fault["hits"] > 0 for fault in daemon.status()["faults"]]
                         == [True] * len(rules), "every rule to hit a frame")
    for server, client in pairs:
        client.send_signal(signal.SIGTERM)
        wait_pair(server, client)
        print(server.stdout.splitlines()[-1])
    status = daemon.status()
    print(status["faults"])
    assert status["devices"][0]["counters"]["retransmitted_pkts"] > 0
