"""A test's directory and the processes that it starts. A Lab adds hosts to these."""

import contextlib
import itertools
import os
import shutil
import tempfile
from pathlib import Path
from typing import Sequence

from .process import LocalProcess, Process
from .runner import Environment
from .tree import Tree

PYTHON = "/usr/bin/python3"
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

_NOBODY = 65534
_REPORT = "sanitizer"


class Workspace:
    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.resources = contextlib.ExitStack()
        self.processes: list[Process] = []
        self._numbers = itertools.count()
        self.directory = Path(self.resources.enter_context(
            tempfile.TemporaryDirectory(prefix="dts-", dir="/tmp")))
        self.logs = self.directory / "logs"
        self.logs.mkdir()
        self.directory.chmod(0o1777)
        self.environment = {"PATH": f"{tree.prefix}/bin:{tree.programs}:{SYSTEM_PATH}",
                            "LANG": "C", "HOME": str(self.directory),
                            "TMPDIR": str(self.directory), "XDG_RUNTIME_DIR": str(self.directory)}
        if tree.sanitized:
            self.environment |= {f"{name}SAN_OPTIONS": f"log_path={self.directory}/{_REPORT}"
                                 for name in ("A", "UB", "T")}
            # So that a test may preload a library that leaves the allocator alone.
            self.environment["ASAN_OPTIONS"] += ":verify_asan_link_order=0"
            suppressions = shutil.copy(Path(__file__).with_name("tsan.supp"), self.directory)
            self.environment["TSAN_OPTIONS"] += f":suppressions={suppressions}"

        # Launchers: `as_root` leads from the test to root, and `root_to_user` on to a user.
        self.as_root: list[str] = []
        self.root_to_user = ["setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}",
                             "--clear-groups"]
        if os.geteuid() != 0:
            # Two nested user namespaces would part the programs of one host from each other.
            owner = self.hold(["unshare", "--map-current-user", "--keep-caps"])
            self.as_root = [PYTHON, "-IS", str(Path(__file__).with_name("join_as_owner.py")),
                            str(owner)]
            self.root_to_user = ["setpriv", "--inh-caps=-all", "--ambient-caps=-all"]

    def unique(self, name: str) -> str:
        return f"{next(self._numbers)}-{name}"

    def write(self, name: str, text: str) -> Path:
        path = self.directory / name
        path.write_text(text)
        return path

    def copy(self, source: Path) -> Path:
        """Puts a file where an ordinary user can read it."""
        return Path(shutil.copy(source, self.directory / self.unique(source.name)))

    def spawn(self, launcher: list[str], argv: list[str], env: Environment = None,
              pass_fds: Sequence[int] = ()) -> LocalProcess:
        # The variables are set last, so that one such as LD_PRELOAD spares the launchers.
        variables = [f"{name}={value}" for name, value in (env or {}).items()]
        # A shell that runs the tests in the background makes them ignore SIGINT.
        launcher = launcher + ["env", "--default-signal", f"--chdir={self.directory}", *variables]
        process = LocalProcess(argv, self.logs / self.unique("log"), launcher, self.environment,
                               pass_fds)
        self.processes.append(process)
        self.resources.callback(process.end)
        return process

    def hold(self, launcher: list[str], set_up: str = "") -> int:
        """Keeps the namespaces that `launcher` makes alive, and returns a process in them."""
        holder = self.spawn(launcher, ["sh", "-ec", f"{set_up}\necho ready; exec cat"])
        holder.expect("^ready")
        self.processes.remove(holder)
        return holder.pid

    def report(self) -> str:
        """The output of what still runs, and of the last commands."""
        recent = self.processes[-8:]
        return "\n".join(process.report() for process in self.processes
                         if process.running or process in recent)

    def sanitizer_reports(self) -> list[str]:
        reports = [path.read_text() for path in self.directory.glob(f"{_REPORT}.*")]
        # Beside ASan, GCC's UBSan ignores log_path.
        return reports + [process.report() for process in self.processes
                          if "runtime error: " in process.stderr]
