"""`uroce doctor` and the warnings of `uroce run`, on hosts that are broken on purpose."""

import os
import re
import shutil

import pytest

from framework.confined import Confined

PCI = '[[device]]\nport = "0000:fe:1f.7"'


def doctor(host, *arguments, config=None, status=1, **options):
    if config:
        arguments = ("--config", host.lab.write("my devices.toml", config), *arguments)
    process = host.run(["uroce", "doctor", *arguments], check=False, **options)
    assert process.returncode == status, process.report()
    return process.stdout


def problem(report, topic):
    """The finding with its fix."""
    return re.search(rf"^(FAIL|warn) +{topic} +(.*(\n +fix: .*)?)", report, re.M)[2]


def replace_folder(host, folder, script=""):
    host.run(["sh", "-ec", f'mount -t tmpfs mock "$0"; cd "$0"; {script}', folder], root=True)


def compile_c(host, name, source, *options):
    host.run(["cc", host.lab.write(f"{name}.c", source), "-o", name, *options])
    return host.lab.directory / name


def test_a_sound_machine(host):
    report = doctor(host, status=0)
    assert {line.split()[0] for line in report.splitlines()} == {"ok"}
    assert re.search("^ok +daemon +starts", report, re.M)


def test_an_incomplete_installation(host, lab, tree):
    prefix = shutil.copytree(tree.prefix, lab.directory / "prefix", symlinks=True)
    env = {"PATH": f"{prefix}/bin:/usr/bin"}
    alias = prefix / "lib/uroce/libibverbs-stock.so.1"
    alias.unlink()
    alias.symlink_to("absent")
    assert "apt install libibverbs1" in problem(doctor(host, env=env), "libibverbs")
    (prefix / "bin/dpdk-uroce").unlink()
    assert "dpdk-uroce is missing" in problem(doctor(host, env=env), "installation")


def test_a_wrong_configuration(host):
    assert 'my devices.toml:1: unknown key "idel"' \
        in problem(doctor(host, config="idel = 1"), "configuration")


def test_an_old_kernel(host, tree):
    old = Confined(host, "populate")
    assert "Linux 5.14" in problem(doctor(old), "kernel")
    failed = old.daemon().using("--explain").run([tree.program("guest-check"), "munmap"],
                                                 check=False)
    assert "Linux 5.14" in failed.stderr


def test_missing_drivers(host):
    memif = '[[device]]\nport = "net_memif0"'
    replace_folder(host, re.search("found in (.*)", doctor(host, config=memif, status=0))[1])
    report = doctor(host, config=memif)
    assert "apt install 'librte-mempool-ring*'" in report
    assert "apt install 'librte-net-memif*'" in report


def test_permissions(host):
    host.veth("near", "far")
    assert "CAP_NET_RAW" in problem(doctor(host, "--interface", "near"), "permissions")
    doctor(host, "--interface", "near", root=True, status=0)
    assert "CAP_NET_ADMIN" \
        in problem(doctor(host, config='[[device]]\nport = "net_tap0"'), "permissions")


@pytest.mark.parametrize("driver, advice", [
    (None, "there is no device"),
    ("ixgbe", "--bind vfio-pci 0000:fe:1f.7"),
    ("vfio-pci", "cannot open /dev/vfio/99999"),
])
def test_a_pci_port(host, driver, advice):
    replace_folder(host, "/sys/bus/pci/devices", "" if not driver else
                   f"mkdir 0000:fe:1f.7; cd *; ln -s {driver} driver; ln -s 99999 iommu_group")
    assert advice in problem(doctor(host, config=PCI), "PCI")


@pytest.mark.parametrize("pages, verdict", [(127, "FAIL +huge pages +254 MiB.*\n.*dpdk-hugepages"),
                                            (128, "ok +huge pages +256 MiB")])
def test_huge_pages(host, pages, verdict):
    replace_folder(host, "/sys/bus/pci/devices")
    replace_folder(host, "/sys/kernel/mm",
                   f"mkdir -p hugepages/hugepages-2048kB; cd */*; echo {pages} >free_hugepages")
    assert re.search(verdict, doctor(host, config=PCI))


def test_too_few_cores_to_poll(host, lab):
    report = host.run(["taskset", "--cpu-list", min(os.sched_getaffinity(0)), "uroce", "doctor",
                       "--config", lab.write("poll.toml", 'idle = "poll"')]).stdout
    assert 'set idle = "sleep"' in problem(report, "cores")


def test_a_daemon_that_does_not_start_or_answer(host):
    assert "absent0" in problem(doctor(host, "--interface", "absent0", root=True), "daemon")
    assert "absent.sock" in problem(doctor(host, "--socket", "absent.sock"), "daemon")
    assert "answers at" in doctor(host, "--socket", host.daemon().socket, status=0)


def test_a_program_for_another_libibverbs(host):
    library = compile_c(host, "libibverbs.so.1", "void ibv_novelty(void) {}", "-shared",
                        "-Wl,-soname,libibverbs.so.1")
    program = compile_c(host, "new", "void ibv_novelty(void); int main() { ibv_novelty(); }",
                        library)
    assert "needs another libibverbs: undefined symbol: ibv_novelty" \
        in problem(doctor(host, program), "program")


def test_a_static_program_is_warned_of_and_runs(host, lab):
    program = compile_c(host, "static", "int main() { return 7; }", "-static")
    script = lab.write("script", f"#!{program} -x\n")
    script.chmod(0o755)
    for name in program, script:
        process = host.uroce().run([name], check=False)
        assert process.returncode == 7
        assert f'warning: "{program}" is statically linked' in process.stderr
    assert "link it dynamically" in problem(doctor(host, program), "program")


@pytest.mark.parametrize("mode, kind", [("u+s", "set-uid"), ("g+s", "set-gid")])
def test_a_privileged_program_is_warned_of(host, lab, mode, kind):
    if os.geteuid() != 0:
        pytest.skip("only root can give a program to another user")
    (lab.directory / "bin").mkdir()
    replace_folder(host, lab.directory / "bin", f"cp /bin/true .; chmod {mode} true")
    assert f"is {kind}, so it cannot see" in host.uroce().run("bin/true").stderr
    # Its owner gains nothing by it.
    assert host.uroce(root=True).run("bin/true").stderr == ""
