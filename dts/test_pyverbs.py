"""rdma-core's own test suite, unmodified, without the modules for particular vendors."""

import collections
import gzip
import re
from pathlib import Path

from framework.lab import CACHE, Unavailable
from framework.workspace import PYTHON

SUITE = "usr/share/doc/rdma-core/tests"
VENDOR_MODULES = ("test_mlx5_", "test_efa", "test_cuda")

# It shrinks a CQ without waiting for the completions that should forbid that.
RACY = "test_resize_cq"

# The most skips of each kind. docs/verbs.md explains them.
SKIPS = {
    r"by root on Ethernet link layer": 11,
    r"dmabuf|/dev/dri": 10,
    r"^Extended CQ is not supported": 4,
    r"no huge pages": 3,
    r"^Importing a device|^Some object imports": 2,
}


def unpack(folder):
    """Debian compresses the larger files."""
    sources = [root / SUITE for root in (Path("/"), CACHE / "pyverbs")
               if (root / SUITE / "run_tests.py").exists()]
    if not sources:
        raise Unavailable("python3-pyverbs' tests are missing: run devtools/install-packages test")
    folder.mkdir()
    for path in sources[0].glob("*.py*"):
        if not path.name.startswith(VENDOR_MODULES):
            read = gzip.decompress if path.suffix == ".gz" else bytes
            (folder / path.name.removesuffix(".gz")).write_bytes(read(path.read_bytes()))
    return folder / "run_tests.py"


def kind_of(reason):
    return next((kind for kind in SKIPS if re.search(kind, reason)), reason)


def test_suite(lab, host):
    # Its connection manager tests look for the device's interface.
    host.veth("eth0", "eth1")
    host.configure("eth0", "192.0.2.1/24")
    runner = unpack(lab.directory / "tests")
    report = host.uroce().run([PYTHON, runner, "-v", "--dev", "uroce0", "--gid", 1],
                              check=False).stderr

    failed = re.findall(r"^(?:FAIL|ERROR): (\w+)", report, re.MULTILINE)
    assert set(failed) <= {RACY}, report[report.find("=" * 70):]
    skips = collections.Counter(map(kind_of, re.findall(r"skipped '(.*)'$", report, re.MULTILINE)))
    assert not skips - collections.Counter(SKIPS)
    total = int(re.search(r"^Ran (\d+) tests", report, re.MULTILINE)[1])
    passed = total - skips.total() - len(failed)
    print(f"{passed} of {total} pass, {skips.total()} skip, {len(failed)} fail")
    assert passed >= 135
