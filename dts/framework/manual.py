"""The commands that the manual tells its readers to type."""

import re
import textwrap

from .tree import CHECKOUT


def blocks(page: str, heading: str) -> list[str]:
    """The indented blocks under one heading of a Markdown page."""
    text = (CHECKOUT / page).read_text(encoding="utf-8")
    section = "\n" + text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [textwrap.dedent(block) for block in re.findall(r"(?<=\n\n)(?: {4}.*\n)+", section)]


def workflow_steps() -> list[str]:
    """The scripts of the example CI job."""
    text = (CHECKOUT / "examples/github-workflow.yml").read_text(encoding="utf-8")
    return [textwrap.dedent(script) for script in re.findall(r"run: \|\n((?: {10}.*\n)+)", text)]
