"""A place with a network stack of its own: a namespace or a guest."""

from pathlib import Path
from typing import Optional

from .process import Argument, Command, Process, words
from .runner import Environment, Runner
from .uroce import Daemon, Uroce, small_eal
from .workspace import Workspace


class Machine(Runner):
    def __init__(self, lab: Workspace) -> None:
        self.lab = lab

    def ip(self, command: Command) -> Process:
        return self.run(["ip", *words(command)], root=True)

    def configure(self, interface: str, *addresses: str, mtu: Optional[int] = None) -> None:
        """Brings an interface up with these addresses, each as ADDRESS/PREFIX."""
        self.ip(["link", "set", "dev", interface, "up", *(["mtu", str(mtu)] if mtu else [])])
        for address in addresses:
            self.ip(["address", "add", address, "dev", interface])

    def uroce(self, *options: Argument, root: bool = False) -> Uroce:
        """Runs commands under `uroce run OPTIONS`: with none, on the default daemon."""
        return Uroce(self, options, root=root)

    def daemon(self, config: str = "", *, eal: Command = (), lcores: int = 1,
               base_eal: Optional[Command] = None, program: Argument = "dpdk-uroce",
               options: Command = (), env: Environment = None, root: bool = False,
               launcher: Command = ()) -> Daemon:
        """Starts a daemon from TOML text. `eal` adds to small_eal(), and `base_eal` replaces it."""
        socket = self.socket_path()
        arguments = words(small_eal(lcores) if base_eal is None else base_eal) + words(eal)
        arguments += ["--", "--socket", socket, *words(options)]
        if config:
            arguments += ["--config", str(self.lab.write(self.lab.unique("uroce.toml"), config))]
        process = self.start([*words(launcher), program, *arguments], env=env, root=root)
        return Daemon(self, process, Path(socket), root)

    def socket_path(self) -> str:
        return str(self.lab.directory / self.lab.unique("uroce.sock"))
