"""What every way of installing must give."""

from .rdma_cm import run_rping
from .runner import Runner, run_pair
from .uroce import Uroce


def check_installation(machine: Runner, path: str) -> None:
    """With this PATH, an ordinary user runs stock programs, and others keep their libibverbs."""
    uroce = Uroce(machine, env={"PATH": path}).hold()
    assert uroce.run("id -u").stdout != "0\n"
    run_rping(uroce, uroce, "127.0.0.1")
    _, client = run_pair(uroce, uroce, "ib_write_bw -F -n 20")
    assert " 65536      20 " in client.stdout, client.report()
    assert "uroce" not in machine.run("ldd /usr/bin/ib_write_bw").stdout
    assert "FAIL" not in uroce.control("doctor").stdout
