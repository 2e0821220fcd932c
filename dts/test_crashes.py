"""Clients and daemons that end at a bad moment."""

import signal
from pathlib import Path

import pytest

from framework.bystander import FULL_SCALE, Scene
from framework.process import memory_figures, wait_until

KILLS = 1000 if FULL_SCALE else 300


def test_kills_at_random_moments_leave_nothing(scene, tree):
    pid = scene.daemon.process.pid

    def census():
        descriptors = scene.descriptors()
        status = scene.daemon.status()
        manager = status["connection_manager"]
        return {"objects": status["devices"][0]["objects"], "clients": status["clients"],
                "cm": [manager[name] for name in ("channels", "ids", "memberships")],
                "mappings": Path(f"/proc/{pid}/maps").read_text().count("uroce-queues"),
                "descriptors": descriptors}

    def kill(count):
        scene.culprit("kills", count).finish()
        wait_until(lambda: census() == before, f"the daemon to return to {before}")
        return memory_figures(pid)["Pss_Anon"]

    before = wait_until(lambda: (first := census()) == census() and first, "a steady census")
    # The first kills fill the allocator's caches and the list of explanations.
    memory_before = kill(30)
    memory_after = kill(KILLS)
    print(f"{KILLS} kills: {before}; memory from {memory_before} to {memory_after} bytes")
    # A sanitizer holds on to freed memory, and reports leaks by itself.
    if not tree.sanitized:
        assert memory_after - memory_before < 512 << 10


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_programs_outlive_their_daemon(host, number):
    scene = Scene(host, host.daemon())
    survivor = scene.culprit("outlive").reach_hold()
    scene.daemon.process.stop(number)
    survivor.finish()
    for process in scene.bystander.pair:
        assert process.wait(check=False).returncode == 1, process.report()


def test_sigterm_removes_the_daemons_files(host, lab):
    def files():
        return {path for path in lab.directory.rglob("*")
                if lab.logs not in path.parents and not path.is_relative_to(lab.directory / "dpdk")}

    before = files()
    scene = Scene(host, host.daemon())
    assert scene.daemon.socket in files()
    assert scene.daemon.process.stop().returncode == 0
    assert files() == before
