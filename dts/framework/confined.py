"""A host as a strict container has it, where seccomp forbids some system calls."""

from .host import Host
from .machine import Machine
from .process import Command, Process, words
from .runner import Environment

# Each names an option of deny-calls.
FORBIDDEN = ("userfaultfd", "process-vm")


class Confined(Machine):
    """Every command is confined: daemons and programs alike."""

    def __init__(self, host: Host, *forbidden: str) -> None:
        super().__init__(host.lab)
        self.host = host
        self._launcher = [str(host.lab.tree.program("deny-calls")),
                          *(f"--{name}" for name in forbidden)] if forbidden else []

    def start(self, command: Command, *, env: Environment = None, root: bool = False) -> Process:
        return self.host.start(self._launcher + words(command), env=env, root=root)

    def tcp_table(self) -> str:
        return self.host.tcp_table()
