"""An emulated machine, for what needs a kernel of its own: Soft-RoCE, 802.1Q and PCI devices."""

import lzma
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Optional, Sequence

from .host import Host
from .lab import CACHE, Unavailable, require
from .machine import Machine
from .process import Command, Process, words
from .runner import Environment

# Unpacked there by devtools/install-packages.
KERNEL = CACHE / "kernel"
BOOT_TIMEOUT = 600.0

_BASE_MODULES = ["virtio_pci", "virtio_console", "9pnet_virtio", "9p", "8021q"]
_SOFT_ROCE_MODULES = ["crc32_generic", "rdma_rxe", "rdma_ucm"]
# Each model's QEMU device and Linux driver.
_MODELS = {"virtio": ("virtio-net-pci", "virtio_net"), "e1000": ("e1000", "e1000")}

# A shell would start a background command with SIGINT ignored.
_JOB = """job() {
    stem=$1; shift
    env --default-signal "$@" </dev/null >>"$stem.out" 2>>"$stem.err" &
    echo $! >"$stem.pid"; wait $!; echo $? >"$stem.status"
}
"""


@dataclass(frozen=True)
class Nic:
    """The guest's Nth NIC is `netN`, at pci_address(N), and is wired to a tap of the host."""
    tap: str
    model: str = "virtio"
    mac: Optional[str] = None
    # More properties for QEMU's -device, each after a comma.
    properties: str = ""
    # More than one needs virtio, and a tap made with `multi_queue`.
    queues: int = 1


def pci_address(index: int) -> str:
    return f"0000:00:1{index}.0"


class GuestProcess(Process):
    """Follows a command through the files that the guest's shell writes for it."""

    def __init__(self, guest: "Guest", argv: list[str], stem: Path) -> None:
        super().__init__(argv, stem)
        self._guest = guest
        self._stem = stem
        for path in self.stdout_path, self.stderr_path:
            path.touch()
            path.chmod(0o666)

    def _number(self, suffix: str) -> str:
        path = self._stem.with_suffix(suffix)
        return path.read_text() if path.exists() else ""

    @property
    def pid(self) -> int:
        return int(self._guest.qemu.wait_for(lambda: self._number(".pid"), "a command to start"))

    @property
    def returncode(self) -> Optional[int]:
        """As a shell gives it: 128 plus the number of a fatal signal."""
        status = self._number(".status")
        return int(status) if status else self._guest.qemu.returncode

    def send_signal(self, number: int) -> None:
        self._guest.qemu.write(f"kill -{int(number)} {self.pid}\n")


class Guest(Machine):
    """Boots Debian's kernel over the host's own files, and runs every command as root.

    The lab's directory is shared and writable. /tmp and /run are the guest's own, and the rest is
    read-only. With `soft_roce`, net0 carries the device rxe0. Huge pages are of 2 MiB.
    """

    def __init__(self, host: Host, nics: Sequence[Nic] = (), *, soft_roce: bool = False,
                 modules: Sequence[str] = (), huge_pages: int = 0, cpus: int = 2,
                 memory: str = "2G", qemu_args: Command = (), kernel_args: str = "") -> None:
        super().__init__(host.lab)
        require("qemu-system-x86_64", "busybox", "cpio", "modprobe")
        if not KERNEL.is_dir():
            raise Unavailable(f"no guest kernel in {KERNEL}: run devtools/install-packages test")
        lab = self.lab
        wanted = _BASE_MODULES + [_MODELS[nic.model][1] for nic in nics] + list(modules)
        initrd = self._pack_initrd(wanted + (_SOFT_ROCE_MODULES if soft_roce else []))
        argv = words(f"""qemu-system-x86_64 -accel tcg -cpu Nehalem -smp {cpus} -m {memory}
            -nodefaults -display none -no-reboot -serial file:/dev/stderr
            -kernel {lab.copy(next(KERNEL.glob("boot/vmlinuz-*")))} -initrd {initrd}
            -append 'console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests no_timer_check
                hugepages={huge_pages} lab={lab.directory} stage={lab.tree.stage} {kernel_args}'
            -virtfs local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap
            -virtfs local,path={lab.directory},mount_tag=lab,security_model=none
            -chardev stdio,id=shell,signal=off
            -device virtio-serial -device virtserialport,chardev=shell,nr=1""") + words(qemu_args)
        for index, nic in enumerate(nics):
            mac = nic.mac or f"52:54:00:00:{len(lab.processes) % 256:02x}:{index:02x}"
            tap = f"tap,id=n{index},ifname={nic.tap},queues={nic.queues}"
            # With no virtio header there is no offload, so the tap carries finished frames.
            argv += words(f"""
                -netdev {tap},script=no,downscript=no,vnet_hdr=off
                -device {_MODELS[nic.model][0]},netdev=n{index},addr=1{index}.0,mac={mac},romfile=
                """)
            argv[-1] += nic.properties
        self.qemu = host.start(argv, root=True, stdin=True)
        self.qemu.expect("guest is ready", BOOT_TIMEOUT)
        self.qemu.write(f"{_JOB}cd {lab.directory}\nexport LANG=C HOME=/tmp XDG_RUNTIME_DIR=/run "
                        f"PATH={lab.environment['PATH']}\n")
        if soft_roce:
            self.run("rdma link add rxe0 type rxe netdev net0")

    def start(self, command: Command, *, env: Environment = None, root: bool = False) -> Process:
        stem = self.lab.logs / self.lab.unique("guest")
        process = GuestProcess(self, words(command), stem)
        variables = [f"{name}={value}" for name, value in (env or {}).items()]
        self.qemu.write(shlex.join(["job", str(stem), *variables, *process.argv]) + " &\n")
        self.lab.processes.append(process)
        return process

    def tcp_table(self) -> str:
        process = self.run("cat /proc/net/tcp /proc/net/tcp6")
        self.lab.processes.remove(process)
        return process.stdout

    def socket_path(self) -> str:
        # 9p holds no sockets.
        return f"/run/{self.lab.unique('uroce.sock')}"

    def _pack_initrd(self, modules: list[str]) -> Path:
        root = self.lab.directory / self.lab.unique("initrd")
        for folder in "bin", "modules":
            (root / folder).mkdir(parents=True)
        shutil.copy("/bin/busybox", root / "bin")
        shutil.copy(Path(__file__).with_name("guest_init.sh"), root / "init")
        (root / "init").chmod(0o755)
        version = next(KERNEL.glob("lib/modules/*")).name
        plan = subprocess.check_output(
            ["/sbin/modprobe", f"--dirname={KERNEL}", f"--set-version={version}",
             "--config=/dev/null", "--show-depends", "--all", *modules], text=True)
        files = dict.fromkeys(line.removeprefix("insmod ").strip() for line in plan.splitlines()
                              if line.startswith("insmod "))
        for order, file in enumerate(files):
            (root / f"modules/{order:03}.ko").write_bytes(lzma.decompress(Path(file).read_bytes()))
        archive = root.with_suffix(".cpio")
        names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
        subprocess.run(["cpio", "--create", "--quiet", "--format=newc", "-O", archive], cwd=root,
                       input=names, text=True, check=True)
        return archive
