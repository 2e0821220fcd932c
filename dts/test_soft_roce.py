"""Against Linux's Soft-RoCE, in both roles."""

import pytest

from framework.soft_roce import NETWORKS
from framework.traffic import RELIABLE, WORKLOADS, exchange

pytestmark = [pytest.mark.parametrize("network", NETWORKS),
              pytest.mark.parametrize("role", ["server", "client"])]


def run(soft_roce, command, network, role):
    soft_roce.host.lab.tree.program("verbs-check")
    server, client = (soft_roce.uroce, soft_roce.rxe)[::1 if role == "server" else -1]
    exchange(command, server.runner, client.runner,
             (server.gid_index[network], client.gid_index[network]), server.address["ipv4"])


@pytest.mark.parametrize("workload", WORKLOADS)
def test_traffic(soft_roce, workload, network, role):
    run(soft_roce, WORKLOADS[workload], network, role)


@pytest.mark.parametrize("workload", RELIABLE)
def test_one_percent_loss(soft_roce, workload, network, role):
    # These avoid two faults in Soft-RoCE's own recovery: see docs/ports.md.
    command = RELIABLE[workload].replace("verbs-check", "verbs-check --no-fences --min-size 1")
    with soft_roce.losing(one_in=100):
        run(soft_roce, command, network, role)
