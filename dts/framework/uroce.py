"""Running programs under `uroce run`, and daemons of a test's own."""

import json
import os
from pathlib import Path
from typing import Any, Sequence

from .process import Argument, Command, Process, words
from .runner import Environment, Runner


def small_eal(lcores: int = 1, cpus: Sequence[int] = ()) -> list[str]:
    """EAL arguments that need no privilege and share no file. Every lcore may use all `cpus`, or
    all that this process has."""
    listed = ",".join(map(str, cpus or sorted(os.sched_getaffinity(0))))
    placement = ",".join(f"{lcore}@({listed})" for lcore in range(lcores))
    return words("--no-huge -m 256 --no-pci --no-shconf --no-telemetry --lcores") + [placement]


class Uroce(Runner):
    """Runs each command as `uroce run OPTIONS -- COMMAND`."""

    def __init__(self, machine: Runner, options: Command = (), env: Environment = None,
                 root: bool = False) -> None:
        self.machine = machine
        self.options = words(options)
        self.env = dict(env or {})
        self.root = root

    def start(self, command: Command, *, env: Environment = None, root: bool = False) -> Process:
        return self.machine.start(["uroce", "run", *self.options, "--", *words(command)],
                                  env={**self.env, **(env or {})}, root=root or self.root)

    def tcp_table(self) -> str:
        return self.machine.tcp_table()

    def using(self, *options: Argument) -> "Uroce":
        """The same daemon, with more options for `uroce run`."""
        return Uroce(self.machine, [*self.options, *options], self.env, self.root)

    def hold(self) -> "Uroce":
        """Starts a default daemon, and keeps it from ending between two commands."""
        self.start(["sh", "-c", "echo ready; exec sleep infinity"]).expect("^ready")
        return self

    def control(self, arguments: Command, check: bool = True) -> Process:
        """Runs another subcommand, such as `link down`, against the same daemon."""
        return self.machine.run(["uroce", *words(arguments)], env=self.env, root=self.root,
                                check=check)

    def status(self) -> Any:
        return json.loads(self.control("status --json").stdout)

    def totals(self, *counters: str) -> dict[str, int]:
        """Each counter, summed over the devices."""
        devices = self.status()["devices"]
        return {name: sum(device["counters"][name] for device in devices) for name in counters}


class Daemon(Uroce):
    """A dpdk-uroce that answers on `socket`. Commands given to it run on its devices."""

    def __init__(self, machine: Runner, process: Process, socket: Path, root: bool) -> None:
        super().__init__(machine, env={"UROCE_SOCKET": str(socket)}, root=root)
        self.process = process
        self.socket = socket
        process.wait_for(lambda: self.control("status", check=False).returncode == 0,
                         "the daemon to answer")

    def device(self, index: int = 0) -> Any:
        return self.status()["devices"][index]

    def wait_for_link(self, state: str = "up", index: int = 0) -> None:
        self.process.wait_for(lambda: str(self.device(index)["link"]) == state,
                              f"the link to be {state}")
