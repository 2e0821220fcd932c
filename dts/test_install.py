"""What is installed, from the existing build. test_new_machine.py starts from nothing instead."""

import grp
import os
import re
import shlex
import shutil
import subprocess

import pytest

from framework.installed import check_installation
from framework.lab import require
from framework.manual import blocks
from framework.tree import CHECKOUT

SYSTEM_PATH = "/usr/bin:/bin"


def output(*argv, **options):
    return subprocess.run(argv, text=True, stdout=subprocess.PIPE, check=True, **options).stdout


def check_without_the_checkout(host, tree, prefix):
    for folder in tree.build, CHECKOUT, tree.prefix:
        host.run(["mount", "-t", "tmpfs", "gone", folder], root=True)
    check_installation(host, f"{prefix}/bin:{SYSTEM_PATH}")


def test_a_prefix_can_be_anywhere(host, lab, tree):
    prefix = shutil.copytree(tree.prefix, lab.directory / "my programs/größe", symlinks=True)
    check_without_the_checkout(host, tree, prefix)


def test_no_library_is_where_the_loader_would_find_it(tree):
    assert {path.parent for path in tree.prefix.rglob("*.so*")} == {tree.prefix / "lib/uroce"}


def test_the_debian_package(host, lab, tree):
    require("dh")
    package = output(CHECKOUT / "devtools/package", lab.directory / "my packages",
                     env={**os.environ, "TREE": str(tree.prefix)}).splitlines()[-1]
    version = host.run("uroce --version").stdout.split()[1]
    assert output("dpkg-deb", "--field", package, "Version").strip() == version
    assert f"\n## {version}\n" in (CHECKOUT / "CHANGELOG.md").read_text()
    assert re.search(r"librte-mempool-ring\d", output("dpkg-deb", "--field", package, "Depends"))
    assert "Inst uroce" in output("apt-get", "install", "--simulate", "--reinstall", package)

    root = lab.directory / "root"
    output("dpkg-deb", "--raw-extract", package, root)
    # Either would offer our libibverbs to other programs.
    assert not {"shlibs", "triggers"} & set(os.listdir(root / "DEBIAN"))
    assert (root / "DEBIAN/conffiles").read_text() == "/etc/uroce.toml\n"
    assert "systemd-sysusers" in (root / "DEBIAN/postinst").read_text()
    documents = root / "usr/share/doc/uroce"
    for link in re.findall(r"\]\(([^)#]*)", (documents / "README.md").read_text()):
        assert (documents / link).exists()
    # A package's links are relative, and this one leads out of it.
    for library in (root / "usr/lib/uroce").iterdir():
        if not library.exists():
            target = library.resolve().relative_to(root)
            library.unlink()
            library.symlink_to("/" / target)
    check_without_the_checkout(host, tree, root / "usr")


def test_both_lists_of_build_packages_agree():
    def names(file, pattern):
        text = re.search(pattern, (CHECKOUT / file).read_text(), re.S)[1]
        return set(text.replace(",", " ").split())

    assert names("debian/control", r"debhelper-compat \(.*?\)(.*?)\n\S") \
        == names("devtools/install-packages", r'\[build\]="(.*?)"') \
        - {"binutils", "libc6-dev", "ninja-build"}


def test_a_clone_has_all_that_the_build_needs(tmp_path):
    if not (CHECKOUT / ".git").exists():
        pytest.skip("this is not a git checkout")
    clone = tmp_path / "my clone"
    output("git", "clone", "--quiet", "--depth=1", CHECKOUT.as_uri(), clone)
    output("meson", "setup", "build", cwd=clone)
    assert "app/uroce/uroce" in output("ninja", "-C", "build", "-n", cwd=clone)

    def check_layers():
        return subprocess.run(["ninja", "-C", "build", "layers.checked"], cwd=clone, text=True,
                              stdout=subprocess.PIPE)

    assert check_layers().returncode == 0
    for include in '"transport/qp.hpp"', '"../transport/qp.hpp"', "<transport/qp.hpp>":
        (clone / "lib/wire/upwards.hpp").write_text(f"#include {include}\n")
        refused = check_layers()
        assert refused.returncode != 0
        assert "lib/wire/upwards.hpp:1: error: lib/transport/qp.hpp is not below" in refused.stdout


def test_the_example_builds_with_pkg_config(host, lab, tree):
    shutil.copytree(tree.prefix / "share/doc/uroce/examples", lab.directory / "examples")
    daemon = host.daemon('[[device]]\naddress = {ip = "192.0.2.1/24", vlan = 100, '
                         'mac = "02:00:00:00:01:01"}')
    process = host.run(["sh", "-ec", *blocks("docs/addressing.md", "Direct verbs")],
                       env={**daemon.env, "PKG_CONFIG_PATH": f"{tree.prefix}/share/pkgconfig"})
    assert process.stderr == ""
    assert process.stdout.endswith(
        "uroce0 GID 1: ::ffff:192.0.2.1 from 02:00:00:00:01:01 on VLAN 100\n")
    assert "no uroce device" in host.run("./gids", check=False).stderr


def test_systemd_accepts_the_unit(host, lab, tree):
    require("systemd-analyze")
    # systemd looks for a program in the system's folders alone.
    host.run(["mount", "--bind", tree.prefix, "/usr/local"], root=True)
    assert host.run("systemd-analyze verify --man=no uroce.service").output == ""


def test_the_units_commands_serve_the_group(host, lab, tree):
    if os.geteuid() != 0:
        pytest.skip("only root can be two users")
    unit = (tree.prefix / "lib/systemd/system/uroce.service").read_text()
    config = (tree.prefix / "share/doc/uroce/config/shared.toml").read_text()
    group = grp.getgrgid(int(host.run("id -g").stdout)).gr_name
    unit = unit.replace("/run/uroce", str(lab.directory)).replace(
        "/etc/uroce.toml", str(lab.write("shared.toml", config.replace('"uroce"', f'"{group}"'))))

    def setting(name):
        return " ".join(re.findall(f"^{name}=(.*)", unit, re.M)).replace("$$", "$")

    env = dict(word.split("=", 1) for word in shlex.split(setting("Environment")))
    env["RUNTIME_DIRECTORY"] = str(lab.directory)
    daemon = host.start(["sh", "-c", f"exec {setting('ExecStart')}"], env=env, root=True)
    host.run(setting("ExecStartPost"), env={**env, "MAINPID": str(daemon.pid)}, root=True)
    assert "uroce0" in host.uroce("--socket", env["UROCE_SOCKET"]).run("ibv_devices").stdout
    assert daemon.stop().returncode == 0
    assert host.run(setting("ExecStartPost"), env={**env, "MAINPID": str(daemon.pid)}, root=True,
                    check=False).returncode != 0
