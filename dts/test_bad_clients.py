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


def test_a_userfaultfd_that_blocks(scene):
    culprit = scene.culprit("blocking-userfaultfd").reach_hold()
    scene.require_newcomer()
    culprit.finish()


def test_a_stopped_client(scene):
    command = "verbs-check -n 0 -e --ack-timeout 18"
    pair = start_pair(scene.daemon, command, scene.daemon, f"{command} 127.0.0.1")
    pair[0].expect("^running")
    pair[0].send_signal(signal.SIGSTOP)
    scene.require_newcomer()
    pair[0].send_signal(signal.SIGCONT)
    pair[0].stop()
    wait_pair(*pair)
