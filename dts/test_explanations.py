"""Mistakes made through the real verbs, and what `--explain`, `--strict` and `status` say."""

import grp
import os
import re

import pytest

from framework.uroce import Uroce

STRICT = 3

# Each mistake of dts/programs/verbs_mistakes.cpp, and a part of its explanation. {NAME} is a value
# that the program prints, and * is anything.
MISUSES = {
    "remote-write-without-local": "ibv_reg_mr: remote write * needs IBV_ACCESS_LOCAL_WRITE",
    "register-unmapped": "ibv_reg_mr: the 64 bytes at 0x1000 are not all mapped",
    "register-read-only": "ibv_reg_mr: the 64 bytes at {local} are not all mapped and writable",
    "empty-cq": "ibv_create_cq: cqe is 0",
    "huge-cq": "ibv_create_cq: cqe is 1073741824, above max_cqe",
    "huge-send-queue": "ibv_create_qp: max_send_wr is 1000000, above max_qp_wr",
    "huge-gather-list": "ibv_create_qp: max_send_sge is 1000, above max_sge",
    "qp-without-cq": "ibv_create_qp: the CQ is missing",
    "destroy-busy-cq": "destroy CQ: it is still in use",
    "destroy-busy-pd": "destroy PD: it is still in use by 4 other objects",
    "port-zero": "ibv_query_port: port_num is 0; the only port is 1",
    "gid-past-the-table": "query GID: index 9999 is past the table's",
    "multicast-on-rc": "QP {a} is RC; only UD has multicast",
    "leak": "left behind 1 MR, 1 PD on uroce0",

    "skip-init": "modify QP {a} RESET to RTR: there is no such transition",
    "missing-attribute": "modify QP {a} INIT to RTR: IBV_QP_MIN_RNR_TIMER is missing",
    "extra-attribute": "modify QP {a} RESET to INIT: IBV_QP_QKEY is not allowed",
    "second-port": "modify QP {a} RESET to INIT: port_num is 2",
    "unknown-mtu": "modify QP {a} INIT to RTR: path_mtu is 7, outside 1 to 5",
    "too-many-reads": "modify QP {a} INIT to RTR: max_dest_rd_atomic is 255",
    "too-many-retries": "modify QP {a}: retry_cnt is 10, above 7, and counts as 2",
    "no-grh": "modify QP {a}: is_global is 0, but RoCE needs a GRH",
    "empty-gid-entry": "modify QP {a}: GID index 9 is an empty entry",
    "mixed-ip-versions": "modify QP {a}: destination fe80:* is not in the family of source GID 1",

    "send-before-rts": "post send to QP {a}: it is in RESET, not yet RTS",
    "receive-in-reset": "ibv_post_recv: QP {b} is in RESET, not yet INIT",
    "send-after-reset": "post send to QP {a}: it is in RESET, not yet RTS",
    "unknown-opcode": "post send to QP {a}: the device has no opcode 31",
    "extended-opcode": "post send to QP {a}: opcode 15 needs its ibv_wr_* function",
    "write-on-ud": "QP {a}: UD QPs do not offer ibv_wr_opcode 0",
    "handle-of-other-pd": "QP {a}: UD SEND * has address handle *, which belongs to another PD",
    "spare-send-slots": "QP {a}: 4 outstanding requests are more than the max_send_wr of 3",
    "spare-receive-slots": "ibv_post_recv: 2 outstanding requests are more than the 1 that",
    "spare-srq-slots": "ibv_post_srq_recv: 5 outstanding requests are more than the 4 that",
    "spare-cq-entries": "more completions wait in a CQ than the 2 that were asked for",
    "spare-inline-bytes": "QP {a}: 60 inline bytes are more than the max_inline_data of 0",
    "too-many-sges": "post send to QP {a}: num_sge is 20, above max_send_sge 1",
    "too-much-inline": "post send to QP {a}: 5000 bytes are inline; max_inline_data is",
    "read-on-uc": "QP {a}: UC QPs do not offer ibv_wr_opcode 4",
    "too-many-receive-sges": "ibv_post_recv: num_sge is 20, above the queue's 1",
    "receive-beside-srq": "ibv_post_recv: QP {b} has an SRQ; post to that",
    "no-address-handle": "post send to QP {a}: a datagram has no address handle",
    "cq-overrun": "a CQ overran: all its * entries were waiting to be polled",

    "wrong-lkey": "QP {a}: SEND of 512 bytes: SGE 0 * has key 0xbad00, which names no MR",
    "gather-past-the-end": "SGE 0 of 8197 bytes at {local} ends 5 bytes past MR {lkey}",
    "read-into-read-only": "QP {a}: READ * needs IBV_ACCESS_LOCAL_WRITE, which MR {lkey} lacks",
    "wrong-rkey": "QP {b}: refused * at {remote} has key 0xbad00, which names no MR",
    "write-past-the-end": "QP {b}: * WRITE of 512 bytes at * ends 12 bytes past MR {rkey}",
    "read-before-the-start": "QP {b}: * READ of 512 bytes at * starts 3 bytes before MR {rkey}",
    "region-lacks-right": "QP {b}: * needs IBV_ACCESS_REMOTE_WRITE, which MR {rkey} lacks",
    "region-of-other-pd": "QP {b}: * has key {rkey}, which belongs to another PD",
    "misaligned-atomic": "QP {b}: refused atomic *: address 0x*4 is not 8-byte aligned",
    "short-atomic": "post send to QP {a}: an atomic writes 8 bytes, and its SGE has 4",
    "atomic-without-result": "QP {a}: an atomic needs 8 bytes for its result, not 0",
    "immediate-with-wrong-rkey": "QP {b}: refused * has key 0xbad00, which names no MR",
    "empty-bind": "QP {a}: a type 2 window cannot be bound to 0 bytes",
    "short-receive": "QP {b}: refused SEND *: it needs 512 bytes, and receive 0x7 holds 100",
    "wrong-receive-lkey": "QP {b}: * in receive 0x7, SGE 0 * has key 0xbad00, which names no MR",

    "qp-lacks-right": "QP {b}: refused READ *: qp_access_flags lacks IBV_ACCESS_REMOTE_READ",
    "different-mtus": "QP {b}: refused WRITE *: it carries 2048 bytes, and the path MTU is 1024",
    "huge-datagram": "QP {a}: UD SEND of 5000 bytes is above the port's active MTU of 4096",
}
# A correct program can meet these too, so --strict lets them pass.
MISHAPS = {
    "never-signaled": "QP {a}: all 16 slots of its send queue are taken; only polling a signaled",
    "no-receive": "QP {a}: RNR retries exceeded: QP {b} at * had no receive posted",
    "different-psns": "QP {b}: WRITE (opcode 0x0a, PSN 500) * PSN 0 was expected",
    "peer-not-ready": "QP {b}: dropped WRITE *: the QP is in state RESET",
    "wrong-qp-number": "uroce0 dropped a frame from * to QP 999999 at *: there is no such QP",
    "different-gids": "QP {b}: dropped * it went to fe80:*, and the QP's path is from 127.0.0.1",
    "different-types": "QP {b}: dropped WRITE *: this UC QP takes no such opcode",
    "no-room-for-grh": "it needs 552 bytes with its 40-byte header, and receive 0x7 holds 512",
    "wrong-qkey": "QP {b}: dropped SEND *: its Q_Key is 0x1234, and the QP's is 0x11111111",
}


