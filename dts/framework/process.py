"""A running command whose output goes to files."""

import os
import re
import shlex
import signal
import subprocess
import time
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Callable, Optional, Sequence, TypeVar, Union

# Only a failing test waits this long.
TIMEOUT = float(os.environ.get("DTS_TIMEOUT", 120))

Argument = Union[str, int, Path]
# A string is split into words as a shell would, and nothing in it is expanded.
Command = Union[str, Sequence[Argument]]
T = TypeVar("T")


def words(command: Command) -> list[str]:
    return shlex.split(command) if isinstance(command, str) else [str(word) for word in command]


def wait_until(probe: Callable[[], Optional[T]], what: str, timeout: float = TIMEOUT) -> T:
    """Polls until `probe` returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (result := probe()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:g} s for {what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return result


def cpu_seconds(pid: int) -> float:
    """The CPU time that a process's live threads have used."""
    return sum(int(path.read_text().split()[0])
               for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def memory_figures(pid: int) -> dict[str, int]:
    """The sizes in a process's `status` and `smaps_rollup`, in bytes."""
    text = "".join(Path(f"/proc/{pid}/{name}").read_text() for name in ("status", "smaps_rollup"))
    return {name: int(size) << 10 for name, size in re.findall(r"(\w+):\s+(\d+) kB", text)}


class Process(ABC):
    def __init__(self, argv: list[str], stem: Path) -> None:
        self.argv = argv
        self.stdout_path = stem.with_suffix(".out")
        self.stderr_path = stem.with_suffix(".err")

    @property
    @abstractmethod
    def pid(self) -> int: ...

    @property
    @abstractmethod
    def returncode(self) -> Optional[int]:
        """None while it runs."""

    @abstractmethod
    def send_signal(self, number: int) -> None: ...

    @property
    def running(self) -> bool:
        return self.returncode is None

    @property
    def stdout(self) -> str:
        return self.stdout_path.read_text(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_path.read_text(errors="replace")

    @property
    def output(self) -> str:
        return self.stdout + self.stderr

    def wait(self, timeout: float = TIMEOUT, check: bool = True) -> "Process":
        """Waits for the end and, with `check`, requires exit status 0."""
        wait_until(lambda: not self.running, f"the end of {shlex.join(self.argv)}", timeout)
        if check and self.returncode != 0:
            raise AssertionError(self.report())
        return self

    def wait_for(self, probe: Callable[[], Optional[T]], what: str, timeout: float = TIMEOUT) -> T:
        """Like wait_until, but gives up as soon as this process has ended."""
        def probe_while_running() -> Optional[T]:
            running = self.running
            result = probe()
            if not result and not running:
                raise AssertionError(f"ended before {what}\n{self.report()}")
            return result
        return wait_until(probe_while_running, what, timeout)

    def expect(self, pattern: str, timeout: float = TIMEOUT) -> re.Match[str]:
        """Waits until either stream matches. C programs may need `stdbuf -oL` for this."""
        return self.wait_for(lambda: re.search(pattern, self.output, re.MULTILINE),
                             f"output matching {pattern!r}", timeout)

    def stop(self, number: int = signal.SIGTERM) -> "Process":
        if self.running:
            self.send_signal(number)
        return self.wait(check=False)

    def report(self) -> str:
        state = "running" if self.running else f"exit status {self.returncode}"
        return f"$ {shlex.join(self.argv)}  [{state}]\n{self.stdout[-3000:]}{self.stderr[-3000:]}"


class LocalProcess(Process):
    """A child of ours. `launcher` is a chain of programs that each exec the next."""

    def __init__(self, argv: list[str], stem: Path, launcher: list[str], env: dict[str, str],
                 pass_fds: Sequence[int] = ()) -> None:
        super().__init__(argv, stem)
        with self.stdout_path.open("wb") as out, self.stderr_path.open("wb") as err:
            # So that the program can reopen them as /dev/stdout and /dev/stderr.
            os.fchmod(out.fileno(), 0o666)
            os.fchmod(err.fileno(), 0o666)
            self.popen = subprocess.Popen(launcher + argv, stdin=subprocess.PIPE, stdout=out,
                                          stderr=err, env=env, cwd="/", pass_fds=pass_fds,
                                          start_new_session=True)

    @property
    def pid(self) -> int:
        return self.popen.pid

    @property
    def returncode(self) -> Optional[int]:
        return self.popen.poll()

    def send_signal(self, number: int) -> None:
        self.popen.send_signal(number)

    def write(self, text: str) -> None:
        assert self.popen.stdin
        self.popen.stdin.write(text.encode())
        self.popen.stdin.flush()

    def close_stdin(self) -> None:
        assert self.popen.stdin
        self.popen.stdin.close()

    def end(self) -> None:
        self.close_stdin()
        self.popen.kill()
        self.popen.wait()
