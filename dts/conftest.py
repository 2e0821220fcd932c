"""The fixtures of the end-to-end suites. See docs/testing.md.

    /usr/bin/python3 -m pytest dts/test_NAME.py [--build DIR] [-k CASE]

rebuilds what the suite needs in DIR (default: build), installs it in a scratch prefix and runs it.
"""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from framework.bystander import Scene
from framework.lab import Lab, Unavailable
from framework.soft_roce import SoftRoce
from framework.tree import CHECKOUT, Tree

# .ci/run sets this, so that a test cannot pass by not running.
NO_SKIPS = os.environ.get("UROCE_NO_SKIPS") == "1"

_open_labs = []


def pytest_addoption(parser):
    parser.addoption("--build", type=Path, default=CHECKOUT / "build",
                     help="a Meson build directory, set up with -Dtests=true")
    parser.addoption("--prefix", type=Path, default=os.environ.get("UROCE_PREFIX"),
                     help="test this installed tree, not the build directory's")
    parser.addoption("--daemon", type=Path,
                     help="use this sanitized dpdk-uroce, and fail on any report from it")
    parser.addoption("--shims", type=Path,
                     help="take the shims and the test programs from this sanitized build "
                          "directory, and fail on any report from them")


def pytest_configure():
    # What root writes here, an ordinary user has to read.
    os.umask(0o022)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keeps the cases that share a lab on one parallel runner, so that a guest boots once."""
    groups = {}
    for item in items:
        if "session_lab" in item.fixturenames:
            groups[item] = "session"
        elif "module_lab" in item.fixturenames:
            groups[item] = item.module.__name__
    for item, group in groups.items():
        item.add_marker(pytest.mark.xdist_group(group))
    # The long groups start first, and single cases fill the gaps.
    items.sort(key=lambda item: (groups.get(item) != "session", item not in groups))


def _fail_if_skipped(report):
    if NO_SKIPS and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        report.outcome, report.longrepr = "failed", f"UROCE_NO_SKIPS forbids this. {reason}"


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report():
    _fail_if_skipped((yield).get_result())


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item, call):
    """Turns Unavailable into a skip, and adds the programs' output to a failure."""
    if call.excinfo and call.excinfo.errisinstance(Unavailable):
        reason = str(call.excinfo.value)
        call.excinfo = pytest.CallInfo.from_call(lambda: pytest.skip(reason), call.when).excinfo
    report = (yield).get_result()
    _fail_if_skipped(report)
    if report.failed:
        report.sections += [("Programs", lab.report()) for lab in _open_labs]


@pytest.fixture(scope="session")
def tree(request):
    """The installed tree: `prefix`, and `program(name)` for a target of dts/programs."""
    with tempfile.TemporaryDirectory(prefix="dts-tree-", dir="/tmp") as stage:
        os.chmod(stage, 0o755)
        options = request.config.option
        yield Tree(options.build, Path(stage), options.prefix, options.daemon, options.shims)


def _lab(tree):
    with contextlib.closing(Lab(tree)) as lab:
        _open_labs.append(lab)
        yield lab
        _open_labs.remove(lab)


lab = pytest.fixture(_lab, name="lab")
# For a module's own fixtures, such as a guest that many cases share.
module_lab = pytest.fixture(_lab, name="module_lab", scope="module")
session_lab = pytest.fixture(_lab, name="session_lab", scope="session")


@pytest.fixture
def host(lab):
    """A host of this test's own, with only a loopback interface."""
    return lab.host()


@pytest.fixture
def make_scene(host):
    """Takes the arguments of host.daemon(). Its bystanders must last the test."""
    scenes = []

    def make(*arguments, **options):
        scenes.append(Scene(host, host.daemon(*arguments, **options)))
        return scenes[-1]
    yield make
    for scene in scenes:
        scene.bystander.finish()


@pytest.fixture
def scene(make_scene):
    return make_scene()


@pytest.fixture(scope="session")
def soft_roce(session_lab):
    """Linux Soft-RoCE in a guest, wired to a daemon. All suites share it: leave it as it was."""
    return SoftRoce(session_lab)
