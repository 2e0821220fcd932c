"""devtools/bench runs and reports. No figure is judged here."""

import os
import re
import shlex
import subprocess
from xml.etree import ElementTree

import pytest

from bench import report
from bench.beds import Bed, wired_hosts
from bench.probes import Probe
from bench.session import Comparison, Result, Session
from bench.table import GROUPS, Figure, Row
from framework.tree import CHECKOUT, Tree
from framework.workspace import PYTHON

ROWS = {f"{group.name}: {row.case}": row for group in GROUPS for row in group.rows}


def test_ratios_and_verdicts():
    def judge(name, ours, peer):
        result = Result(ROWS[name], ours, peer, True, [])
        return result.ratio, result.verdict

    assert judge("bandwidth: write 64 KiB", 60, 30) == (2, "met")
    assert judge("bandwidth: write 64 KiB", 45, 30) == (1.5, "missed")
    assert judge("latency: send 8 B", 2, 5) == (2.5, "met")
    assert judge("latency: send 8 B", 5, 2) == (0.4, "missed")
    assert judge("costs: idle daemon, resident memory", 129, None) == (None, "missed")


def test_write_docs_replaces_only_its_own_part(tree, tmp_path):
    page = tmp_path / "performance.md"
    page.write_text(f"above\n{report.BEGIN}\nstale\n{report.END}\nbelow\n")
    groups = {group.name: [Result(row, 8, 2, True, []) for row in group.rows] for group in GROUPS}
    report.write_docs(page, groups, Session(tree, 3, 1, "", {}))
    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1]) == ("above", "below") and "stale" not in lines
    assert "| write 64 KiB | 8 Gb/s | TCP | 2 Gb/s | 4.00x | checked |" in lines
    assert not re.search(r"Target|Verdict|\bmet\b|missed", page.read_text())
    assert len(ElementTree.parse(tmp_path / "performance.svg").findall(".//{*}polyline")) == 4


def test_a_comparison_shows_medians_ratio_and_spread():
    shown = report.cells(Comparison(ROWS["latency: send 8 B"], [3, 2, 1.5], [4, 5, 4], []))
    assert [shown[name] for name in report.COMPARISON_COLUMNS] \
        == ["send 8 B", "2 us", "-25% +50%", "4 us", "+0% +25%", "2.00x", ""]


def test_two_builds_take_turns_without_the_peer(tree, tmp_path):
    other = Tree(tree.build, tmp_path, tree.prefix)
    turns = []

    class Turn(Probe):
        def measure(self, trial):
            turns.append(trial.lab.tree)
            return {"us": len(turns)}

    class Peer(Probe):
        def measure(self, trial):
            pytest.fail("the peer was measured")

    bed = Bed(lambda lab: "no link")
    row = Row("turns", Figure(Turn(bed=bed), "us"), "a peer", Figure(Peer(bed=bed), "us"))
    [comparison] = Session(tree, 3, 1, "", {}).compare([row], other)
    assert turns == [tree, other, other, tree, tree, other]
    assert (comparison.ours, comparison.theirs) == ([1, 4, 5], [2, 3, 6])


def test_between_two_hosts(lab, tree):
    argv = [PYTHON, "-m", "bench", "--build", tree.build, "--quick", "--seconds", "0.005",
            "--only", "^bandwidth: write 64", "--address", "192.0.2.1",
            "--verbs-check", tree.program("verbs-check")]
    for role, host in zip(("server", "client"), wired_hosts(lab)):
        daemon = host.daemon('[[device]]\ninterface = "wire"', root=True)
        argv += [f"--{role}", shlex.join([*host.entrance, "sh", "-c"]), f"--{role}-wrapper",
                 f"{tree.prefix}/bin/uroce run --socket {daemon.socket} --"]
    done = subprocess.run(argv, env={**os.environ, "PYTHONPATH": str(CHECKOUT / "dts")},
                          capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^write 64 KiB +\S+ Gb/s +TCP +\S+ Gb/s .* checked ", done.stdout, re.M)
    assert daemon.status()["devices"][0]["counters"]["sent_bytes"] > 65536 * 128
