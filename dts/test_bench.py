"""devtools/bench runs and reports. No figure is judged here."""

import os
import re
import shlex
import subprocess
from xml.etree import ElementTree

from bench import report
from bench.beds import wired_hosts
from bench.session import Result, Session
from bench.table import GROUPS
from framework.host import PYTHON
from framework.tree import CHECKOUT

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
    assert "| write 64 KiB | 8 Gb/s | TCP | 2 Gb/s | 4.00x | 2x | met | checked |" in lines
    assert len(ElementTree.parse(tmp_path / "performance.svg").findall(".//{*}polyline")) == 4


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
    assert re.search(r"^write 64 KiB +\S+ Gb/s +TCP +\S+ Gb/s .* checked$", done.stdout, re.M)
    assert daemon.status()["devices"][0]["counters"]["sent_bytes"] > 65536 * 128
