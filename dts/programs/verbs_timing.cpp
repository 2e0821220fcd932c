// verbs-timing CASE ARGUMENT COUNT: repeats what perftest can't time, and prints the mean seconds.
//   register BYTES          registers and deregisters a region
//   qp DEPTH                creates, connects and destroys a QP
//   post THREADS            an 8-byte WRITE; each thread has its own QP, and all share one CQ
//   post-extended THREADS   the same through ibv_wr_* and ibv_cq_ex
#include <array>
#include <atomic>
#include <cstdio>
#include <future>
#include <string>
#include <vector>

#include "verbs.hpp"

namespace {

using verbs::must;

template <class Work>
double seconds_of(Work work) {
    const uroce::Time start = uroce::Clock::now();
    work();
    return std::chrono::duration<double>(uroce::Clock::now() - start).count();
}

double time_registration(ibv_pd* pd, size_t bytes, size_t count) {
    std::vector<uint8_t> memory(bytes, 1);
    return seconds_of([&] {
               for (size_t i = 0; i < count; ++i) verbs::reg_mr(pd, memory.data(), bytes);
           }) /
           double(count);
}

double time_qps(ibv_pd* pd, uint32_t depth, size_t count) {
    const verbs::Cq cq = verbs::create_cq(pd->context, 1);
    const ibv_gid gid = verbs::query_gid(pd->context, 0);
    return seconds_of([&] {
               std::vector<verbs::Qp> qps(count);
               for (verbs::Qp& qp : qps) {
                   qp = verbs::create_qp(pd, cq.get(), IBV_QPT_RC, {depth, depth, 1, 1, 0});
                   verbs::connect(qp.get(), {gid, qp->qp_num});
               }
           }) /
           double(count);
}

// A QP that writes to itself in batches, of which the last request is signalled.
class Writer {
public:
    static constexpr uint32_t kBatch = 32;
    static constexpr uint32_t kBatchesInFlight = 4;

    Writer(ibv_pd* pd, ibv_cq_ex* cq, bool extended)
        : cq_(cq), extended_(extended), mr_(verbs::reg_mr(pd, words_.data(), sizeof words_)) {
        ibv_qp_init_attr_ex attributes{
            .send_cq = ibv_cq_ex_to_cq(cq),
            .recv_cq = ibv_cq_ex_to_cq(cq),
            .cap = {kBatch * kBatchesInFlight, 1, 1, 1, 0},
            .qp_type = IBV_QPT_RC,
            .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            .pd = pd,
            .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE};
        qp_.reset(must(ibv_create_qp_ex(pd->context, &attributes), "create a QP"));
        verbs::connect(qp_.get(), {verbs::query_gid(pd->context, 0), qp_->qp_num});
    }

    void run(size_t batches) {
        for (size_t posted = 0; completed_ < batches;) {
            if (posted < batches && posted - completed_ < kBatchesInFlight) {
                for (uint32_t i = 1; i <= kBatch; ++i) post(i == kBatch ? IBV_SEND_SIGNALED : 0);
                ++posted;
            } else {
                poll();
            }
        }
    }

private:
    void post(unsigned flags) {
        const auto id = reinterpret_cast<uintptr_t>(&completed_);
        ibv_sge source{reinterpret_cast<uintptr_t>(words_.data()), sizeof(uint64_t), mr_->lkey};
        const uint64_t target = source.addr + source.length;
        if (!extended_) {
            return verbs::post_send(qp_.get(), {.wr_id = id,
                                                .sg_list = &source,
                                                .num_sge = 1,
                                                .opcode = IBV_WR_RDMA_WRITE,
                                                .send_flags = flags,
                                                .wr = {.rdma = {target, mr_->rkey}}});
        }
        ibv_qp_ex* qp = ibv_qp_to_qp_ex(qp_.get());
        ibv_wr_start(qp);
        qp->wr_id = id;
        qp->wr_flags = flags;
        ibv_wr_rdma_write(qp, mr_->rkey, target);
        ibv_wr_set_sge(qp, source.lkey, source.addr, source.length);
        must(ibv_wr_complete(qp), "post a send");
    }

    // The completion may be another thread's.
    void poll() const {
        ibv_wc completion{};
        if (extended_) {
            ibv_poll_cq_attr attributes{};
            if (ibv_start_poll(cq_, &attributes) != 0) return;
            completion = {.wr_id = cq_->wr_id, .status = cq_->status};
            ibv_end_poll(cq_);
        } else if (ibv_poll_cq(ibv_cq_ex_to_cq(cq_), 1, &completion) != 1) {
            return;
        }
        if (completion.status != IBV_WC_SUCCESS)
            uroce::fail(EIO, "a WRITE failed: {}", ibv_wc_status_str(completion.status));
        ++*reinterpret_cast<std::atomic<size_t>*>(completion.wr_id);
    }

    ibv_cq_ex* cq_;
    bool extended_;
    std::array<uint64_t, 2> words_{};
    verbs::Mr mr_;
    verbs::Qp qp_;
    alignas(64) std::atomic<size_t> completed_ = 0;
};

double time_writes(ibv_pd* pd, uint32_t threads, size_t count, bool extended) {
    ibv_cq_init_attr_ex attributes{.cqe = threads * Writer::kBatchesInFlight};
    ibv_cq_ex* cq = must(ibv_create_cq_ex(pd->context, &attributes), "create a CQ");
    const verbs::Cq owner(ibv_cq_ex_to_cq(cq));
    std::vector<std::unique_ptr<Writer>> writers(threads);
    for (auto& writer : writers) writer = std::make_unique<Writer>(pd, cq, extended);
    const size_t batches = count / threads / Writer::kBatch + 1;
    return seconds_of([&] {
               std::vector<std::future<void>> runs;
               runs.reserve(threads);
               for (const auto& writer : writers)
                   runs.push_back(
                       std::async(std::launch::async, &Writer::run, writer.get(), batches));
               for (std::future<void>& run : runs) run.get();
           }) /
           double(batches * threads * Writer::kBatch);
}

double time_case(std::string_view name, size_t argument, size_t count) {
    if (argument == 0 || count == 0) uroce::fail(EINVAL, "ARGUMENT and COUNT must be positive");
    const verbs::Context context = verbs::open_device();
    const verbs::Pd pd = verbs::alloc_pd(context.get());
    if (name == "register") return time_registration(pd.get(), argument, count);
    if (name == "qp") return time_qps(pd.get(), argument, count);
    if (name == "post") return time_writes(pd.get(), argument, count, false);
    if (name == "post-extended") return time_writes(pd.get(), argument, count, true);
    uroce::fail(EINVAL, "'{}' is not a case", name);
}

}  // namespace

int main(int argc, char** argv) try {
    if (argc != 4) uroce::fail(EINVAL, "usage: verbs-timing CASE ARGUMENT COUNT");
    fmt::print("{}\n", time_case(argv[1], std::stoul(argv[2]), std::stoul(argv[3])));
    return 0;
} catch (const std::exception& error) {
    std::fprintf(stderr, "verbs-timing: %s\n", error.what());
    return 1;
}
