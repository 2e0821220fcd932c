"""Results as text, and as the generated part of docs/performance.md."""

import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Optional

from .plot import plot
from .session import Result, Session

BEGIN = "<!-- devtools/bench --write-docs replaces everything from here -->"
END = "<!-- to here -->"

HEADINGS = ("Case", "uroce", "Against", "Peer", "Ratio", "Target", "Verdict", "Bytes")
_WIDTHS = (44, 16, 18, 12, 7, 8, 8, 0)


def _amount(value: Optional[float], unit: str) -> str:
    if value is None:
        return ""
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def cells(result: Result) -> tuple[str, ...]:
    row = result.row
    target = "" if row.target is None else f"{row.target:g}x" if row.peer else f"< {row.target:g}"
    return (row.case, _amount(result.ours, row.unit), row.against, _amount(result.peer, row.unit),
            f"{result.ratio:.2f}x" if result.ratio else "", target, result.verdict,
            "checked" if result.verified else "")


def text_line(fields: tuple[str, ...]) -> str:
    return " ".join(text.ljust(width) for text, width in zip(fields, _WIDTHS)).rstrip()


def hardware() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    virtual = re.search(r"^flags.* hypervisor\b", Path("/proc/cpuinfo").read_text(), re.M)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    dpdk = subprocess.check_output(["pkg-config", "--modversion", "libdpdk"], text=True).strip()
    return (f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
            f"{' in a virtual machine' if virtual else ''}, {memory:.0f} GiB, "
            f"Linux {platform.release().split('-')[0]}, DPDK {dpdk}")


def write_docs(page: Path, groups: dict[str, list[Result]], session: Session) -> None:
    """Keeps the text around the markers, and adds them to a page that has none."""
    image = page.with_suffix(".svg")
    image.write_text(plot({result.row: result for group in groups.values() for result in group}))
    lines = [f"Hardware: {hardware()}. No physical NIC was measured.",
             f"Each figure is the median of {session.rounds} samples.", "",
             f"![Bandwidth and latency against message size]({image.name})", ""]
    table = [HEADINGS, ("---",) * len(HEADINGS)]
    for name, results in groups.items():
        table += [(f"**{name}**",) + ("",) * (len(HEADINGS) - 1), *map(cells, results)]
    lines += [f"| {' | '.join(fields)} |" for fields in table]
    before, _, rest = (page.read_text() if page.exists() else "# Performance\n\n").partition(BEGIN)
    after = rest.partition(END)[2] or "\n"
    page.write_text(before + "\n".join([BEGIN, "", *lines, "", END]) + after)
