"""Our libibverbs inside programs: its symbols, ways to load it, forks, threads and sanitizers."""

import itertools
import os
import re
import subprocess

import pytest

from framework.lab import CACHE, newer_rdma_core, require
from framework.process import wait_until
from framework.rdma_cm import run_rping
from framework.runner import run_pair
from framework.uroce import Uroce
from framework.workspace import PYTHON

# Why the stock library may keep an export, as NAME@VERSION.
SAFE = {
    "takes no object": r"""
        ibv_\w+_str@ | ibv_rate_to_(mbps|mult)@ | (mbps|mult)_to_ibv_rate@ | ibv_copy_\w+_kern@
        | ibv_(do|dont)fork_range@ | ibv_get_sysfs_path@ | ibv_read_sysfs_file@
        | ibv_register_driver@""",
    "is what a provider calls on its own devices": r"""
        (ibv_cmd_\w+ | _*verbs_\w+ | execute_ioctl | __ioctl_final_num_attrs | ibv_dmabuf_heap_\w+
         | ibv_read_ibdev_sysfs_file)@@IBVERBS_PRIVATE""",
    "is an old version, which calls the current one by name": r"\w+@IBVERBS_1\.0$",
}


def output_of(*argv):
    return subprocess.run(argv, check=True, capture_output=True, text=True).stdout


def exports(library):
    rows = map(str.split, output_of("nm", "-D", "--defined-only", library).splitlines())
    return {name for _, kind, name in rows if kind != "A"}


@pytest.fixture(scope="module")
def nic(module_lab):
    return module_lab.host().daemon()


@pytest.fixture(scope="module")
def newer(module_lab):
    return newer_rdma_core(module_lab)


@pytest.mark.parametrize("release", ["installed", "newer"])
def test_every_export_is_ours_or_safe(request, tree, release):
    stock = request.getfixturevalue("newer") / "lib/libibverbs.so.1" if release == "newer" \
        else tree.prefix / "lib/uroce/libibverbs-stock.so.1"
    ours = exports(tree.prefix / "lib/uroce/libibverbs.so.1")
    assert "ibv_open_device@@IBVERBS_1.1" in ours & exports(stock)
    # A name of ours without a version serves them all.
    left = {name for name in exports(stock) - ours if name.split("@")[0] not in ours}
    assert not {name for name in left
                if not any(re.match(pattern, name, re.VERBOSE) for pattern in SAFE.values())}

    def versions(library):
        return set(re.findall(r" A (IBVERBS_\S+)", output_of("nm", "-D", library)))
    assert versions(stock) <= versions(tree.prefix / "lib/uroce/libibverbs.so.1")


@pytest.mark.parametrize("name", ["libibverbs.so.1", "liburoce-preload.so"])
def test_a_shim_neither_needs_nor_exports_a_cpp_library(tree, name):
    shim = tree.prefix / "lib/uroce" / name
    needed = re.findall(r"NEEDED +(\S+)\.so", output_of("objdump", "-p", shim))
    assert "libc" in needed
    assert {name for name in needed if not name.startswith("ld-")} <= {
        "libc", "libm", "libgcc_s", "libibverbs-stock"}
    assert not [name for name in exports(shim) if name.startswith(("_Z", "__cxa", "__gxx"))]


# GCC's ASan doesn't hold its allocator's locks across a fork, so it skips the one among threads.
@pytest.mark.parametrize("program, case", [
    *itertools.product(["verbs-processes", "verbs-processes-asan"],
                       ["fork", "exec", "threads", "shared-qp"]),
    ("verbs-processes", "fork-among-threads")])
def test_processes_and_threads(nic, tree, program, case):
    assert nic.run([tree.program(program), case]).output == ""
    wait_until(lambda: not any(nic.device()["objects"].values()), "the objects to go")


def test_a_child_outlives_its_parent(nic, tree):
    parent = nic.run([tree.program("verbs-processes"), "orphan"])
    assert wait_until(lambda: parent.output, "the child's word") == "the child is done\n"


def test_address_sanitizer_still_sees_errors(nic, tree):
    failed = nic.run([tree.program("verbs-processes-asan"), "use-after-free"],
                     env={"ASAN_OPTIONS": "symbolize=0"}, check=False)
    assert "heap-use-after-free" in failed.stderr


@pytest.mark.parametrize("compiler, sanitizer", [("clang-22", "address"), ("gcc", "thread")])
def test_other_sanitizers(lab, host, compiler, sanitizer):
    """Clang's runtime is part of the program, so its allocator comes before our preloads."""
    require(compiler)
    source = lab.write("open.c", """#include <infiniband/verbs.h>
        int main(void) {
            static char bytes[8];
            struct ibv_device** devices = ibv_get_device_list(NULL);
            struct ibv_context* context = ibv_open_device(devices[0]);
            struct ibv_pd* pd = ibv_alloc_pd(context);
            struct ibv_mr* region = ibv_reg_mr(pd, bytes, sizeof bytes, 0);
            ibv_free_device_list(devices);
            return ibv_dereg_mr(region) || ibv_dealloc_pd(pd) || ibv_close_device(context);
        }""")
    host.run([compiler, f"-fsanitize={sanitizer}", source, "-libverbs", "-o", "open"])
    # TSan cannot start with some kernels' address randomization.
    assert host.uroce().run("setarch --addr-no-randomize ./open").output == ""


