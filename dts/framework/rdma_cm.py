"""Running a server and a client that meet through the RDMA connection manager."""

from .process import Command, Process
from .runner import Runner, start_pair, wait_pair
from .uroce import Uroce


def listens(runner: Runner) -> bool:
    """Whether any id listens on that daemon, or in that kernel."""
    if isinstance(runner, Uroce):
        return bool(runner.status()["connection_manager"]["listeners"])
    return "state LISTEN" in runner.run("rdma resource show cm_id").stdout


def run_cm_pair(server: Runner, server_command: Command, client: Runner,
                client_command: Command) -> tuple[Process, Process]:
    """Both must succeed."""
    pair = start_pair(server, server_command, client, client_command, lambda: listens(server))
    wait_pair(*pair)
    return pair


def wildcard_for(address: str) -> str:
    return "::" if ":" in address else "0.0.0.0"


def wait_rping(server: Process, client: Process, rounds: int) -> None:
    """The client must have -v. rping exits with 0 after most failures."""
    wait_pair(server, client)
    assert client.stdout.count("ping data: rdma-ping-") == rounds, client.report()
    assert "mismatch" not in client.stderr, client.report()


def run_rping(server: Runner, client: Runner, address: str, options: str = "") -> None:
    """Ten rounds of SEND, READ and WRITE, whose data the client checks."""
    common = f"-C 10 -S 5000 -V {options}"
    pair = start_pair(server, f"rping -s -a {wildcard_for(address)} {common}",
                      client, f"rping -c -a {address} -v {common}", lambda: listens(server))
    wait_rping(*pair, rounds=10)


def run_example(program: str, server: Runner, client: Runner, address: str) -> None:
    """ucmatose or udaddy, with any options."""
    pair = run_cm_pair(server, f"{program} -b {wildcard_for(address)}",
                       client, f"{program} -s {address}")
    for process in pair:
        assert "data transfers complete" in process.stdout, process.report()
