"""The shims are guests in a program: they leave its threads, descriptors and settings alone."""

import grp
import os
import re
import signal

import pytest

from framework.confined import FORBIDDEN, Confined
from framework.lab import Unavailable, require
from framework.process import wait_until
from framework.rdma_cm import listens, wait_rping
from framework.uroce import small_eal

VALGRIND = ["valgrind", "--quiet", "--error-exitcode=9"]

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it takes the real root")


@pytest.fixture(scope="module", params=[(), FORBIDDEN], ids=["free", "confined"])
def machine(request, module_lab):
    host = module_lab.host()
    host.veth("eth0", "eth1")
    host.configure("eth0", "192.0.2.1/24")
    return Confined(host, *request.param)


@pytest.fixture(scope="module")
def nic(machine):
    return machine.daemon()


@pytest.fixture
def start_daemon(machine):
    """For a daemon with settings of its own, which ends with the test."""
    daemons = []

    def start(*arguments, **options):
        daemons.append(machine.daemon(*arguments, **options))
        return daemons[-1]
    yield start
    for daemon in daemons:
        daemon.process.stop()


@pytest.fixture
def guest_check(tree):
    return tree.program("guest-check")


def system_calls(nic, command, *options):
    require("strace")
    return nic.run(["strace", "-qq", *options, *command]).stderr


def marked_calls(nic, command):
    """The main thread's system calls in the part that guest-check marks."""
    calls = system_calls(nic, command)
    return re.search(r'"trace begins".*?\n(.*)access\("trace ends"', calls, re.DOTALL)[1]


@pytest.mark.parametrize("case", [
    "verbs-inside-poll", "channel-destroyed", "device-closed", "event-outlasts-read",
    "event-outlasts-unread", "arp-wait", "fork-handler-joins", "fork-handler-locks",
    "fork-handler-verbs", "closed-in-mremap", "torn-down-after-post"])
def test_nothing_holds_up_or_harms_another_call(nic, guest_check, case):
    assert nic.run([guest_check, case]).output == ""


@pytest.mark.parametrize("case", ["events-unread", "event-unacknowledged", "event-half-read"])
def test_no_event_names_a_destroyed_object_once_the_daemon_has_gone(start_daemon, guest_check,
                                                                    case):
    nic = start_daemon()
    program = nic.start([guest_check, case])
    program.wait_for(lambda: program.stdout, "the program to be ready")
    nic.process.stop(signal.SIGKILL)
    assert program.wait().output == "ready\n"


@pytest.mark.parametrize("case", ["non-dumpable-then-open", "open-then-non-dumpable",
                                  "close-all-then-open", "open-then-close-all", "small-stack",
                                  "open-then-descriptor-limit", "queues-at-descriptor-limit",
                                  "closed-streams", "reopened-streams", "verbs-in-handler",
                                  "clearenv-then-open", "non-blocking-commands",
                                  "mlockall-then-open"])
def test_ordinary_events(nic, guest_check, case):
    assert nic.run([guest_check, case]).output == ""


def test_a_programs_own_allocator_is_never_entered_twice(nic, tree):
    assert nic.run([tree.program("own-allocator")]).output == ""


@pytest.mark.parametrize("case", ["main-exits-then-open", "open-then-main-exits", "daemonize",
                                  "register-then-daemonize"])
def test_work_goes_on_after_main(nic, guest_check, case):
    process = nic.run([guest_check, case])
    assert wait_until(lambda: process.output, "the last word") == "done\n"


@as_root
@pytest.mark.parametrize("case", ["setuid-then-open", "open-then-setuid"])
def test_dropping_privileges(start_daemon, guest_check, case):
    nic = start_daemon(f'group = "{grp.getgrgid(100).gr_name}"', root=True)
    assert nic.run([guest_check, case]).output == ""


@as_root
def test_changing_the_root(start_daemon, guest_check):
    assert start_daemon(root=True).run([guest_check, "open-then-chroot"]).output == ""


@pytest.mark.parametrize("case", ["round-trips", "munmap"])
def test_the_settings_of_a_program_are_left_alone(nic, guest_check, case):
    calls = system_calls(nic, [guest_check, case], "--follow-forks")
    assert "execve(" in calls
    assert not re.findall(r"PR_SET_(?:PTRACER|DUMPABLE).*|sched_set\w+\(.*|setpriority\(.*"
                          r"|rt_sigaction\(SIG(?!RT_1)\w+, \{.*", calls)


def test_a_polling_daemon_needs_no_system_call(start_daemon, guest_check):
    assert marked_calls(start_daemon('idle = "poll"'), [guest_check, "round-trips"]) == ""


@pytest.mark.parametrize("case", ["work-between-polls", "work-between-sweeps"])
def test_a_working_thread_keeps_its_core(nic, guest_check, case):
    calls = marked_calls(nic, [guest_check, case])
    assert not re.findall(r"sched_yield|nanosleep|futex", calls)
    # Of 2,000 rounds, a few may look whether the daemon is still there.
    assert calls.count("\n") < 200


@as_root
def test_a_real_time_thread_lets_the_worker_run(machine, start_daemon, guest_check):
    if machine.run("chrt --fifo 1 true", root=True, check=False).returncode != 0:
        raise Unavailable("real-time scheduling is not allowed here")
    cpu = min(os.sched_getaffinity(0))
    nic = start_daemon(base_eal=[*small_eal()[:-1], f"0@{cpu}"], root=True)
    nic.run(["taskset", "--cpu-list", cpu, guest_check, "real-time"])


@pytest.mark.parametrize("case", ["fresh-buffers", "mremap"])
def test_valgrind_reports_nothing(nic, guest_check, case):
    require("valgrind")
    assert nic.run([*VALGRIND, guest_check, case]).output == ""


def test_valgrind_reports_nothing_in_rping(nic):
    require("valgrind")
    server = nic.start("rping -s -V -C 3")
    server.wait_for(lambda: listens(nic), "the server to listen")
    client = nic.start([*VALGRIND, *"rping -c -v -V -C 3 -a 127.0.0.1".split()])
    wait_rping(server, client, rounds=3)
    assert not re.search(r"^(==|--)\d+", client.stderr, re.MULTILINE)
