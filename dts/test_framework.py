"""The harness itself, and its checker on a device that is not ours."""

import ast
import graphlib
import os
import subprocess

import pytest
from scapy.layers.l2 import Dot1Q, Ether

from framework.frames import Wire
from framework.lab import Lab
from framework.runner import run_pair
from framework.tree import CHECKOUT
from framework.workspace import PYTHON


def siblings_imported(source):
    """By every import statement, also one inside a function or a condition."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name.rpartition(".")[2] for alias in node.names if "." in alias.name)
        elif isinstance(node, ast.ImportFrom) and node.module in (None, "framework", "bench"):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (node.level or "." in node.module):
            yield node.module.rpartition(".")[2]


@pytest.mark.parametrize("package, lower, upper", [("framework", "machine", "lab"),
                                                   ("bench", "probes", "session")])
def test_no_modules_import_each_other_in_a_circle(package, lower, upper):
    imports = {path.stem: set(siblings_imported(path.read_text()))
               for path in (CHECKOUT / "dts" / package).glob("*.py")}
    graphlib.TopologicalSorter(imports).prepare()
    imports[lower] |= set(siblings_imported(f"def late():\n from .{upper} import Anything"))
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports).prepare()


@pytest.mark.parametrize("no_skips", ["", "1"])
@pytest.mark.parametrize("source", [
    "def test(): require('a-missing-program')",
    "@pytest.mark.skipif(True, reason='a-missing-program')\ndef test(): pass",
    "pytest.skip('a-missing-program', allow_module_level=True)"], ids=["call", "mark", "module"])
def test_something_missing_is_a_skip_except_in_ci(tmp_path, source, no_skips):
    (tmp_path / "test_it.py").write_text(f"import pytest; from framework.lab import *\n{source}")
    (tmp_path / "test_other.py").write_text("def test(): pass")
    done = subprocess.run(
        [PYTHON, "-m", "pytest", "-p", "conftest", "-ra"], cwd=tmp_path, capture_output=True,
        env={**os.environ, "PYTHONPATH": str(CHECKOUT / "dts"), "UROCE_NO_SKIPS": no_skips})
    assert b"a-missing-program" in done.stdout
    assert (done.returncode == 0) == (b"1 skipped" in done.stdout) == (not no_skips)


def test_commands_run_without_privilege_on_a_host_of_their_own(host):
    assert "CapEff:\t0000000000000000" in host.run("cat /proc/self/status").stdout
    assert host.run("ip link add a type veth peer name b", check=False).returncode != 0
    assert [line.split()[0] for line in host.run("ip -brief link show up").stdout.splitlines()] \
        == ["lo"]


def test_a_failure_carries_the_programs_output(host):
    with pytest.raises(AssertionError, match=r"exit status 3\]\nout\nerr"):
        host.run(["sh", "-c", "echo out; echo err >&2; exit 3"])


def test_a_pair_fails_with_its_server(host):
    with pytest.raises(AssertionError, match="ended before the server to listen"):
        run_pair(host, host, "false")


def test_closing_a_lab_ends_even_orphans(tree):
    lab = Lab(tree)
    host = lab.host()
    orphan = int(host.run(["sh", "-c", "setsid sleep 1000 & echo $!"]).stdout)
    assert host.pids() == [orphan]
    lab.close()
    assert not lab.directory.exists()
    with pytest.raises(OSError):
        open(f"/proc/{orphan}/exe")


def test_a_wire_keeps_vlan_tags(host):
    host.veth("a", "b")
    sender, receiver = Wire(host, "a"), Wire(host, "b")
    frame = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02") / Dot1Q(vlan=7, prio=3) / b"hi"
    sender.send(frame)
    assert bytes(receiver.expect(lambda seen: seen.src == frame.src)) == bytes(frame)


@pytest.mark.parametrize("options", ["-c rc --poll-last-byte", "-c uc --events", "-c ud --srq"])
def test_the_checker_accepts_soft_roce(soft_roce, tree, options):
    guest, gid = soft_roce.guest, soft_roce.rxe.gid_index["ipv4"]
    for end in run_pair(guest, guest, f"{tree.program('verbs-check')} -g {gid} -n 3 {options}"):
        assert "verified 3 rounds" in end.stdout
