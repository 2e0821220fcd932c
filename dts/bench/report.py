"""Results as text, and as the generated part of docs/performance.md."""

import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Mapping, Optional, Union

from .plot import plot
from .session import Comparison, Result, Session

BEGIN = "<!-- devtools/bench --write-docs replaces everything from here -->"
END = "<!-- to here -->"

# Each heading, with the width of its column on a terminal.
RESULT_COLUMNS = {"Case": 44, "uroce": 16, "Against": 18, "Peer": 12, "Ratio": 7, "Bytes": 8,
                  "Target": 8, "Verdict": 0}
COMPARISON_COLUMNS = {"Case": 44, "This build": 16, "Spread": 11, "The other": 16,
                      "Its spread": 11, "Ratio": 7, "Verdict": 0}
_DOCS_HEADINGS = [name for name in RESULT_COLUMNS if name not in ("Target", "Verdict")]

Cells = Mapping[str, str]


def _amount(value: Optional[float], unit: str) -> str:
    if value is None:
        return ""
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def _times(ratio: Optional[float]) -> str:
    return f"{ratio:.2f}x" if ratio else ""


def _spread(samples: list[float], median: Optional[float]) -> str:
    """How far the lowest and the highest sample lie from the median."""
    return f"{min(samples) / median - 1:+.0%} {max(samples) / median - 1:+.0%}" if median else ""


def cells(result: Union[Result, Comparison]) -> Cells:
    row = result.row
    common = {"Case": row.case, "Ratio": _times(result.ratio), "Verdict": result.verdict}
    if isinstance(result, Comparison):
        ours, theirs = result.medians
        return common | {
            "This build": _amount(ours, row.unit), "Spread": _spread(result.ours, ours),
            "The other": _amount(theirs, row.unit), "Its spread": _spread(result.theirs, theirs)}
    target = "" if row.target is None else f"{row.target:g}x" if row.peer else f"< {row.target:g}"
    return common | {"uroce": _amount(result.ours, row.unit), "Against": row.against,
                     "Peer": _amount(result.peer, row.unit), "Target": target,
                     "Bytes": "checked" if result.verified else ""}


def text_line(columns: Mapping[str, int], fields: Optional[Cells] = None) -> str:
    """Without `fields`, the headings."""
    return " ".join((fields[name] if fields else name).ljust(width)
                    for name, width in columns.items()).rstrip()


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
    table = [_DOCS_HEADINGS, ["---"] * len(_DOCS_HEADINGS)]
    for name, results in groups.items():
        table.append([f"**{name}**"] + [""] * (len(_DOCS_HEADINGS) - 1))
        table += [[cells(result)[heading] for heading in _DOCS_HEADINGS] for result in results]
    lines += [f"| {' | '.join(fields)} |" for fields in table]
    before, _, rest = (page.read_text() if page.exists() else "# Performance\n\n").partition(BEGIN)
    after = rest.partition(END)[2] or "\n"
    page.write_text(before + "\n".join([BEGIN, "", *lines, "", END]) + after)
