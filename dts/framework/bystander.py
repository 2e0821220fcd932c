"""A pair of programs that verify their data while something else goes wrong on their daemon."""

import contextlib
import os
import signal
from typing import Iterator

from .host import Host
from .process import TIMEOUT, Argument, Command, LocalProcess, words
from .runner import start_pair, wait_pair
from .uroce import Daemon

# Far from the ports of other pairs. The patience is for an overloaded machine.
_PORT = 19000
_COMMAND = f"verbs-check -n 0 -e -q 2 -t 8 -p {_PORT} --ack-timeout 18 --timeout 300"
# Some culprits give hundreds of thousands of commands.
_PATIENCE = 5 * TIMEOUT

# The scale cases and the kills run at their full size.
FULL_SCALE = os.environ.get("DTS_FULL_SCALE") == "1"


class Bystander:
    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        self.pair = start_pair(daemon, _COMMAND, daemon, f"{_COMMAND} 127.0.0.1", ready=_PORT)
        self.pair[1].expect("^running")

    def require_progress(self) -> None:
        """Waits until the pair has run several more rounds."""
        def received() -> int:
            return sum(qp["rcvd_pkts"] for qp in self.daemon.device()["qps"]
                       if qp["pid"] == self.pair[0].pid)
        goal = received() + 500
        self.pair[0].wait_for(lambda: received() > goal, "the bystanders to go on")

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self.pair[1].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.pair[1].send_signal(signal.SIGCONT)

    def finish(self) -> None:
        """Both ends verify one more whole round."""
        self.pair[1].send_signal(signal.SIGTERM)
        wait_pair(*self.pair)


class Culprit:
    """One case of dts/programs/trust_check. `launcher` goes before `uroce run OPTIONS`."""

    def __init__(self, host: Host, daemon: Daemon, *case: Argument, launcher: Command = (),
                 options: Command = ()) -> None:
        program = host.lab.tree.program("trust-check")
        command = ["uroce", "run", *words(options), "--", str(program)]
        self.process: LocalProcess = host.start([*words(launcher), *command, *case],
                                                env=daemon.env, root=daemon.root, stdin=True)
        self._holds = 0

    def reach_hold(self) -> "Culprit":
        """Lets it run to the next point at which it waits for the test."""
        if self._holds:
            self.process.write("\n")
        self._holds += 1
        self.process.wait_for(lambda: self.process.stdout.count("holding\n") == self._holds,
                              "the culprit to hold", _PATIENCE)
        return self

    def finish(self) -> LocalProcess:
        """Lets it run to its end, and requires that its own checks pass."""
        self.process.close_stdin()
        self.process.wait(_PATIENCE)
        return self.process


class Scene:
    """A daemon with a bystander pair on its first device."""

    def __init__(self, host: Host, daemon: Daemon) -> None:
        host.lab.tree.program("verbs-check")
        self.host = host
        self.daemon = daemon
        self.bystander = Bystander(daemon)

    def culprit(self, *case: Argument, launcher: Command = (), options: Command = ()) -> Culprit:
        return Culprit(self.host, self.daemon, *case, launcher=launcher, options=options)

    def require_newcomer(self) -> None:
        """The pair goes on, and a new client is served too."""
        self.bystander.require_progress()
        self.culprit("write").finish()

    def require_explanation(self, text: str) -> None:
        told = [entry["text"] for entry in self.daemon.status()["explanations"]]
        assert any(text in line for line in told), told

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.daemon.process.pid}/fd"))
