"""The commands that the manual tells its readers to type."""

import re
import textwrap

from .tree import CHECKOUT


def _section(page: str, heading: str) -> str:
    """The text under one heading of a Markdown page, up to the next heading of any level."""
    text = (CHECKOUT / page).read_text(encoding="utf-8")
    return "\n" + re.split(r"\n##+ ", text.split(f"## {heading}\n")[1])[0]


def blocks(page: str, heading: str) -> list[str]:
    """The indented blocks under one heading."""
    found = re.findall(r"(?<=\n\n)(?: {4}.*\n)+", _section(page, heading))
    return [textwrap.dedent(block) for block in found]


def table_keys(page: str, heading: str) -> list[str]:
    """The names in the first column of the tables under one heading."""
    return re.findall(r"^\| `(\w+)` \|", _section(page, heading), re.M)


def workflow_steps() -> list[str]:
    """The scripts of the example CI job."""
    text = (CHECKOUT / "examples/github-workflow.yml").read_text(encoding="utf-8")
    return [textwrap.dedent(script) for script in re.findall(r"run: \|\n((?: {10}.*\n)+)", text)]
