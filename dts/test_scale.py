"""Many QPs, regions and clients, each at two sizes. A bystander pair verifies its data."""

import re

import pytest

from framework.bystander import FULL_SCALE, Scene
from framework.process import memory_figures

FULL_SIZES = {"qps": 65536, "mrs": 100000, "clients": 256}
SIZES = FULL_SIZES if FULL_SCALE else {"qps": 16384, "mrs": 30000, "clients": 64}


def measure(lab, case, count):
    """Seconds of set-up, and the bytes that the daemon and its clients took for it."""
    host = lab.host()
    scene = Scene(host, host.daemon())
    culprit = scene.culprit(case, count).reach_hold()

    def memory():
        figures = map(memory_figures, host.pids())
        return sum(each["Pss_Anon"] + each["Pss_Shmem"] for each in figures)

    before = memory()
    if FULL_SCALE:
        # The pair's traffic would be most of what is timed.
        with scene.bystander.paused():
            culprit.reach_hold()
    else:
        culprit.reach_hold()
    grown = memory() - before
    seconds = float(re.search(r"set up in (\S+) s", culprit.finish().stdout)[1])
    scene.bystander.finish()
    scene.daemon.process.stop()
    return seconds, grown


@pytest.mark.parametrize("case", SIZES)
def test_cost_grows_no_faster_than_size(lab, tree, case):
    sizes = -(-SIZES[case] // 10), SIZES[case]
    (small_time, small_memory), (time, memory) = (measure(lab, case, size) for size in sizes)
    print(f"{case} {sizes}: {small_time:.3f} and {time:.3f} s, {small_memory} and {memory} bytes,"
          f" {memory // sizes[1]} bytes each")
    if tree.sanitized:
        return
    assert memory <= 12 * small_memory
    if case == "qps":
        assert memory / sizes[1] <= 16 << 10
    # Only on request, because this needs an idle machine.
    if FULL_SCALE:
        assert time <= 12 * small_time
