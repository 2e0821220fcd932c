"""The README, the manual, the man pages and completion say what the programs do."""

import os
import re
import shlex

import pytest

from framework.lab import require
from framework.manual import blocks, table_keys, workflow_steps
from framework.runner import start_pair, wait_pair
from framework.tree import CHECKOUT
from framework.workspace import PYTHON

PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]
REFERENCE = (CHECKOUT / "docs/commands.md").read_text()
COMMANDS = re.findall(r"^## (.*)", REFERENCE, re.M)
REFUSED = "rping -c -a 127.0.0.1 -p 9"
DLOPEN = """from ctypes import *
count = c_int()
CDLL("libibverbs.so").ibv_get_device_list(byref(count))
print("devices:", count.value)"""


@pytest.fixture(scope="module")
def shell(module_lab):
    return module_lab.host()


def test_readme_install():
    """test_new_machine.py runs these."""
    assert blocks("README.md", "Install") == blocks("docs/installing.md", "From source")


def test_readme_run(host):
    server, client = blocks("README.md", "Run")[0].splitlines()
    pair = start_pair(host, server, host, client)
    wait_pair(*pair)
    assert re.search(r"^ 65536 +5000 ", pair[1].stdout, re.M)


def test_readme_ask_why(host):
    command, *shown = blocks("README.md", "Ask why")[0].splitlines()
    printed = host.run(command.removeprefix("$ "), check=False).output
    for line in shown:
        assert re.search(re.escape(line).replace(r"\.\.\.", ".*"), printed)


def test_the_ci_recipes_last_step(host):
    assert "PORT_ACTIVE" in host.run(["sh", "-ec", workflow_steps()[-1]]).stdout


def test_the_variables_to_keep_are_those_that_run_sets(host):
    """Root's run with these options sets them all."""
    def names(command):
        return {line.split("=")[0] for line in host.run(command, root=True).stdout.splitlines()}

    added = names("uroce run --strict --device uroce0 -- env") - names("env")
    assert added == set(table_keys("docs/running.md", "The variables to keep"))


def test_three_variables_are_enough(host):
    command, = blocks("docs/running.md", "The variables to keep")
    private = host.uroce("--fault", "limit,max_qp=16")
    assert "PORT_ACTIVE" in private.run(["sh", "-ec", command]).stdout
    connect = command.replace("ibv_devinfo", REFUSED)
    assert "RDMA_CM_EVENT_REJECTED" in private.run(["sh", "-c", connect], check=False).output


def test_run_works_inside_a_wrapper_that_keeps_nothing(host, tree):
    assert "uroce0" in host.run(f"env -i {tree.prefix}/bin/uroce run -- ibv_devices").stdout


@pytest.mark.parametrize("variables, options, command, sign", [
    ("LD_PRELOAD", "", REFUSED, "RDMA_CM_EVENT_REJECTED"),
    ("LD_PRELOAD", "", "ls /sys/class/infiniband", "uroce0"),
    ("LD_LIBRARY_PATH", "", f"{PYTHON} -c '{DLOPEN}'", "devices: 1"),
    ("LD_PRELOAD LD_LIBRARY_PATH", "", "ibv_devices", "uroce0"),
    ("UROCE_SOCKET", "--fault limit,max_qp=16", "ibv_devices", "uroce0"),
    ("UROCE_RUN", "--explain", REFUSED, "the connection between"),
    ("UROCE_RUN", "--strict", REFUSED, "left behind"),
], ids=["cm", "sysfs", "dlopen", "verbs", "socket", "explain", "strict"])
def test_a_wrapper_that_drops_a_variable(host, variables, options, command, sign):
    uroce = host.uroce(*options.split())
    dropping = " ".join(f"--unset={name}" for name in variables.split())
    assert sign in uroce.run(f"env {command}", check=False).output
    assert sign not in uroce.run(f"env {dropping} {command}", check=False).output


def test_starting_a_daemon_yourself(host):
    start, use = blocks("docs/daemon.md", "Starting a daemon yourself")
    cpu = min(os.sched_getaffinity(0))
    daemon = host.start(start.replace("-l 0", f"-l {cpu}").removesuffix(" &\n"))
    daemon.wait_for(lambda: host.run("uroce status --socket uroce.sock", check=False).stdout,
                    "the daemon to answer")
    assert "PORT_ACTIVE" in host.run(["sh", "-ec", use]).stdout
    assert len(host.daemon_pids()) == 1


