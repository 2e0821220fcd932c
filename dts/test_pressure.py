"""Limits and shortages slow or refuse work, and lose none. A bystander pair verifies its data."""

import re
import signal
import time

import pytest

from framework.bystander import FULL_SCALE
from framework.process import cpu_seconds, memory_figures, wait_until
from framework.runner import start_pair, wait_pair


def limit(scene, option):
    scene.host.run(f"prlimit --pid {scene.daemon.process.pid} {option}:")


def taken(culprit):
    count, error = re.search(r"took (\d+), then (\w+)", culprit.process.stdout).groups()
    return int(count), error


@pytest.mark.parametrize("case, each", [("all-channels", 2), ("all-contexts", 8),
                                        ("all-cm-channels", 1)])
def test_one_process_gets_half_of_the_descriptors(scene, case, each):
    limit(scene, "--nofile=400")
    culprit = scene.culprit(case).reach_hold()
    count, error = taken(culprit)
    assert error == "EMFILE" and 150 < count * each <= 200
    scene.require_newcomer()
    culprit.finish()


def test_one_process_gets_half_of_the_qps(scene):
    culprit = scene.culprit("all-qps").reach_hold().reach_hold()
    assert taken(culprit) == (131072 - 2, "ENOMEM")
    scene.require_explanation("this process already has 131072 QPs")
    scene.culprit("write").finish()
    culprit.finish()


def test_a_daemon_without_descriptors_refuses_and_recovers(scene):
    culprit = scene.culprit("flood", 1).reach_hold()
    for spare in range(0, 14, 2):
        limit(scene, f"--nofile={scene.descriptors() + spare}")
        newcomer = scene.culprit("write").process
        # It fails or waits, depending on which descriptor is the one too many.
        time.sleep(0.1)
        limit(scene, "--nofile=1000")
        assert newcomer.wait(check=False).returncode >= 0
    scene.require_newcomer()
    culprit.finish()


def test_a_daemon_without_memory_refuses_and_recovers(scene, tree):
    if tree.sanitized:
        pytest.skip("a sanitizer ends a process that runs out of memory")
    culprit = scene.culprit("all-qps").reach_hold()
    limit(scene, f"--data={memory_figures(scene.daemon.process.pid)['VmData'] + (1 << 20)}")
    count, error = taken(culprit.reach_hold())
    assert error == "ENOMEM" and count < 10000
    scene.bystander.require_progress()
    scene.require_explanation("the daemon is out of memory")
    culprit.finish()
    limit(scene, "--data=unlimited")
    scene.require_newcomer()


@pytest.mark.parametrize("rule", ["drop,nth=9", "corrupt,nth=9", "delay,time=1ms"])
def test_a_worker_without_memory_goes_on(host, lab, tree, rule):
    """It cannot explain a resend or a dropped frame, nor apply a rule."""
    if tree.sanitized:
        pytest.skip("a sanitizer must be the first library")
    failures = lab.directory / "failures"
    daemon = host.daemon(env={"LD_PRELOAD": tree.program("no-worker-memory.so"),
                              "NO_WORKER_MEMORY": str(failures)})
    command = f"{tree.program('verbs-check')} -n 0 -e -q 2 -t 8 -p 19000 --ack-timeout 16"
    server, client = start_pair(daemon, command, daemon, f"{command} 127.0.0.1", ready=19000)
    client.expect("^running")
    host.run(["touch", failures])
    daemon.control(f"fault add {rule}")
    wait_until(lambda: failures.stat().st_size, "an allocation to fail")
    failures.unlink()
    daemon.control("fault clear")
    client.send_signal(signal.SIGTERM)
    wait_pair(server, client)


def test_a_daemon_without_mbufs_waits(make_scene, tree):
    if tree.sanitized:
        pytest.skip("a sanitizer must be the first library")
    scene = make_scene(env={"LD_PRELOAD": tree.program("few-mbufs.so")})
    culprit = scene.culprit("flood", 4).reach_hold()
    wait_until(lambda: scene.daemon.device()["counters"]["tx_waits_for_buffers"], "an empty pool")
    scene.require_newcomer()
    culprit.finish()
    counters = scene.daemon.device()["counters"]
    assert not any(count for name, count in counters.items() if "overload" in name)
    assert counters["out_of_sequence"] == 0


def test_a_greedy_qp_starves_nobody(scene):
    culprit = scene.culprit("flood", 1).reach_hold()
    scene.require_newcomer()
    culprit.finish()


def test_long_messages_starve_nobody(scene):
    output = scene.culprit("messages", 2 << 30 if FULL_SCALE else 256 << 20).finish().stdout
    print(output)
    # A worker that served the long message alone would let at most one short one finish.
    assert [int(count) > 2 for count in re.findall(r"overtaken (\d+)", output)] == [True] * 3


def test_idle_qps_cost_nothing(scene):
    culprit = scene.culprit("qps", 4096).reach_hold().reach_hold()

    def is_idle():
        def spent():
            cycles = scene.daemon.device()["counters"]["busy_cycles"]
            return cycles, cpu_seconds(scene.daemon.process.pid)
        cycles, seconds = spent()
        time.sleep(0.3)
        asleep = cpu_seconds(scene.daemon.process.pid) - seconds < 0.01
        return asleep and spent()[0] == cycles

    with scene.bystander.paused():
        wait_until(is_idle, "the daemon to do nothing")
    culprit.finish()
