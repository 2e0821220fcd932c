"""What every place that runs commands has in common: a host, a guest, or `uroce run` on either."""

from abc import ABC, abstractmethod
from typing import Callable, Mapping, Optional, Union

from .process import TIMEOUT, Command, Process, words

Environment = Optional[Mapping[str, str]]

# Where perftest, the ibv_*_pingpong programs and verbs-check exchange their addresses.
EXCHANGE_PORT = 18515


class Runner(ABC):
    @abstractmethod
    def start(self, command: Command, *, env: Environment = None, root: bool = False) -> Process:
        """Starts a command in the background. It is killed when its lab closes."""

    @abstractmethod
    def tcp_table(self) -> str:
        """The text of /proc/net/tcp and tcp6."""

    def run(self, command: Command, *, env: Environment = None, root: bool = False,
            check: bool = True, timeout: float = TIMEOUT) -> Process:
        """Runs a command to its end and, with `check`, requires exit status 0."""
        return self.start(command, env=env, root=root).wait(timeout, check)

    def listens_on(self, port: int) -> bool:
        """Looks without connecting, because most test servers accept only once."""
        rows = (line.split() for line in self.tcp_table().splitlines())
        return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


Ready = Union[int, Callable[[], object]]


def start_pair(server: Runner, server_command: Command, client: Runner, client_command: Command,
               ready: Ready = EXCHANGE_PORT) -> tuple[Process, Process]:
    """Starts the server, then the client once `ready`, a TCP port or a predicate, allows."""
    serving = server.start(server_command)
    serving.wait_for(lambda: server.listens_on(ready) if isinstance(ready, int) else ready(),
                     "the server to listen")
    return serving, client.start(client_command)


def wait_pair(server: Process, client: Process, timeout: float = TIMEOUT) -> None:
    """Requires both to succeed, and reports a failure without waiting for the other."""
    client.wait_for(lambda: not client.running or server.returncode, "the pair to end", timeout)
    for process in (server, client) if server.returncode else (client, server):
        process.wait(timeout)


def run_pair(server: Runner, client: Runner, command: Command, address: str = "127.0.0.1", *,
             server_args: Command = (), client_args: Command = (), ready: Ready = EXCHANGE_PORT,
             timeout: float = TIMEOUT) -> tuple[Process, Process]:
    """Runs `command` as a server and `command address` as its client. Both must succeed."""
    pair = start_pair(server, words(command) + words(server_args),
                      client, words(command) + words(client_args) + [address], ready)
    wait_pair(*pair, timeout)
    return pair