@pytest.mark.parametrize("page, devices", [
    ("configuration.md", ["uroce0", "uroce1"]), ("congestion.md", ["senders", "sink"])])
def test_the_example_configurations(host, page, devices):
    text = re.search(r"```toml\n(.*?)```", (CHECKOUT / "docs" / page).read_text(), re.S)[1]
    listed = host.uroce("--config", host.lab.write("example.toml", text)).run("ibv_devices")
    assert re.findall(r"(\w+)\s+[0-9a-f]{16}", listed.stdout) == devices


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", PAGES[0].read_text(), re.M)
    assert sorted(CHECKOUT / page for page in listed) == PAGES[1:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_reference_is_up_to_date(host, lab, tree):
    host.run([PYTHON, lab.copy(CHECKOUT / "buildtools/document_commands.py"), ".",
              tree.prefix / "bin/uroce", tree.prefix / "bin/dpdk-uroce"])
    assert (lab.directory / "commands.md").read_text() == REFERENCE, \
        "cp build/packaging/commands.md docs/"


@pytest.mark.parametrize("command", COMMANDS)
def test_help_and_a_wrong_option(shell, command):
    text = shell.run(f"{command} --help").stdout
    assert "\nExit status:\n" in text
    assert re.search(f"^Examples?:\n  {command}( |$)", text, re.M)
    assert not re.search(r"REQUIRED|:(U?INT|FLOAT|TEXT|\{)|Positionals", text), "CLI11's notation"
    assert max(map(len, text.splitlines())) <= 80
    dashes = "--" if command == "dpdk-uroce" else ""
    assert shell.run(f"{command} {dashes} --nonesuch", check=False).returncode == 2


@pytest.mark.parametrize("command, status", [
    ("uroce status", 1),
    ("uroce LINK Up", 1),
    ("uroce run --socket absent -- true", 125),
    ("uroce run -- /", 126),
    ("uroce run -- nonesuch", 127),
    ("dpdk-uroce --config=absent", 1),
])
def test_exit_statuses(host, command, status):
    assert host.run(command, check=False).returncode == status


def test_a_second_daemon_on_one_socket(host):
    assert host.run(["dpdk-uroce", "--socket", host.daemon().socket], check=False).returncode == 3


@pytest.mark.parametrize("program", ["uroce", "dpdk-uroce"])
def test_man_finds_the_page(shell, program):
    require("man")
    path = shell.run(["man", "--where", program]).stdout.strip()
    page = shell.run(["groff", "-man", "-ww", "-Tascii", "-P-cbou", path])
    assert page.stderr == ""
    for command in COMMANDS:
        if command.split()[0] == program:
            text = shell.run(f"{command} --help").stdout
            for option in re.findall(r"^  (--[a-z-]+)", text, re.M):
                assert option in page.stdout


@pytest.mark.parametrize("line, expected", [
    ("uroce ru", "run"),
    ("uroce link ", "up down"),
    ("uroce address add --vl", "--vlan"),
    ("uroce status --json --so", "--socket"),
    ("uroce run --config my", "my.toml"),
    ("uroce run --interface l", "lo"),
    ("uroce run --seed ", ""),
    ("uroce run --explain -- ib_write_b", "ib_write_bw"),
    ("uroce peer --rem", "--remote --remote-buffer"),
    ("uroce capture my", "my.toml"),
    ("dpdk-uroce -l 0 -- --con", "--config"),
])
def test_completion(shell, tree, line, expected):
    shell.lab.write("my.toml", "")
    script = f"""source /usr/share/bash-completion/bash_completion
        source {tree.prefix}/share/bash-completion/completions/{line.split()[0]}
        COMP_LINE={shlex.quote(line)} COMP_POINT={len(line)} COMP_CWORD={line.count(" ")}
        COMP_WORDS=({shlex.join(line.split(" "))})
        _uroce
        printf '%s\\n' "${{COMPREPLY[@]}}" """
    assert set(shell.run(["bash", "-c", script]).stdout.split()) == set(expected.split())
