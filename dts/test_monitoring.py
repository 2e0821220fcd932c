"""Counters wherever they show, `uroce status`, `uroce top` and `uroce capture`."""

import json
import os
import pty
import re
import signal
import termios
from pathlib import Path

import pytest

from framework.frames import tshark
from framework.lab import require
from framework.runner import run_pair, start_pair
from framework.uroce import small_eal

TWO_DEVICES = """device = [{name = "left", address = [{ip = "192.0.2.1/24"}]},
                           {name = "right", address = [{ip = "192.0.2.2/24"}]}]"""
# Three frames, with 74 or 58 bytes of headers, and one ACK of 62 bytes.
ONE_WRITE = "-g 1 -o write -s 10000 -q 1 -t 1 -n 1 --one-way --ack-timeout 22"
ROCE = "infiniband"


@pytest.fixture(scope="module")
def check(tree):
    return tree.program("verbs-check")


@pytest.fixture
def daemon(host):
    return host.daemon(TWO_DEVICES)


def ends(daemon):
    """The server's and the client's."""
    return daemon.using("--device", "right"), daemon.using("--device", "left")


def start_capture(daemon, *arguments):
    process = daemon.machine.start(["uroce", "capture", *arguments], env=daemon.env)
    process.expect("capturing")
    return process


def test_counters_agree_in_status_sysfs_and_telemetry(host, lab, check):
    require("dpdk-telemetry.py")
    folder = {"RUNTIME_DIRECTORY": str(lab.directory)}
    daemon = host.daemon(TWO_DEVICES, env=folder,
                         base_eal=[word for word in small_eal() if word != "--no-telemetry"])
    run_pair(*ends(daemon), f"{check} {ONE_WRITE}")

    def telemetry(command):
        script = 'echo "$0" | dpdk-telemetry.py'
        reply = host.run(["sh", "-c", script, command], env=folder).stdout.splitlines()[-1]
        return json.loads(reply)[command.split(",")[0]]

    listing = daemon.run(["sh", "-c", "grep -r . /sys/class/infiniband/right/ports/1/hw_counters"])
    sysfs = {name: int(value) for name, value in re.findall(r"/(\w+):(\d+)$", listing.stdout, re.M)}
    views = [daemon.device(1)["counters"], sysfs, telemetry("/uroce/counters,right")]
    for counters in views:
        assert counters.keys() == views[0].keys()
        assert (counters["rcvd_pkts"], counters["rcvd_bytes"]) == (3, 10000 + 74 + 2 * 58)
    assert telemetry("/uroce/list") == ["left", "right"]
    assert telemetry("/uroce/counters,middle") is None


def test_the_manual_names_every_counter(daemon):
    page = (Path(__file__).parents[1] / "docs/monitoring.md").read_text()
    assert [name for name in daemon.device()["counters"] if f"`{name}`" not in page] == []


def test_status_shows_who_talks_to_whom(daemon, check):
    daemon.control("fault add drop,psn=1,count=1")
    server_end, client_end = ends(daemon)
    command = f"{check} -g 1 -n 0 -q 1 -e"
    server, client = start_pair(server_end, command, client_end, f"{command} 127.0.0.1")
    client.wait_for(lambda: daemon.status()["explanations"], "the loss to be noticed")
    text = daemon.control("status").stdout
    print(text)
    for line in (r"left: link up, MTU 4200 \(active 4096\), MAC 02:",
                 r"  objects +contexts 1, qps 1",
                 r"  1 +192\.0\.2\.1 +v2",
                 rf"  17 +RC +RTS +17 at 192\.0\.2\.2 +{client.pid} +verbs-check ",
                 rf"  17 +RC +RTS +17 at 192\.0\.2\.1 +{server.pid} +verbs-check ",
                 r"  1 +drop,psn=1,count=1", r"  \d+ s +\d+ +QP 17: "):
        assert re.search(f"^{line}", text, re.M), text
    assert "rx_drop_icrc" not in text


@pytest.fixture
def busy(host, lab, check):
    """QP 17 idles. QPs 18 and 19 are busy, in processes whose name would clear a terminal."""
    daemon = host.daemon()
    host.start("uroce peer --remote 127.0.0.1 --qpn 99", env=daemon.env).expect("^ready")
    alias = lab.directory / "\033[2Jbusy"
    alias.symlink_to(check)
    command = [alias, *"-n 0 -q 1 -e --ack-timeout 10".split()]
    start_pair(daemon, command, daemon, [*command, "127.0.0.1"])[1].expect("^running")
    return daemon


