"""`uroce run`: it behaves as the program would, and finds, starts and ends the right daemon."""

import json
import os
import re
import signal
import time

import pytest

from framework.process import cpu_seconds, resident_bytes, wait_until
from framework.runner import run_pair, start_pair

CONTAINER = "unshare --pid --fork --mount-proc --kill-child".split()
TWO_DEVICES = """
[[device]]
name = "left"
address = [{ip = "192.0.2.1/24"}]

[[device]]
name = "right"
address = [{ip = "192.0.2.2/24"}]
"""


@pytest.fixture(scope="module")
def default(module_lab):
    return module_lab.host().uroce().hold()


@pytest.fixture(params=["default daemon", "private daemon"])
def uroce(request, default):
    if request.param == "default daemon":
        return default
    return default.using("--config", default.machine.lab.write("two.toml", TWO_DEVICES))


def devices(process):
    return re.findall(r"^ +(\S+)\s+[0-9a-f]{16}$", process.stdout, re.M)


def sockets(lab):
    return [path for path in lab.directory.rglob("*") if path.is_socket()]


def test_streams_are_the_programs_alone(uroce):
    process = uroce.machine.start(["uroce", "run", *uroce.options, "--", "sh", "-c",
                                   "cat; echo trouble >&2"], stdin=True)
    process.write("data\n")
    process.close_stdin()
    process.wait()
    assert (process.stdout, process.stderr) == ("data\n", "trouble\n")


def test_arguments_and_environment_pass_unchanged(uroce):
    arguments = ["", "two words", "--help", "--", "$HOME", "*"]
    process = uroce.run(["sh", "-c", 'printf "%s|" "$GREETING" "$@"', "sh", *arguments],
                        env={"GREETING": "a b"})
    assert process.stdout.split("|") == ["a b", *arguments, ""]


def test_exit_status(uroce):
    assert uroce.run("sh -c 'exit 42'", check=False).returncode == 42


def test_death_by_signal(uroce):
    assert uroce.run("sh -c 'kill -USR1 $$'", check=False).returncode == -signal.SIGUSR1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGWINCH,
                                    signal.SIGRTMIN + 3])
@pytest.mark.parametrize("options", [[], ["--explain"]], ids=["replaced", "staying"])
def test_signals_reach_the_program(default, options, number):
    script = f"trap 'exit 7' {int(number)}; echo ready; while :; do sleep 0.02; done"
    process = default.using(*options).start(["sh", "-c", script])
    process.expect("^ready")
    assert process.stop(number).returncode == 7


def test_signal_masks_and_descriptors_are_inherited_unchanged(uroce):
    probe = "grep -E ^Sig(Blk|Ign) /proc/self/status"
    assert uroce.run(probe).stdout == uroce.machine.run(probe).stdout
    command = ["uroce", "run", *uroce.options, "--", "sh", "-c", "echo seven >&7"]
    assert uroce.machine.run(["sh", "-c", 'exec "$@" 7>&1', "sh", *command]).stdout == "seven\n"


def test_a_missing_program_is_named(uroce):
    process = uroce.run("no-such-program", check=False)
    assert process.returncode == 127
    assert "no-such-program" in process.stderr


def test_children_see_the_device(default):
    assert devices(default.run(["sh", "-c", "sh -c ibv_devices; true"])) == ["uroce0"]


def test_a_pipe_ends_with_the_program_that_started_the_daemon(host):
    """The daemon, which lives on, must not hold the pipe open."""
    host.run(["sh", "-c", "uroce run -- true 2>&1 3>&1 | cat"])
    assert len(host.daemon_pids()) == 1


def test_a_containers_first_process_has_no_child_but_its_own(host):
    """The daemon is an orphan, which that process would adopt."""
    script = "read children </proc/thread-self/children; echo [$children]; exit 7"
    process = host.run([*CONTAINER, "uroce", "run", "--", "sh", "-c", script], root=True,
                       check=False)
    assert (process.returncode, process.output) == (7, "[]\n")


def test_with_a_running_daemon_the_program_is_a_containers_first_process(host):
    socket = host.daemon(root=True).socket
    command = ["uroce", "run", "--socket", socket, "--", "sh", "-c", "echo $$"]
    assert host.run([*CONTAINER, *command], root=True).output == "1\n"


def test_config_gives_a_private_daemon_that_ends_with_the_command(host, lab):
    uroce = host.uroce("--config", lab.write("two.toml", TWO_DEVICES))
    assert devices(uroce.run("ibv_devices")) == ["left", "right"]
    wait_until(lambda: not host.pids(), "the daemon to end")
    assert not sockets(lab)


