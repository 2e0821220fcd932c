"""Drives dts/programs/address_probe.cpp."""

import os
from typing import Callable, Union

from .host import Host
from .uroce import Daemon

Value = Union[int, str]


class Probe:
    """`probe.create_ah(gid=1, to="192.0.2.2")` runs that command. A failure is an OSError."""

    def __init__(self, host: Host, daemon: Daemon, while_waiting: Callable[[], None]) -> None:
        program = host.lab.tree.program("address-probe")
        self._process = host.start(["uroce", "run", "--", program], env=daemon.env,
                                   root=daemon.root, stdin=True)
        self._while_waiting = while_waiting
        self._asked = 0

    def __getattr__(self, command: str) -> Callable[..., dict[str, Value]]:
        return lambda **arguments: self._call(command, arguments)

    def _call(self, command: str, arguments: dict[str, Value]) -> dict[str, Value]:
        line = " ".join([command, *(f"{key}={value}" for key, value in arguments.items())])
        self._process.write(line + "\n")
        self._asked += 1

        def answered() -> bool:
            self._while_waiting()
            return self._process.stdout.count("\n") == self._asked

        self._process.wait_for(answered, f"an answer to `{line}`")
        pairs = (word.split("=") for word in self._process.stdout.splitlines()[-1].split())
        answer: dict[str, Value] = {key: int(v) if v.isdigit() else v for key, v in pairs}
        if code := int(answer.get("errno", 0)):
            raise OSError(code, f"{line}: {os.strerror(code)}")
        return answer
