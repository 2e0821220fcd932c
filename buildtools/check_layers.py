"""Usage: check_layers.py STAMP DEPFILE ROOT FOLDER...

Fails if a file includes one from a folder that is listed after its own.
"""

import os
import re
import sys
from pathlib import Path
from typing import Iterator

_INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)')


def violations(root: Path, layers: list[Path], rank: int, source: Path) -> Iterator[str]:
    search_path = [source.parent, *{layer.parent for layer in layers}]
    for number, line in enumerate(source.read_text(encoding="utf-8").splitlines(), 1):
        if not (include := _INCLUDE.match(line)):
            continue
        places = (Path(os.path.normpath(folder / include[1])) for folder in search_path)
        header = next((place for place in places if place.is_file()), None)
        if header and not any(header.is_relative_to(layer) for layer in layers[:rank + 1]):
            yield (f"{source.relative_to(root)}:{number}: error: {header.relative_to(root)} is not "
                   f"below {layers[rank].relative_to(root)}; see `layers` in meson.build")


def main(stamp: str, depfile: str, top: str, *folders: str) -> int:
    root = Path(top)
    layers = [root / folder for folder in folders]
    sources = [(rank, source) for rank, layer in enumerate(layers)
               for source in sorted(layer.rglob("*")) if source.suffix in (".cpp", ".hpp", ".h")]
    found = [line for rank, source in sources for line in violations(root, layers, rank, source)]
    if found:
        print(*found, sep="\n", file=sys.stderr)
        return 1
    # A folder changes when it gains a file.
    inputs = [str(path).replace(" ", r"\ ") for path in layers + [path for _, path in sources]]
    Path(depfile).write_text(f"{stamp}: {' '.join(inputs)}\n")
    Path(stamp).touch()
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
