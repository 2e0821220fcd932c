"""Whom a daemon stays for and serves, and what it takes from the command that starts it."""

import os
import shlex
from pathlib import Path

import pytest

from framework.process import wait_until
from framework.workspace import PYTHON

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change its user")
PRIVATE = ["--fault", "drop,rate=0"]
NOBODY = "setpriv --reuid=65534 --regid=65534 --clear-groups"

# Both wait for the pipe `go`, and then list the devices into `found`.
FORKS = """import ctypes, os
if os.fork(): os._exit(0)
os.closerange(3, 65536)
ctypes.CDLL(None).prctl(4, 0)  # not dumpable
open("go").read()
os.system("ibv_devices >found 2>&1")"""
FORKS_TWICE = """import os
if os.fork(): os._exit(0)
os.setsid()
if os.fork(): os._exit(0)
os.closerange(0, 65536)
os.execvp("sh", ["sh", "-c", "read line <go; ibv_devices >found 2>&1"])"""


@pytest.mark.parametrize("options, source", [(PRIVATE, FORKS), (PRIVATE, FORKS_TWICE),
                                             ([*PRIVATE, "--strict"], FORKS), ([], FORKS_TWICE)],
                         ids=["fork", "exec", "supervised", "default"])
def test_the_daemon_stays_for_a_detached_descendant_and_no_longer(host, lab, options, source):
    host.run("mkfifo go")
    host.uroce(*options).run([PYTHON, "-c", source])
    host.run(["sleep", "0.3" if options else "3.5"])
    host.run(["sh", "-c", "echo >go"])
    wait_until(lambda: not host.pids(), "the daemon to end")
    assert "uroce0" in (lab.directory / "found").read_text()


def settings(pid):
    """Those that a process passes on to its children."""
    process = Path(f"/proc/{pid}")
    status = dict(line.split(":\t", 1) for line in (process / "status").read_text().splitlines()
                  if ":\t" in line)
    return {"cpus": os.sched_getaffinity(pid), "nice": os.getpriority(os.PRIO_PROCESS, pid),
            "policy": os.sched_getscheduler(pid), "umask": status["Umask"],
            **{name: (process / name).read_text() for name in ("limits", "oom_score_adj")}}


@pytest.fixture(scope="module")
def usual(module_lab):
    return settings(module_lab.host().uroce().hold().status()["pid"])


def start_holder(host, launcher, script="echo ready; exec cat"):
    holder = host.start([*shlex.split(launcher), "uroce", "run", "--", "sh", "-c", script],
                        stdin=True)
    holder.expect("^ready")
    return holder


def test_the_default_daemon_sheds_its_first_commands_settings(host, usual):
    cpu = min(os.sched_getaffinity(0))
    holder = start_holder(host, f"taskset -c {cpu} chrt --batch 0 choom -n 900 -- prlimit "
                                "--nofile=64: --cpu=100: --fsize=10000: "
                                "sh -c 'umask 77; exec \"$@\"' sh")
    assert settings(host.uroce().status()["pid"]) == usual
    assert settings(holder.pid)["cpus"] == {cpu}


@pytest.mark.parametrize("launcher", ["nice -n 19", "chrt --idle 0", "prlimit --nofile=200"])
def test_a_daemon_that_cannot_shed_them_gives_way(host, usual, launcher):
    first = start_holder(host, launcher, "echo ready; read line; ibv_devices")
    bound = host.uroce().status()["pid"]
    host.uroce().run("true")
    successor = host.uroce().status()["pid"]
    assert settings(successor) == usual
    wait_until(lambda: bound not in host.daemon_pids(), "the first daemon to end")
    first.write("\n")
    assert "uroce0" in first.wait().stdout
    assert host.daemon_pids() == [successor]


@pytest.mark.parametrize("launcher", ["nice -n 19", ""])
def test_a_nice_server_is_reached(host, launcher):
    server = host.start("nice -n 19 uroce run -- ibv_rc_pingpong -g 0 -n 3 -e")
    server.wait_for(lambda: host.listens_on(18515), "the server to listen")
    host.run(f"{launcher} uroce run -- ibv_rc_pingpong -g 0 -n 3 -e 127.0.0.1")
    server.wait()


@as_root
@pytest.mark.parametrize("kind", ["default", "private", "socket file"])
def test_a_descendant_of_root_is_served_as_another_user(host, lab, kind):
    closed = lab.directory / "closed"
    closed.mkdir(mode=0o700)
    options = {"default": lambda: "", "private": lambda: shlex.join(PRIVATE),
               "socket file": lambda: f"--socket {host.daemon(root=True).socket}"}[kind]()
    script = """ibv_devices; cat /sys/class/infiniband/uroce0/ports/1/state
        rping -c -a 127.0.0.1 -p 9 2>&1; ibv_devinfo | grep PORT_
        uroce link down; env -u UROCE_GUEST_SOCKET uroce status
        name=${UROCE_GUEST_SOCKET#*=}; ls ${name%/*}; grep -c ${name##*/} /proc/net/unix"""
    process = host.run(["sh", "-c", f'umask 77; uroce run {options} -- {NOBODY} sh -c "$0"',
                        script], env={"TMPDIR": str(closed)}, root=True, check=False)
    host.stop_daemons()
    assert all(text in process.stdout for text in ("4: ACTIVE", "EVENT_REJECTED", "PORT_ACTIVE"))
    assert process.stdout.endswith("\n0\n")
    managing, stranger, listing = process.stderr.splitlines()
    assert "only root and the daemon's own user" in managing
    assert "does not serve this user" in stranger or "Permission denied" in stranger
    assert "Permission denied" in listing


@as_root
def test_the_cm_node_gives_the_reason_for_a_refusal(host):
    process = host.run(f"uroce run -- {NOBODY} env -u UROCE_GUEST_SOCKET LC_ALL=C "
                       "cat /dev/infiniband/rdma_cm", root=True, check=False)
    host.stop_daemons()
    assert "Operation not permitted" in process.stderr


def test_strict_is_told_to_the_program_unless_a_nested_run_follows_it(host):
    show = "sh -c 'echo [$UROCE_STRICT]'"
    assert host.uroce("--strict").run(show).stdout == "[1]\n"
    assert host.uroce("--explain").run(show, env={"UROCE_STRICT": "1"}).stdout == "[]\n"
