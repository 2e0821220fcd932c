"""Random verbs from several threads, while others fork, allocate, remap and repin."""

import os

import pytest

from framework.confined import FORBIDDEN, Confined

SEEDS = os.environ.get("DTS_SEEDS", "1 2").split()
STEPS = 200


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("forbidden", [(), FORBIDDEN], ids=["free", "confined"])
def test_every_byte_is_right(host, tree, forbidden, seed):
    nic = Confined(host, *forbidden).daemon()
    # TSan cannot start with some kernels' address randomization.
    stress = nic.machine.run(["setarch", "--addr-no-randomize", "uroce", "run", "--",
                              tree.program("verbs-stress"), seed, STEPS], env=nic.env)
    assert stress.output == f"seed {seed}\nevery byte is right\n"
