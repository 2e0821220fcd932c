"""A client reaches only what is its own. A bystander pair verifies its data throughout."""

import grp
import itertools
import os
import shlex

import pytest
from scapy.utils import RawPcapNgReader

from framework.runner import run_pair, start_pair, wait_pair

GROUP = grp.getgrgid(100)
MEMBER = f"setpriv --reuid=1234 --regid=1234 --groups={GROUP.gr_gid}"
STRANGER = "setpriv --reuid=4321 --regid=4321 --clear-groups"
CHECK = "verbs-check -e -n 3 -q 2 --ack-timeout 18"
NEW_PIDS = "unshare --pid --fork --kill-child --mount-proc"

several_users = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be several users")


def run_checks(scene, launcher):
    command = f"{launcher} uroce run --socket {scene.daemon.socket} -- {CHECK}"
    server = scene.host.start(command, root=True)
    server.wait_for(lambda: scene.host.listens_on(18515), "the server to listen")
    wait_pair(server, scene.host.start(f"{command} 127.0.0.1", root=True))


def daemon_under(lab, launcher):
    script = lab.write("daemon", f'#!/bin/sh\nexec {launcher} dpdk-uroce "$@"\n')
    script.chmod(0o755)
    return script


@pytest.fixture
def shared(make_scene):
    return make_scene(f'group = "{GROUP.gr_name}"', root=True)


@pytest.mark.parametrize("case", ["foreign-keys", "foreign-handles", "fresh-numbers",
                                  "fresh-memory", "exec"])
def test_out_of_reach(scene, case):
    scene.culprit(case).finish()


def test_a_reused_pid_is_not_followed(make_scene):
    make_scene(root=True).culprit("pid-reuse", launcher=NEW_PIDS).finish()


def test_padding_is_zero(scene, lab):
    capture = lab.directory / "frames.pcapng"
    recorder = scene.host.start(["uroce", "capture", "-w", capture], env=scene.daemon.env)
    recorder.wait_for(lambda: capture.exists() and capture.stat().st_size > 2 << 20, "frames")
    recorder.stop()
    bth = 14 + 40 + 8
    frames = itertools.islice(RawPcapNgReader(str(capture)), 400)
    pads = [frame[-4 - count:-4] for frame, _ in frames if (count := frame[bth + 1] >> 4 & 3)]
    assert len(pads) > 10
    assert not any(b"".join(pads))


@pytest.mark.parametrize("inside", ["clients", "daemon"])
def test_another_pid_namespace(host, lab, tree, make_scene, inside):
    program = daemon_under(lab, NEW_PIDS if inside == "daemon" else "")
    run_checks(make_scene(program=program, root=True), NEW_PIDS if inside == "clients" else "")


def test_without_process_vm(lab, tree, make_scene):
    scene = make_scene(program=daemon_under(lab, f"{tree.program('deny-calls')} --process-vm"))
    for case in "write", "exec":
        scene.culprit(case).finish()


def test_atomic_write_is_refused_without_process_vm(lab, host, tree):
    daemon = host.daemon(program=daemon_under(lab, f"{tree.program('deny-calls')} --process-vm"))
    check = tree.program("placement-check")
    server, _ = run_pair(daemon.using("--explain"), daemon, f"{check} no-single-store heap 1 1")
    assert "only through /proc/self/mem" in server.stderr
    run_pair(daemon, daemon, f"{check} flush heap 1 1")


@pytest.mark.parametrize("scope", [1, 2])
def test_under_yama(soft_roce, tree, scope):
    """1 lets a client name its tracer, and 2 lets no ordinary user trace at all."""
    guest = soft_roce.guest
    tree.program("verbs-check")
    command = f"{STRANGER} env XDG_RUNTIME_DIR=/tmp uroce run -- {CHECK}"
    guest.run(["sh", "-c", f"echo {scope} >/proc/sys/kernel/yama/ptrace_scope"])
    try:
        run_pair(guest, guest, command)
    finally:
        guest.run(["sh", "-c", "echo 0 >/proc/sys/kernel/yama/ptrace_scope"])


@several_users
def test_the_default_socket_serves_its_own_user_alone(host, tree):
    tree.program("verbs-check")
    uroce = host.uroce()
    pair = start_pair(uroce, f"{CHECK} -n 0", uroce, f"{CHECK} -n 0 127.0.0.1")
    pair[1].expect("^running")
    socket = uroce.run("printenv UROCE_SOCKET").stdout.strip()
    # The stranger's own library would not even ask.
    asked = host.run([*shlex.split(STRANGER), "/usr/bin/python3", "-c", f"""import socket
connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
connection.connect("\\0{socket[1:]}")
print(connection.recv(999), connection.recv(999))"""], root=True)
    assert asked.stdout.endswith("the daemon does not serve this user' b''\n")

    library = tree.prefix.glob("**/uroce/libibverbs.so.1")
    refused = host.run(f"{STRANGER} env LD_PRELOAD={next(library)} ibv_devices", root=True,
                       env={"UROCE_SOCKET": socket}, check=False)
    assert f"the daemon at {socket} belongs to user 65534" in refused.stderr
    pair[1].stop()
    wait_pair(*pair)


@several_users
@pytest.mark.parametrize("mode, reason", [(0o660, "Permission denied"),
                                          (0o666, "does not serve this user")])
def test_a_root_daemon_refuses_those_outside_its_group(shared, mode, reason):
    assert shared.daemon.socket.stat().st_mode & 0o777 == 0o660
    shared.daemon.socket.chmod(mode)
    refused = shared.host.run(f"{STRANGER} uroce status", env=shared.daemon.env, root=True,
                              check=False)
    assert refused.returncode != 0 and reason in refused.stderr


@several_users
def test_a_member_uses_the_device_and_nothing_more(shared):
    def as_member(arguments):
        return shared.host.run(f"{MEMBER} uroce {arguments}", env=shared.daemon.env, root=True,
                               check=False)

    run_checks(shared, MEMBER)
    for case in "foreign-handles", "exec":
        shared.culprit(case, launcher=MEMBER).finish()
    for arguments in ["link down", "address add 192.0.2.1/24", "fault add drop", "fault clear",
                      "capture --duration 1"]:
        refused = as_member(arguments)
        assert refused.returncode != 0 and "only root and the daemon's own user" in refused.stderr
    assert '"qpn"' not in as_member("status --json").stdout
