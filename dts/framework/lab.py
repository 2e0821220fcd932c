"""Everything that one test makes: a directory, hosts and processes, all gone when it closes."""

import os
import shutil
from pathlib import Path

from .host import Host
from .tree import Tree
from .workspace import SYSTEM_PATH, Workspace

# What devtools/install-packages fetches without installing it.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "uroce"


class Unavailable(Exception):
    """The machine lacks something. A test that raises this is skipped, with the reason."""


def require(*programs: str) -> None:
    for program in programs:
        if not shutil.which(program, path=SYSTEM_PATH):
            raise Unavailable(f"{program} is not installed")


def newer_rdma_core(workspace: Workspace) -> Path:
    """Copies conda-forge's rdma-core to where an ordinary user can read it. Returns the prefix."""
    if not (CACHE / "rdma-core/lib/libibverbs.so.1").exists():
        raise Unavailable("conda-forge's rdma-core is missing: install micromamba, then run "
                          "devtools/install-packages test")
    prefix = workspace.directory / "rdma-core"
    for name in "bin", "lib":
        shutil.copytree(CACHE / "rdma-core" / name, prefix / name, symlinks=True)
    return prefix


class Lab(Workspace):
    def __init__(self, tree: Tree) -> None:
        super().__init__(tree)
        self._hosts: list[Host] = []

    def host(self) -> Host:
        host = Host(self)
        self.resources.callback(host.kill_all)
        self._hosts.append(host)
        return host

    def close(self) -> None:
        with self.resources:
            if self.tree.sanitized:
                self._require_no_sanitizer_report()

    def _require_no_sanitizer_report(self) -> None:
        # A daemon reports its leaks only if it ends in good order.
        for host in self._hosts:
            host.stop_daemons()
        reports = self.sanitizer_reports()
        assert not reports, "\n".join(reports)
