"""Follows the manual on a new Debian 12 machine, as a user with sudo. See docs/testing.md."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from framework.installed import check_installation
from framework.lab import Unavailable, require
from framework.manual import blocks, workflow_steps
from framework.process import words
from framework.runner import Runner
from framework.tree import CHECKOUT

pytestmark = pytest.mark.skipif("DTS_DEBOOTSTRAP" not in os.environ or os.geteuid() != 0,
                                reason="takes root, a Debian mirror and DTS_DEBOOTSTRAP=1")

AN_HOUR = 3600
PATH = "/usr/local/bin:/usr/bin:/bin"
URL = "file:///srv/uroce.git"
ENTER = """for place in proc sys dev; do mount --rbind /$place "$0/$place"; done
    exec chroot "$0" "$@" """
SET_UP = """useradd --create-home user
    echo 'user ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/user
    printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d; chmod +x /usr/sbin/policy-rc.d
    git config --system safe.directory '*'"""


class NewMachine(Runner):
    """Only script() reaches the mirror. Other commands run on a host of the lab."""

    def __init__(self, lab, image):
        self.lab, self.host, self.root = lab, lab.host(), lab.directory / lab.unique("machine")
        subprocess.run(["cp", "--archive", image, self.root], check=True)

    def start(self, command, *, env=None, root=False, launcher=None):
        user = [] if root else words("setpriv --reuid=user --regid=user --init-groups")
        variables = {"PATH": f"{PATH}:/usr/sbin" if root else PATH,
                     "HOME": "/root" if root else "/home/user", **(env or {})}
        return self.lab.spawn(self.host.entrance if launcher is None else launcher, [
            "unshare", "--mount", "sh", "-ec", ENTER, str(self.root), *user, "env", "-i",
            *(f"{name}={value}" for name, value in variables.items()), *words(command)])

    def tcp_table(self):
        return self.host.tcp_table()

    def script(self, text, **options):
        process = self.start(["bash", "-ec", f"cd\n{text}"], launcher=[], **options)
        process.close_stdin()
        return process.wait(AN_HOUR)


def lend_compiler(root):
    """Debian 12 has no GCC 16, so the new machine gets a copy of this one's."""
    def ask(option):
        return subprocess.check_output(["c++", option], text=True).strip()

    prefix = Path(ask("-print-libgcc-file-name")).resolve().parents[4]  # lib/gcc/TARGET/VERSION
    if prefix == Path("/usr"):
        raise Unavailable("needs a GCC 16 in a folder of its own")
    copy = root / prefix.relative_to("/")
    shutil.copytree(prefix, copy, symlinks=True, dirs_exist_ok=True)
    for name in "c++", "g++":
        script = root / "usr/local/bin" / name
        script.unlink(missing_ok=True)
        script.write_text(f'#!/bin/sh\nexec {prefix}/bin/{ask("-dumpmachine")}-g++ '
                          '--sysroot=/ "$@"\n')
        script.chmod(0o755)


@pytest.fixture(scope="module")
def image(module_lab):
    require("debootstrap")
    root = module_lab.directory / "image"
    module_lab.spawn([], words(f"unshare --mount debootstrap --variant=minbase --include=sudo,git "
                               f"bookworm {root}")).wait(AN_HOUR)
    # It reaches the mirror as this machine does.
    settings = subprocess.check_output(["apt-config", "dump", "--no-empty", "Acquire"])
    (root / "etc/apt/apt.conf").write_bytes(settings)
    subprocess.run(["git", "clone", "--quiet", "--bare", "--no-local", CHECKOUT,
                    root / "srv/uroce.git"], check=True)
    subprocess.run(["chroot", root, "sh", "-ec", SET_UP], check=True)
    lend_compiler(root)
    return root


def test_from_a_clone(lab, image):
    machine = NewMachine(lab, image)
    machine.script(f"git clone {URL}; cd uroce\n{blocks('README.md', 'Install')[0]}\n"
                   "uroce --version; cd; rm -rf uroce")
    check_installation(machine, f"/home/user/.local/bin:{PATH}")


def test_from_the_debian_package(lab, image):
    builder, machine = NewMachine(lab, image), NewMachine(lab, image)
    build, install = blocks("docs/installing.md", "As a Debian package")[0].splitlines()
    builder.script(f"git clone {URL}; cd uroce; {build}")
    (builder.root / "home/user/uroce/build-deb").rename(machine.root / "home/user/build-deb")
    machine.script(f"sudo apt-get update; {install}")
    check_installation(machine, PATH)
    assert "uroce" not in machine.run("/sbin/ldconfig --print-cache").stdout
    machine.script("getent group uroce; sudo apt-get purge --yes uroce; test ! -e /usr/lib/uroce")


def test_the_ci_recipe(lab, image):
    machine = NewMachine(lab, image)
    install, test = workflow_steps()
    machine.script(f"{install}\nrm -rf /tmp/uroce", env={"UROCE_URL": URL}, root=True)
    assert "PORT_ACTIVE" in machine.run(["sh", "-ec", test], root=True).stdout
    check_installation(machine, PATH)