def test_thread_sanitizer_still_sees_races(lab, host):
    """Its report unmaps memory, at a moment when no lock of the program's can be taken."""
    source = lab.write("race.c", """#include <infiniband/verbs.h>
        #include <unistd.h>
        static volatile int word;
        static void* store(void* unused) { return word = 1, unused; }
        int main(void) {
            struct ibv_pd* pd = ibv_alloc_pd(ibv_open_device(ibv_get_device_list(NULL)[0]));
            pthread_t thread;
            if (!ibv_reg_mr(pd, (void*)&word, sizeof word, 0)) return 1;
            pthread_create(&thread, NULL, store, NULL);
            usleep(100000);
            store(NULL);
            return pthread_join(thread, NULL);
        }""")
    host.run(["gcc", "-g", "-fsanitize=thread", source, "-libverbs", "-o", "race"])
    failed = host.uroce().run("setarch --addr-no-randomize ./race", check=False)
    assert "SUMMARY: ThreadSanitizer: data race" in failed.stderr


DLOPEN = """import ctypes, os, sys
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_void_p
libc = ctypes.CDLL(None)
libc.dlopen.restype = libc.dlvsym.restype = c_void_p
for _ in range(2):
    library = c_void_p(libc.dlopen(sys.argv[1].encode(), os.RTLD_NOW | int(sys.argv[2])))
    def call(name, result, argument):
        address = libc.dlvsym(library, name.encode(), b"IBVERBS_1.1")
        return CFUNCTYPE(result, c_void_p)(address)(argument)
    device = call("ibv_get_device_list", POINTER(c_void_p), None)[0]
    print(call("ibv_get_device_name", c_char_p, device).decode(),
          call("ibv_close_device", c_int, call("ibv_open_device", c_void_p, device)),
          call("ibv_port_state_str", c_char_p, 4).decode())
    libc.dlclose(library)
"""


@pytest.mark.parametrize("prefix", [[], ["env", "--unset=LD_PRELOAD"]], ids=["", "no-preload"])
@pytest.mark.parametrize("name, flags", [
    ("libibverbs.so.1", 0), ("libibverbs.so", 0), ("libibverbs.so.1", os.RTLD_DEEPBIND)])
def test_dlopen(nic, prefix, name, flags):
    assert nic.run([*prefix, PYTHON, "-c", DLOPEN, name, flags]).stdout == "uroce0 0 active\n" * 2


@pytest.fixture
def activated(nic, newer):
    """Runs commands with the newer rdma-core's programs first on the path."""
    path = f"{newer}/bin:{nic.machine.lab.environment['PATH']}"
    return Uroce(nic.machine, env={**nic.env, "PATH": path})


def test_newer_devinfo(nic, newer):
    text = nic.run([newer / "bin/ibv_devinfo", "-v"]).stdout
    assert re.search(r"state:\s+PORT_ACTIVE", text) and "::ffff:127.0.0.1, RoCE v2" in text


@pytest.mark.parametrize("kind", ["rc", "uc", "ud", "srq", "xsrq"])
def test_newer_pingpong_meets_the_installed_one(nic, activated, kind):
    for end in run_pair(activated, nic, f"ibv_{kind}_pingpong -g 1 -n 20"):
        assert re.search("20 iters in|success", end.stdout)


def test_newer_connection_manager(nic, activated):
    run_rping(activated, nic, "127.0.0.1")
    run_rping(nic, activated, "127.0.0.1")


def test_a_provider_finds_its_own_private_symbols(nic, newer, activated):
    """Such as libmlx5, which perftest, UCX and NCCL load whatever the device."""
    load = [PYTHON, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])"]
    provider = newer / "lib/libmlx5.so.1"
    assert "IBVERBS_PRIVATE" in nic.run([*load, provider], check=False).stderr
    activated.run([*load, provider])
    activated.run([*load, "libmlx5.so.1"])


