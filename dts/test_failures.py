"""Output that cannot be written, a full TMPDIR, and hostile text and numbers in arguments."""

import re
import shlex

import pytest

from framework.process import wait_until

EAL = "-l 0 --no-huge -m 256 --no-pci --no-shconf --no-telemetry"
# 4853 is the port of the exchange, in hexadecimal.
PINGPONG = """ibv_rc_pingpong -g 0 -n 20 &
until grep -q ':4853 [0:]* 0A' /proc/net/tcp6 /proc/net/tcp; do sleep 0.02; done
ibv_rc_pingpong -g 0 -n 20 127.0.0.1; wait $!"""
FULL = "No space left on device"


@pytest.fixture(scope="module")
def default(module_lab):
    return module_lab.host().uroce().hold()


def small_disk(host, size):
    folder = host.lab.directory / "disk"
    folder.mkdir()
    host.run(f"mount -t tmpfs -o size={size} disk {folder}", root=True)
    return folder


@pytest.mark.parametrize("command, status", [
    ("uroce run --pcap /dev/full -- echo ran", 125),
    ("uroce peer --pcap /dev/full --remote 127.0.0.1 --qpn 9", 1),
    ("uroce capture /dev/full", 1),
    (f"dpdk-uroce {EAL} -- --socket own.sock --pcap /dev/full", 1),
    *((f"{command} >/dev/full", 1) for command in [
        "uroce capture", "uroce status", "uroce status --json", "uroce fault list --json",
        "uroce top --interval 0.01", "uroce doctor", "uroce --help", "uroce --version",
        "dpdk-uroce --help", "uroce peer --remote 127.0.0.1 --qpn 9"]),
])
def test_output_that_cannot_be_written_fails(default, command, status):
    process = default.machine.run(["sh", "-c", command], check=False)
    assert (process.returncode, process.stdout) == (status, "")
    assert FULL in process.stderr and "/proc/self/fd" not in process.stderr


def test_a_capture_that_fills_its_disk_fails_the_command(host):
    file = small_disk(host, "16k") / "frames.pcapng"
    process = host.uroce("--pcap", file).run(["sh", "-ec", PINGPONG], check=False)
    assert process.returncode == 125 and process.stdout.count("20 iters") == 2
    assert process.stderr == f"uroce: write the capture to {file}: {FULL}\n"


def test_a_daemon_whose_capture_fails_serves_on_and_fails_in_the_end(host):
    file = small_disk(host, "16k") / "frames.pcapng"
    daemon = host.start(f"dpdk-uroce {EAL} -- --pcap {file} --ready-fd 1")
    daemon.wait_for(lambda: daemon.stdout_path.stat().st_size, "the daemon")
    host.uroce().run(["sh", "-ec", PINGPONG])
    daemon.expect(f"write the capture to {file}: {FULL}")
    daemon.send_signal(15)
    assert daemon.wait(check=False).returncode == 1


def test_a_slow_pipe_gets_the_whole_capture(host):
    process = host.run(["sh", "-c", 'uroce run --pcap /dev/fd/3 -- sh -ec "$0; touch done" '
                        "3>&1 >&2 | { until [ -e done ]; do sleep 0.1; done; sleep 0.3; wc -c; }",
                        PINGPONG])
    assert int(process.stdout) > 2 * 20 * 4096


def test_a_file_name_need_not_be_utf8(default):
    default.machine.run(["sh", "-ec", r"""name=$(printf '\351')
        uroce peer --remote 127.0.0.1 --qpn 9 --duration 0 --save $name; test -s $name"""])


def test_a_full_tmpdir_changes_nothing(host):
    folder = small_disk(host, "4m")
    uroce = host.uroce()
    uroce.env["TMPDIR"] = str(folder)
    uroce.hold()

    def read(name):
        host.run(["sh", "-c", f"cat /dev/zero >>{folder}/filler"], check=False)
        return uroce.run(f"sh -c 'cat /sys/class/infiniband/uroce0/ports/1/{name}'").stdout

    assert read("state") == "4: ACTIVE\n"
    uroce.control("link down")
    assert read("state") == "1: DOWN\n"
    uroce.control("link up")
    uroce.control("fault add flap,time=10ms")
    wait_until(lambda: read("state") == "4: ACTIVE\n", "the flap to end")
    uroce.control("address add 192.0.2.7/24")
    index = next(gid["index"] for gid in uroce.status()["devices"][0]["gids"]
                 if gid["gid"].endswith("192.0.2.7"))
    assert read(f"gids/{index}").endswith("ffff:c000:0207\n")
    assert read(f"gid_attrs/types/{index}") == "RoCE v2\n"
    uroce.run(["sh", "-ec", PINGPONG])
    assert int(read("hw_counters/sent_pkts")) >= 40


@pytest.mark.parametrize("command", [
    "uroce TEXT", "uroce --TEXT", "uroce run -- TEXT", "uroce run --config TEXT -- true",
    "uroce run --pcap /TEXT/file -- true", "uroce run --socket TEXT --fault drop -- true",
    "uroce run --fault TEXT -- true", "uroce run --interface TEXT -- true",
    "uroce top --count TEXT", "uroce capture /TEXT/file", "uroce doctor --config TEXT TEXT",
    "uroce peer --remote 127.0.0.1 --qpn 9 --type TEXT",
    "uroce peer --remote 127.0.0.1 --qpn 9 --duration 0 --save /TEXT/file",
    "dpdk-uroce -- TEXT", "dpdk-uroce --config TEXT", "dpdk-uroce --socket /TEXT/socket",
    "env UROCE_SOCKET=TEXT uroce status", "env UROCE_DEVICE=TEXT uroce run -- true",
    "uroce run -- env UROCE_SOCKET=TEXT ibv_devices",
])
def test_errors_escape_the_users_text(default, command):
    arguments = [word.replace("TEXT", "é\x1b[2J\n\x9bz") for word in shlex.split(command)]
    process = default.machine.run(arguments, check=False)
    output = process.stdout + process.stderr
    assert r"é\x1b[2J\n\x9bz" in output
    assert not re.search("[\x1b\x9b]", output)


@pytest.mark.parametrize("command", [
    "uroce capture --duration nan", "uroce capture --duration inf", "uroce top --interval NaN",
    "uroce top --count 99999999999999999999", "uroce fault add drop --seed=-1",
    "uroce run --seed 18446744073709551616 -- true", "dpdk-uroce --linger=-1",
    "uroce peer --remote 127.0.0.1 --qpn 9 --duration nan",
    "uroce peer --remote 127.0.0.1 --qpn 9 --rkey 0x100000000",
])
def test_what_is_no_number_is_a_wrong_command_line(default, command):
    process = default.machine.run(command, check=False)
    assert process.returncode == 2 and " is not a " in process.stderr
