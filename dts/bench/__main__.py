"""Measures uroce and its peers in one run. It fails if a row fails to run, not if one is slow."""

import argparse
import contextlib
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Callable, Iterator, Mapping, TypeVar

from framework.lab import Lab
from framework.tree import CHECKOUT, Tree

from . import beds, report
from .session import Comparison, Result, Session
from .table import GROUPS, Row

_ROLES = ("server", "client")
Outcome = TypeVar("Outcome", Result, Comparison)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("devtools/bench", description=__doc__)
    parser.add_argument("--only", default="", metavar="PATTERN",
                        help="the rows whose 'GROUP: CASE' matches this regular expression")
    parser.add_argument("--list", action="store_true", help="name the rows, and measure nothing")
    parser.add_argument("--quick", action="store_true", help="one short sample of each figure")
    parser.add_argument("--rounds", type=int, default=3, help="samples of each figure (3)")
    parser.add_argument("--seconds", type=float, default=0.3, help="a sample's rough length (0.3)")
    parser.add_argument("--write-docs", nargs="?", type=Path, metavar="PAGE",
                        const=CHECKOUT / "docs/performance.md",
                        help="rewrite the table and the plot of docs/performance.md")
    parser.add_argument("--build", type=Path, default=CHECKOUT / "build",
                        help="a Meson build directory, set up with -Dtests=true")
    parser.add_argument("--against", type=Path, metavar="BUILD",
                        help="compare with another such build of uroce, in place of the peers")
    hosts = parser.add_argument_group("between two hosts, with any RoCE device at either end")
    hosts.add_argument("--address", help="the server's IP address; turns this mode on")
    hosts.add_argument("--verbs-check", default="verbs-check", metavar="PATH",
                       help="where both hosts have dts/programs/verbs-check (on the PATH)")
    for role in _ROLES:
        hosts.add_argument(f"--{role}", default="sh -c", metavar="SHELL",
                           help="runs one command line there, such as 'ssh HOST' (this host)")
        hosts.add_argument(f"--{role}-wrapper", default="", metavar="COMMAND",
                           help="goes before RDMA programs, such as 'uroce run --socket PATH --'")
        hosts.add_argument(f"--{role}-device", metavar="NAME", help="RDMA device (the first)")
        hosts.add_argument(f"--{role}-gid", type=int, default=1, metavar="N", help="GID index (1)")
    options = parser.parse_args()
    try:
        re.compile(options.only)
    except re.error as error:
        parser.error(f"--only: {error}")
    if options.quick:
        options.rounds, options.seconds = 1, min(options.seconds, 0.1)
    if options.rounds < 1 or options.seconds <= 0:
        parser.error("--rounds and --seconds must be positive")
    if options.write_docs and (options.only or options.address):
        parser.error("--write-docs needs the whole table")
    if options.against and (options.write_docs or options.address):
        parser.error("--against goes with neither --write-docs nor --address")
    if options.against and not (options.against / "dts/programs").is_dir():
        parser.error(f"--against: {options.against} is not a build folder with -Dtests=true")
    return options


def two_hosts(options: argparse.Namespace) -> beds.Bed:
    def end(lab: Lab, role: str) -> beds.End:
        shell, wrapper, gid, device = (getattr(options, role + suffix)
                                       for suffix in ("", "_wrapper", "_gid", "_device"))
        return beds.End(beds.Shell(lab, shell), beds.Shell(lab, shell, wrapper), gid, device)
    return beds.Bed(lambda lab: beds.Link(end(lab, "server"), end(lab, "client"), options.address))


def choose_rows(options: argparse.Namespace) -> dict[str, list[Row]]:
    chosen = {group.name: [row for row in group.rows
                           if re.search(options.only, f"{group.name}: {row.case}")]
              for group in GROUPS if group.portable or not options.address}
    return {name: rows for name, rows in chosen.items() if rows}


def measure(run: Callable[[list[Row]], list[Outcome]], columns: Mapping[str, int],
            chosen: dict[str, list[Row]]) -> dict[str, list[Outcome]]:
    """Prints each group as it ends. Exits after the last if any row failed."""
    print(report.hardware())
    print(report.text_line(columns))
    groups = {}
    for name, rows in chosen.items():
        print(f"-- {name}", flush=True)
        groups[name] = run(rows)
        for result in groups[name]:
            print(report.text_line(columns, report.cells(result)), flush=True)
            for error in result.errors:
                print(error, file=sys.stderr)
    verdicts = [result.verdict for results in groups.values() for result in results]
    print(", ".join(f"{verdicts.count(word)} {word}" for word in sorted(set(verdicts) - {""})))
    if "FAILED" in verdicts:
        sys.exit(1)
    return groups


@contextlib.contextmanager
def staged(build: Path) -> Iterator[Tree]:
    with tempfile.TemporaryDirectory(prefix="dts-tree-", dir="/tmp") as stage:
        os.chmod(stage, 0o755)
        tree = Tree(build, Path(stage))
        tree.program("verbs-check")
        yield tree


def main() -> None:
    options = parse_arguments()
    chosen = choose_rows(options)
    if not chosen:
        sys.exit("devtools/bench: no row matches; see --list")
    if options.list:
        print(*(f"{name}: {row.case}" for name, rows in chosen.items() for row in rows), sep="\n")
        return
    # The programs run as an ordinary user, who has to read what root writes here.
    os.umask(0o022)
    with staged(options.build) as tree:
        session = Session(tree, options.rounds, options.seconds, options.verbs_check,
                          {beds.DEFAULT: two_hosts(options)} if options.address else {})
        if options.against:
            with staged(options.against) as other:
                measure(lambda rows: session.compare(rows, other), report.COMPARISON_COLUMNS,
                        chosen)
            return
        groups = measure(session.run, report.RESULT_COLUMNS, chosen)
    if options.write_docs:
        report.write_docs(options.write_docs, groups, session)


if __name__ == "__main__":
    main()
