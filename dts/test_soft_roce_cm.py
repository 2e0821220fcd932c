"""Our connection manager against Linux's, in both roles."""

import pytest

from framework.rdma_cm import run_example, run_rping
from framework.soft_roce import NETWORKS


@pytest.fixture(params=["uroce-serves", "rxe-serves"])
def ends(request, soft_roce):
    pair = soft_roce.uroce, soft_roce.rxe
    return pair if request.param == "uroce-serves" else pair[::-1]


@pytest.mark.parametrize("network", NETWORKS)
def test_rping(ends, network):
    server, client = ends
    run_rping(server.runner, client.runner, server.address[network])


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("program", ["ucmatose -c 2", "udaddy"])
def test_example(ends, program, network):
    server, client = ends
    run_example(program, server.runner, client.runner, server.address[network])


def test_a_port_without_a_listener_rejects(ends):
    server, client = ends
    refused = client.runner.run(f"rping -c -a {server.address['ipv4']}", check=False)
    assert "RDMA_CM_EVENT_REJECTED, error 8" in refused.stderr