def test_top_shows_rates_and_the_busiest_qp_first(busy):
    busy.control("fault add corrupt,rate=0.02")
    top = busy.machine.start("uroce top --interval 0.2", env=busy.env)
    rate, count = r" +[\d.]+ [kMG]b/s", r" +[1-9][\d.]*( [kM])?"
    screens = top.expect(rf"CNPS/s\nuroce0 +up +3({rate}{count}){{2}}({count}){{2}} +0\n\n.*\n"
                         rf"(uroce0 +1[89] +RC .* \\x1b\[2Jbusy{rate}{rate} .*\n){{2}}"
                         r"uroce0 +17 +RC .* uroce-peer +0 b/s +0 b/s +0 +0$").string
    print(screens)
    assert "\033" not in screens + busy.control("status").stdout


def test_top_fits_its_terminal(busy):
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs):
        termios.tcsetwinsize(theirs, (6, 80))
        busy.machine.start(["bash", "-c", f"exec uroce top --interval 0.1 --count 1 >&{theirs}"],
                           env=busy.env, pass_fds=[theirs]).wait()
        text = b""
        while not text.endswith(b"\033[?7h"):
            text += screen.read(4096)
    assert text.startswith(b"\033[H") and text.count(b"\n") == 5


@pytest.mark.parametrize("command", ["top", "capture /dev/null"])
def test_an_unknown_device_is_named(daemon, command):
    process = daemon.control(f"{command} --device middle", check=False)
    assert process.returncode == 1 and '"middle"; the daemon has left, right' in process.stderr


def test_a_capture_holds_what_passed_while_it_ran_with_comments(daemon, lab, check):
    require("tshark")
    run_pair(*ends(daemon), f"{check} {ONE_WRITE}")
    daemon.control("fault add corrupt,psn=1,count=1")
    file = lab.directory / "both.pcapng"
    captures = start_capture(daemon, file), start_capture(daemon, "--device", "right")
    run_pair(*ends(daemon), f"{check} {ONE_WRITE}")
    assert [capture.stop(signal.SIGINT).returncode for capture in captures] == [0, 0]

    def frames(path):
        return [" ".join(frame.values()).strip() for frame in tshark(
            path, "frame.interface_name", "infiniband.bth.opcode", "frame.comment", where=ROCE)]

    wanted = ["left 6", "left 7 fault: corrupt,psn=1,count=1", "left 8",
              "right 7 dropped a frame .*: its ICRC is 0x.*",
              r"right 8 dropped by QP \d+: out_of_sequence", "right 17",
              "left 7", "left 8", "right 17"]
    assert re.fullmatch("\n".join(wanted), "\n".join(frames(file))), frames(file)
    assert {"right 6", "right 17"} <= set(frames(captures[1].stdout_path))


def test_a_capture_ends_with_its_time_its_reader_or_its_daemon(daemon, host):
    assert start_capture(daemon, "--duration", "0.05").wait().stdout_path.read_bytes()[:4] \
        == b"\n\r\r\n"
    host.run(["bash", "-o", "pipefail", "-c", "uroce capture | head -c 4"], env=daemon.env)
    capture = start_capture(daemon)
    daemon.process.stop()
    capture.wait()


def test_a_stalled_reader_loses_frames_counted_and_holds_up_nothing(daemon, lab, check):
    require("tshark")
    file = lab.directory / "slow.pcapng"
    capture = start_capture(daemon, file)
    os.kill(capture.pid, signal.SIGSTOP)
    run_pair(*ends(daemon), f"{check} -g 1 -o write -s 1000000 -q 1 -t 4 -n 6 --one-way")
    status = daemon.status()
    os.kill(capture.pid, signal.SIGCONT)
    assert capture.stop().returncode == 0
    kept = len(tshark(file, "frame.number", where=ROCE))
    sent = sum(device["counters"]["sent_pkts"] for device in status["devices"])
    assert status["capture_lost_pkts"] > 0
    assert 6 * 4 * 245 <= kept + status["capture_lost_pkts"] <= sent
