"""A client that misbehaves gets the error. A bystander pair verifies its data throughout."""

import signal

import pytest

from framework.runner import start_pair, wait_pair


@pytest.mark.parametrize("case, explanation", [
    ("ring-garbage", "QP"), ("cq-overrun", "a CQ overran"), ("unread-events", None)])
def test_abused_queues(scene, case, explanation):
    culprit = scene.culprit(case).reach_hold()
    scene.require_newcomer()
    if explanation:
        scene.require_explanation(explanation)
    culprit.finish()


def test_garbage_on_the_socket(scene):
    scene.culprit("socket-garbage").finish()
    scene.require_newcomer()


def test_a_stopped_client(scene):
    command = "verbs-check -n 0 -e --ack-timeout 18"
    pair = start_pair(scene.daemon, command, scene.daemon, f"{command} 127.0.0.1")
    pair[0].expect("^running")
    pair[0].send_signal(signal.SIGSTOP)
    scene.require_newcomer()
    pair[0].send_signal(signal.SIGCONT)
    pair[0].stop()
    wait_pair(*pair)


@pytest.mark.parametrize("case", ["munmap", "mmap-over", "mremap-away", "mremap-smaller", "free",
                                  "realloc", "shmdt", "hole"])
def test_a_stale_region_is_out_of_reach(scene, case):
    scene.culprit(case).finish()
    scene.require_explanation("freed or unmapped while it was registered")


def test_an_unpolled_message_does_not_land_in_the_next_mapping(scene):
    scene.culprit("before-the-poll").finish()


def test_an_on_demand_region_follows_the_new_mapping(scene):
    scene.culprit("on-demand").finish()


@pytest.mark.parametrize("case", ["truncate", "truncate-small-send", "truncate-small-receive"])
def test_a_truncated_file(scene, case):
    scene.culprit(case).finish()
