"""The libc preload as a guest: calls that it wraps behave as they do without it."""

import collections
import shutil
import subprocess

import pytest

from framework.lab import CACHE, Unavailable

REALPATH = """
    #include <stdio.h>
    #include <stdlib.h>
    int main(void) { char *path = realpath("/usr/..", NULL); return !path || puts(path) < 0; }
    """
OTHER_WRAPPER = """
    char *realpath(const char *path, char *resolved) { return "wrapped"; }
    int needs_symbol_versions(void) { extern int getpid(void); return getpid(); }
    """


def output_of(*argv):
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


def addresses_by_name(library):
    addresses = collections.defaultdict(set)
    for line in output_of("nm", "-D", "--defined-only", library).splitlines():
        address, kind, name = line.split()
        if kind != "A":
            addresses[name.split("@")[0]].add(address)
    return addresses


@pytest.fixture(scope="module")
def nic(module_lab):
    return module_lab.host().daemon()


@pytest.fixture(scope="module")
def realpath(module_lab):
    program = module_lab.directory / "realpath"
    output_of("gcc", module_lab.write("realpath.c", REALPATH), "-o", program)
    return program


@pytest.mark.parametrize("case", ["dlerror", "cancel", "errno"])
def test_call(nic, tree, case):
    nic.run([tree.program("preload-check"), case])


def test_realpath_allocates_where_dlsym_finds_the_oldest_version(nic, module_lab, realpath):
    prefix = CACHE / "glibc-2.34"
    if not prefix.exists():
        raise Unavailable("conda-forge's glibc 2.34 is missing: install micromamba, then run "
                          "devtools/install-packages test")
    old = shutil.copytree(prefix, module_lab.directory / "glibc")
    assert nic.run([old / "ld-linux-x86-64.so.2", "--library-path", old, realpath]).stdout == "/\n"


def test_a_later_preload_still_gets_its_calls(nic, module_lab, realpath):
    wrapper = module_lab.directory / "wrapper.so"
    output_of("gcc", "-shared", "-fPIC", module_lab.write("wrapper.c", OTHER_WRAPPER),
              "-o", wrapper)
    command = ["sh", "-c", f'LD_PRELOAD="$LD_PRELOAD {wrapper}" exec {realpath}']
    assert nic.run(command).stdout == "wrapped\n"


@pytest.mark.parametrize("shim", ["liburoce-preload.so", "libibverbs.so.1"])
def test_only_realpath_has_several_versions(tree, shim):
    """Any other needs an entry in current_version, in drivers/shim/interpose.hpp."""
    libc = addresses_by_name(output_of("gcc", "-print-file-name=libc.so.6").strip())
    ours = addresses_by_name(tree.prefix / "lib/uroce" / shim)
    assert ours and {name for name in ours if len(libc[name]) > 1} <= {"realpath"}
