"""`uroce run` sizes its daemon by the CPUs that it has. Here it is told of 64, and has a quota."""

import json
import os
from pathlib import Path

import pytest

from framework.lab import Unavailable
from framework.runner import start_pair, wait_pair


def set_quota(host, cpus):
    """Puts plain files where the kernel lists the cgroup mounts, on this host alone."""
    mounts = map(str.split, Path(f"/proc/{host.pid}/mounts").read_text().splitlines())
    folders = [folder for _, folder, kind, *_ in mounts
               if kind in ("cgroup", "cgroup2") and folder.startswith("/sys/fs/cgroup")]
    if not folders:
        raise Unavailable("no cgroup is mounted")
    host.run(["sh", "-ec", f"""mount -t tmpfs mock /sys/fs/cgroup
        for folder; do
            mkdir -p "$folder"; cd "$folder"; echo {cpus}000 1000 >cpu.max
            echo {cpus}000 >cpu.cfs_quota_us; echo 1000 >cpu.cfs_period_us
        done""", "sh", *folders], root=True)


@pytest.fixture
def large_machine(tree):
    return {"LD_PRELOAD": tree.program("many-cpus.so")}


def start_default_daemon(host, env):
    host.start(["uroce", "run", "--", "sh", "-c", "echo ready; exec cat"], env=env,
               stdin=True).expect("^ready")
    return host.uroce()


@pytest.mark.parametrize("quota, workers", [(7, 1), (8, 2), (12, 3), (100, 4)])
def test_every_worker_floats_and_carries_traffic(host, tree, large_machine, quota, workers):
    tree.program("verbs-check")
    set_quota(host, quota)
    uroce = start_default_daemon(host, large_machine)
    status = uroce.status()
    assert status["workers"] == workers
    # The main thread is the first lcore. DPDK names the others, differently in each version.
    lcores = [int(task.name) for task in Path(f"/proc/{status['pid']}/task").iterdir()
              if task.name == str(status["pid"])
              or (task / "comm").read_text().startswith(("rte-worker", "dpdk-worker", "lcore-"))]
    assert len(lcores) >= workers
    assert all(os.sched_getaffinity(lcore) >= os.sched_getaffinity(0) for lcore in lcores)

    command = "verbs-check -n 0 -q 8 -t 4 --ack-timeout 18 -g 1"
    server, client = start_pair(uroce, command, uroce, f"{command} 127.0.0.1")
    client.expect("^running")
    assert {qp["worker"] for qp in uroce.status()["devices"][0]["qps"]
            if qp["pid"] == client.pid and qp["sent_pkts"]} == set(range(workers))
    client.stop()
    wait_pair(server, client)


@pytest.mark.parametrize("port", ["", 'port = "net_null{},no-rx=1"'], ids=["switch", "dpdk-ports"])
def test_the_most_workers_and_devices_have_memory_enough(host, lab, large_machine, port):
    set_quota(host, 100)
    config = lab.write("many.toml", "".join(f"[[device]]\n{port.format(n)}\n" for n in range(16)))
    output = host.run(["uroce", "run", "--config", config, "--", "uroce", "status", "--json"],
                      env=large_machine).stdout
    status = json.loads(output)
    assert (status["workers"], len(status["devices"])) == (4, 16)


def test_the_doctor_counts_the_quota(host, large_machine):
    set_quota(host, 3)
    assert "3 usable" in host.run("uroce doctor", env=large_machine, check=False).stdout