@pytest.fixture(scope="module")
def program(tree):
    return tree.program("verbs-mistakes")


@pytest.fixture(scope="module")
def uroce(module_lab):
    return module_lab.host().uroce().hold()


@pytest.mark.parametrize("mistake", MISUSES | MISHAPS)
def test_the_explanation_names_the_cause(uroce, program, mistake):
    process = uroce.using("--explain", "--strict").run([program, mistake], check=False)
    assert process.returncode == (STRICT if mistake in MISUSES else 0), process.report()
    values = dict(word.split("=") for word in process.stdout.split())
    wanted = (MISUSES | MISHAPS)[mistake].format(**values)
    pattern = ".*".join(map(re.escape, wanted.split("*")))
    assert re.search(f"^uroce: .*{pattern}", process.stderr, re.M), process.report()
    assert any(re.search(pattern, entry["text"]) for entry in uroce.status()["explanations"])


def test_nothing_is_said_of_a_correct_program(uroce, program):
    assert uroce.using("--explain", "--strict").run([program, "none"]).stderr == ""


def test_explain_alone_leaves_the_exit_status(uroce, program):
    assert "left behind" in uroce.using("--explain").run([program, "leak"]).stderr
    assert uroce.run([program, "leak"]).stderr == ""


def test_strict_lists_the_misuses_of_every_child(uroce, program):
    script = f"{program} empty-cq; {program} no-receive; {program} leak"
    process = uroce.using("--strict").run(["sh", "-ec", script], check=False)
    assert process.returncode == STRICT
    assert re.fullmatch(r"uroce: --strict found 2 problems:\n  ibv_create_cq: cqe is 0\n"
                        r"  process \d+ left behind 1 MR, 1 PD on uroce0\n", process.stderr)


def test_strict_keeps_the_programs_own_failure(uroce, program):
    process = uroce.using("--strict").run(["sh", "-c", f"{program} leak; exit 9"], check=False)
    assert process.returncode == 9
    assert "left behind" in process.stderr


def test_a_run_hears_nothing_of_another(uroce, program):
    bystander = uroce.machine.start("uroce run --explain --strict -- sh -c 'echo ready; cat'",
                                    stdin=True)
    bystander.expect("^ready")
    uroce.run([program, "wrong-rkey"])
    bystander.close_stdin()
    assert bystander.wait().stderr == ""


def test_a_user_sees_nothing_of_anothers(host, program):
    if os.geteuid() != 0:
        pytest.skip("only root can be two users")
    group = grp.getgrgid(int(host.run("id -g").stdout)).gr_name
    owner = host.daemon(f'group = "{group}"', root=True)
    user = Uroce(host, env=owner.env)
    host.start("uroce peer --remote 127.0.0.1 --qpn 99", env=owner.env, root=True).expect("^ready")
    for mistake in "write-past-the-end", "wrong-qp-number":
        owner.run([program, mistake])
    user.run([program, "empty-cq"])

    def seen_by(viewer):
        status = viewer.status()
        return [entry["text"] for entry in status["explanations"]], status["devices"][0]["qps"]

    assert seen_by(user) == (["ibv_create_cq: cqe is 0"], [])
    texts, qps = seen_by(owner)
    assert len(texts) > 3 and len(qps) == 1
    for command in "capture /dev/null", "fault add drop":
        assert "only root" in user.control(command, check=False).stderr


def test_a_flood_is_cut_short_but_counted(uroce, program):
    process = uroce.using("--explain", "--strict").run([program, "flood"], check=False)
    assert "--strict found 1000 problems" in process.stderr
    shown = process.stderr.count("uroce: ibv_create_cq")
    skipped = sum(map(int, re.findall(r"\((\d+) more came too fast", process.stderr)))
    assert skipped > 0 and shown + skipped == 1000


def test_a_rejected_connection_says_why(uroce):
    process = uroce.using("--explain").run("rping -c -a 127.0.0.1 -p 7777 -C 1", check=False)
    assert re.search(r"uroce: .*listen.*7777", process.stderr), process.report()