NEWER_VERBS = """#include <assert.h>
#include <infiniband/mlx5dv.h>
int main(void) {
    struct ibv_device* device = ibv_get_device_list(NULL)[0];
    assert(!mlx5dv_is_supported(device));
    struct ibv_context* context = ibv_open_device(device);
    struct ibv_pd* pd = ibv_alloc_pd(context);
    struct ibv_buf* handle;
    char* bytes = ibv_alloc_buf(pd, 5000, &handle);
    assert(!ibv_reg_buf_mr(pd, handle, bytes + 1, 5000, 0) && errno == EINVAL);
    assert(ibv_dereg_mr(ibv_reg_buf_mr(pd, handle, bytes + 1, 4999, 0)) == 0);
    struct ibv_pd* parent = ibv_alloc_parent_domain(context, &(struct ibv_parent_domain_init_attr){
        .pd = pd, .comp_mask = IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC});
    assert(parent && !ibv_reg_buf_mr(parent, handle, bytes, 5000, 0) && errno == EINVAL);
    assert(ibv_dealloc_pd(parent) == 0);

    struct ibv_mr_init_attr wanted = {.length = 5000, .addr = bytes, .iova = 4096, .buf = handle,
                                      .access = IBV_ACCESS_ON_DEMAND};
    wanted.comp_mask = IBV_REG_MR_MASK_FD;
    assert(!ibv_reg_mr_ex(pd, &wanted) && errno == EOPNOTSUPP);
    wanted.comp_mask = IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_IOVA | IBV_REG_MR_MASK_BUF;
    struct ibv_sge at_iova = {4096, 5000, ibv_reg_mr_ex(pd, &wanted)->lkey};
    assert(ibv_advise_mr(pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, &at_iova, 1) == 0);
    ibv_free_buf(handle);

    assert(!ibv_alloc_dmah(context, &(struct ibv_dmah_init_attr){0}) && errno == EOPNOTSUPP);
    assert(ibv_query_comp_cntr_caps(context, &(struct ibv_comp_cntr_caps){0}) == EOPNOTSUPP);
    assert(ibv_wr_opcode_str(IBV_WR_SEND));

    // A QP that is connected to itself, for verbs whose place in ibv_qp_ex is new.
    static uint64_t word, value = 0x0102030405060708;
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_FLUSH_GLOBAL;
    uint32_t key = ibv_reg_mr(pd, &word, 8, access)->rkey;
    struct ibv_cq* cq = ibv_create_cq(context, 2, NULL, NULL, 0);
    struct ibv_qp* qp = ibv_create_qp_ex(context, &(struct ibv_qp_init_attr_ex){
        .send_cq = cq, .recv_cq = cq, .cap = {2}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1, .pd = pd,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .send_ops_flags = IBV_QP_EX_WITH_FLUSH | IBV_QP_EX_WITH_ATOMIC_WRITE});
    struct ibv_qp_attr to = {
        .port_num = 1, .qp_access_flags = access, .path_mtu = IBV_MTU_1024, .max_rd_atomic = 1,
        .max_dest_rd_atomic = 1, .dest_qp_num = qp->qp_num,
        .ah_attr = {.grh = {.sgid_index = 1, .hop_limit = 1}, .is_global = 1, .port_num = 1}};
    ibv_query_gid(context, 1, 1, &to.ah_attr.grh.dgid);
    const int masks[] = {
        IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MIN_RNR_TIMER |
            IBV_QP_MAX_DEST_RD_ATOMIC,
        IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
            IBV_QP_MAX_QP_RD_ATOMIC};
    for (to.qp_state = IBV_QPS_INIT; to.qp_state <= IBV_QPS_RTS; ++to.qp_state)
        assert(ibv_modify_qp(qp, &to, IBV_QP_STATE | masks[to.qp_state - IBV_QPS_INIT]) == 0);

    struct ibv_qp_ex* ex = ibv_qp_to_qp_ex(qp);
    ibv_wr_start(ex);
    ibv_wr_flush(ex, key, (uintptr_t)&word, 8, 0, IBV_FLUSH_RANGE);
    assert(ibv_wr_complete(ex) == EINVAL);
    ibv_wr_start(ex);
    ibv_wr_atomic_write(ex, key, (uintptr_t)&word, &value);
    ibv_wr_flush(ex, key, 0, SIZE_MAX, IBV_FLUSH_GLOBAL, IBV_FLUSH_MR);
    assert(ibv_wr_complete(ex) == 0);
    struct ibv_wc done[2];
    for (int got = 0; got < 2;) got += ibv_poll_cq(cq, 1, &done[got]);
    assert(!done[0].status && done[0].opcode == IBV_WC_ATOMIC_WRITE && word == value);
    assert(!done[1].status && done[1].opcode == IBV_WC_FLUSH);
}"""


def test_newer_verbs(nic, newer):
    """The program names its library by a run path alone."""
    lab = nic.machine.lab
    program = lab.directory / "newer-verbs"
    output_of("gcc", lab.write("newer.c", NEWER_VERBS), f"-I{CACHE}/rdma-core/include",
              f"-L{newer}/lib", f"-Wl,-rpath,{newer}/lib", "-libverbs", "-lmlx5", "-o", program)
    nic.run([program])
    nic.run(["uroce", "run", "--", program])
