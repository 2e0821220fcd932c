"""Usage: document_commands.py FOLDER PROGRAM...

Turns each program's --help, and that of its subcommands, into FOLDER/PROGRAM.1, and all of them
into FOLDER/commands.md.
"""

import re
import subprocess
import sys
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from typing import Iterator

Row = tuple[str, str]

_TITLES = {"Arguments": "Argument", "Options": "Option", "Required options": "Required option",
           "Commands": "Command", "Environment": "Variable"}
_PREAMBLE = """# Commands

<!-- Made from --help by the build. To update: cp build/packaging/commands.md docs/ -->

`--help` and the man pages say the same. A subcommand that lists no exit statuses has `uroce`'s.
"""


@dataclass
class Command:
    name: str
    summary: str
    usage: str
    paragraphs: list[str] = field(default_factory=list)
    examples: list[str] = field(default_factory=list)
    tables: dict[str, list[Row]] = field(default_factory=dict)


def ask(*argv: str) -> str:
    return subprocess.check_output(argv, text=True).strip()


def parse_help(name: str, text: str) -> Command:
    head, *blocks = re.split(r"\n\n+", text)
    summary, usage = head.split("\nUsage: ")
    command = Command(name, " ".join(summary.split()).removesuffix("."), usage)
    for block in blocks:
        title, is_table, body = block.partition(":\n  ")
        if not is_table:
            command.paragraphs.append(" ".join(block.split()))
            continue
        # A row starts two spaces in. Its description may start or go on in a deeper line.
        rows = [row.strip() for row in re.split(r"\n(?=  \S)", body)]
        if title.startswith("Example"):
            command.examples = rows
            continue
        cells = (re.split(r"\s{2,}", row) for row in rows)
        command.tables[title] = [(term, " ".join(words))
                                 for term, *words in cells if term != "-h,--help"]
    return command


def walk(program: Path, *words: str) -> Iterator[Command]:
    command = parse_help(" ".join([program.name, *words]), ask(str(program), *words, "--help"))
    yield command
    for word, _ in command.tables.get("Commands", []):
        yield from walk(program, *words, word)


def read_program(program: Path) -> list[Command]:
    """The program and each subcommand that does something, less what only repeats the program."""
    top, *below = walk(program)
    below = [command for command in below if "Commands" not in command.tables]
    top.tables["Commands"] = [(command.name, command.summary) for command in below]
    for command in below:
        command.tables = {title: rows for title, rows in command.tables.items()
                          if rows != top.tables.get(title)}
    return [top, *below]


def markdown(command: Command) -> Iterator[str]:
    yield f"\n## {command.name}\n\n{command.summary}.\n\n    {command.usage}"
    yield from ("\n" + textwrap.fill(text, 100, break_on_hyphens=False)
                for text in command.paragraphs)
    for title, rows in command.tables.items():
        if rows:
            yield f"\n| {_TITLES.get(title, title)} | Meaning |\n|---|---|"
        for term, meaning in rows:
            cells = [cell.replace("|", r"\|") for cell in (term, meaning)]
            yield "| `{}` | {} |".format(*cells)
    yield "\nExample:\n"
    yield from (f"    {example}" for example in command.examples)


def roff(text: str) -> str:
    text = text.replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")
    return r"\&" + re.sub(r"`(.*?)`", r"\\fB\1\\fR", text)


def man_body(command: Command, heading: str) -> Iterator[str]:
    """`heading` is the format of a part's title."""
    yield from (f".PP\n{roff(text)}" for text in command.paragraphs)
    for title, rows in command.tables.items():
        if rows:
            yield heading.format(title.upper())
        for term, meaning in rows:
            yield f".TP\n\\fB{roff(term)}\\fR\n{roff(meaning)}"
    yield from (heading.format("EXAMPLE"), ".IP", ".EX", *map(roff, command.examples), ".EE")


def man_page(commands: list[Command], version: str, others: list[str]) -> Iterator[str]:
    top, *below = commands
    yield f'.TH {top.name.upper()} 1 "" "{version}"\n.ad l\n.nh'
    yield f".SH NAME\n{top.name} \\- {top.summary}\n.SH SYNOPSIS\n{roff(top.usage)}"
    yield ".SH DESCRIPTION"
    yield from man_body(top, ".SH {}")
    for command in below:
        yield f".SH {command.name.upper()}\n\\fB{roff(command.usage)}\\fR"
        yield f".PP\n{roff(command.summary)}."
        yield from man_body(command, ".PP\n.I {}")
    yield ".SH SEE ALSO"
    yield from (f".BR {other} (1)," for other in others)
    yield "and the manual in\n.IR share/doc/uroce ."


def main(folder: str, *paths: str) -> None:
    programs = [Path(path).absolute() for path in paths]
    reference = [_PREAMBLE.rstrip()]
    for program in programs:
        commands = read_program(program)
        others = [other.name for other in programs if other != program]
        page = man_page(commands, ask(str(program), "--version"), others)
        Path(folder, f"{program.name}.1").write_text("\n".join(page) + "\n")
        reference += [line for command in commands for line in markdown(command)]
    Path(folder, "commands.md").write_text("\n".join(reference) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