def test_device_shows_one_device_alone(host, tree):
    daemon = host.daemon(TWO_DEVICES)
    left, right = daemon.using("--device", "left"), daemon.using("--device", "right")
    assert devices(right.run("ibv_devices")) == ["right"]
    run_pair(left, right, f"{tree.program('verbs-check')} -g 1")
    sent, received = zip(*((device["counters"]["sent_pkts"], device["counters"]["rcvd_pkts"])
                           for device in daemon.status()["devices"]))
    assert min(sent) > 0 and min(received) > 0
    refused = daemon.using("--device", "middle").run("true", check=False)
    assert refused.returncode != 0 and "middle" in refused.stderr


def test_socket_names_the_daemon(host, lab):
    daemon = host.daemon(TWO_DEVICES)
    by_option = host.uroce("--socket", daemon.socket)
    assert devices(by_option.run("ibv_devices", env={"UROCE_SOCKET": "/nonexistent"})) \
        == ["left", "right"]
    refused = host.uroce("--socket", lab.directory / "absent.sock").run("true", check=False)
    assert refused.returncode != 0 and "absent.sock" in refused.stderr
    assert host.daemon_pids() == [daemon.process.pid]


@pytest.mark.parametrize("options, warning", [
    ("--fault drop,rate=0.1", ""),
    ("", "--seed has no effect"),
    ("--fault drop -- uroce run", "--seed do not apply"),
])
def test_a_seed_that_seeds_nothing_gets_a_warning(host, options, warning):
    process = host.run(f"uroce run {options} --seed 3 -- echo ran")
    assert process.stdout == "ran\n"
    assert warning in process.stderr if warning else process.stderr == ""


def test_simultaneous_starts_share_one_daemon(host):
    processes = [host.uroce().start("sh -c 'uroce status --json; echo ready >&2; exec sleep 1000'")
                 for _ in range(6)]
    for process in processes:
        process.expect("^ready")
    pids = {json.loads(process.stdout)["pid"] for process in processes}
    assert len(pids) == 1
    wait_until(lambda: set(host.daemon_pids()) == pids, "one daemon to remain")


def test_each_network_namespace_has_its_own_default_daemon(lab):
    first, second = (lab.host().uroce().hold().status()["pid"] for _ in range(2))
    assert first != second


def test_a_stale_socket_is_no_obstacle(host):
    uroce = host.uroce().hold()
    killed = uroce.status()["pid"]
    host.kill_all()
    assert devices(uroce.run("ibv_devices")) == ["uroce0"]
    assert host.daemon_pids() != [killed]


def test_the_default_daemon_outlives_its_last_client_only_briefly(host, lab):
    host.uroce().run("true")
    wait_until(lambda: not host.pids(), "the daemon to end")
    assert not sockets(lab)


@pytest.mark.parametrize("config, cause", [
    ('[[device]]\ncolour = "red"', "colour"),
    ('[[device]]\nport = "net_nonesuch0"', "net_nonesuch0"),
    ('[[device]]\ninterface = "absent0"', "absent0"),
])
def test_a_failure_to_start_shows_its_cause(host, lab, config, cause):
    process = host.uroce("--config", lab.write("bad.toml", config)).run("echo ran", check=False)
    assert process.returncode != 0
    assert process.stdout == ""
    assert cause in process.stderr


def test_a_killed_client_leaves_nothing(host, tree):
    daemon = host.daemon()

    def objects():
        return daemon.status()["devices"][0]["objects"]

    def descriptors():
        return len(os.listdir(f"/proc/{daemon.process.pid}/fd"))

    objects_before, descriptors_before = objects(), descriptors()
    command = f"{tree.program('verbs-check')} -n 0 --srq --events --memory memfd"
    pair = start_pair(daemon, command, daemon, f"{command} 127.0.0.1")
    pair[0].expect("^running")
    assert objects()["qps"] == objects_before["qps"] + 8
    for process in pair:
        process.send_signal(signal.SIGKILL)
    wait_until(lambda: objects() == objects_before, "the objects to go")
    wait_until(lambda: descriptors() <= descriptors_before, "the descriptors to close")


def test_an_idle_daemon_is_small_and_asleep(host):
    """The bound on time is generous: devtools/bench has the figure."""
    uroce = host.uroce().hold()
    run_pair(uroce, uroce, "ibv_rc_pingpong -g 0")
    pid = uroce.status()["pid"]
    before = cpu_seconds(pid)
    time.sleep(1)
    assert cpu_seconds(pid) - before < 0.1
    assert resident_bytes(pid) < 128 << 20
