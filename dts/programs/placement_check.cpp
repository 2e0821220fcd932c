// Checks ATOMIC WRITE and FLUSH, the specification's memory placement extensions. It uses plain
// libibverbs, so either end can be any device that has them. The client makes the requests.
//
//     placement-check CASE MEMORY COUNT GID [SERVER]
#include <atomic>
#include <cstring>

#include "abi/flush.hpp"
#include "cases.hpp"
#include "verbs_check/exchange.hpp"
#include "verbs_check/memory.hpp"

namespace {

using namespace verbs;
using namespace uroce::abi;
using verbs_check::Options;

// More than the QPs' max_rd_atomic.
constexpr uint32_t kDepth = 48;
constexpr uint8_t kReadsAndAtomics = 4;
// Each block takes several packets. The server's memory is a word, then the blocks.
constexpr uint32_t kBlockWords = 400;
constexpr uint32_t kBlocks = kDepth / 3;
constexpr uint32_t kWord = sizeof(uint64_t);
constexpr uint32_t kBlockSize = kBlockWords * kWord;
constexpr uint32_t kSize = kWord + kBlocks * kBlockSize;

constexpr int kWritable = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
constexpr int kFlushable = kWritable | kAccessFlushGlobal;

// Both ends, and the memory that each has.
struct Run {
    const Options& options;
    std::span<uint64_t> words;
    int paging = 0;  // or IBV_ACCESS_ON_DEMAND
    verbs_check::Exchange peer{options};
    Context context = open_device();
    Pd pd = alloc_pd(context.get());

    std::span<uint64_t> block(uint32_t index) const {
        return words.subspan(1 + index * kBlockWords, kBlockWords);
    }
};

struct Rights {
    int qp = kFlushable | kAccessFlushPersistent;
    int region = kFlushable;
};

// An error ends a connection, so each check has one of its own. The memory starts as zeroes.
class Connection {
public:
    Connection(Run& run, uint64_t operations, Rights rights = {})
        : cq_(create_cq(run.context.get(), kDepth)),
          region_(reg_mr(run.pd.get(), run.words.data(), kSize, rights.region | run.paging)) {
        std::ranges::fill(run.words, 0);
        ibv_qp_init_attr_ex wanted{
            .send_cq = cq_.get(),
            .recv_cq = cq_.get(),
            .cap = {kDepth, 1, 1, 1, 0},
            .qp_type = IBV_QPT_RC,
            .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
            .pd = run.pd.get(),
            .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | operations};
        qp_.reset(must(ibv_create_qp_ex(run.context.get(), &wanted), "create a QP"));
        ex_ = static_cast<QpEx*>(must(ibv_qp_to_qp_ex(qp_.get()), "get the extended QP"));
        const int gid_index = static_cast<int>(run.options.gid_index);
        connect(
            qp_.get(),
            run.peer.trade(Endpoint{query_gid(run.context.get(), gid_index), qp_->qp_num}),
            {.gid_index = gid_index, .reads_and_atomics = kReadsAndAtomics, .access = rights.qp});
        address = run.peer.trade(reinterpret_cast<uint64_t>(run.words.data()));
        key = run.peer.trade(region_->rkey);
    }

    // Each of these posts a request. Offsets are in bytes, from the start of the memory.
    void write(uint64_t offset) {
        post(IBV_WC_RDMA_WRITE, [&] {
            ibv_wr_rdma_write(ex_, key, address + offset);
            ibv_wr_set_sge(ex_, region_->lkey, reinterpret_cast<uint64_t>(region_->addr) + offset,
                           kBlockSize);
        });
    }
    void atomic_write(uint64_t offset, uint64_t value) {
        post(IBV_WC_ATOMIC_WRITE, [&] {
            ibv_wr_atomic_write(ex_, key, address + offset, &value);
            // The call has taken a copy.
            std::atomic_ref(value).store(~value);
        });
    }
    void flush(uint64_t offset, size_t length, uint8_t level = kFlushRange,
               uint8_t type = kFlushGlobal) {
        post(kWcFlush, [&] { ex_->wr_flush(ex_, key, address + offset, length, type, level); });
    }

    // Takes the completions of all that was posted, and returns the first failure among them.
    ibv_wc_status finish() {
        ibv_wc_status status = IBV_WC_SUCCESS;
        for (size_t i = 0; i < opcodes_.size(); ++i) {
            const ibv_wc completion = wait_completion(cq_.get());
            REQUIRE(completion.wr_id == i);
            if (status == IBV_WC_SUCCESS) status = completion.status;
            if (status != IBV_WC_SUCCESS) continue;
            REQUIRE(completion.opcode == opcodes_[i]);
            if (completion.opcode == IBV_WC_ATOMIC_WRITE) REQUIRE(completion.byte_len == kWord);
        }
        opcodes_.clear();
        return status;
    }

    // Of the peer's memory.
    uint64_t address = 0;
    uint32_t key = 0;

private:
    template <class Build>
    void post(ibv_wc_opcode opcode, Build build) {
        ibv_wr_start(ex_);
        ex_->wr_id = opcodes_.size();
        ex_->wr_flags = IBV_SEND_SIGNALED;
        build();
        must(ibv_wr_complete(ex_), "post a request");
        opcodes_.push_back(opcode);
    }

    Cq cq_;
    Mr region_;
    Qp qp_;
    QpEx* ex_;
    std::vector<ibv_wc_opcode> opcodes_;
};

// Its bytes all differ from each other, and from those of the number before.
constexpr uint64_t value_of(uint8_t number) {
    return 0x0101010101010101 * number ^ 0x0102030405060708;
}

constexpr uint64_t offset_of_block(uint32_t index) { return kWord + index * kBlockSize; }

bool holds_only(std::span<const uint64_t> words, uint64_t value) {
    return std::ranges::count(words, value) == std::ssize(words);
}

// Every second word gets a value, and those between stay as they were.
void write_words(Run& run) {
    Connection connection(run, IBV_QP_EX_WITH_ATOMIC_WRITE);
    for (uint32_t round = 0; round < run.options.rounds; ++round) {
        if (run.peer.is_client()) {
            for (uint32_t i = 0; i < kDepth; ++i)
                connection.atomic_write(2ULL * i * kWord, value_of(round + i));
            REQUIRE(connection.finish() == IBV_WC_SUCCESS);
        }
        run.peer.barrier();
        for (size_t i = 0; !run.peer.is_client() && i < kDepth; ++i)
            REQUIRE(run.words[2 * i] == value_of(round + i) && run.words[2 * i + 1] == 0);
        run.peer.barrier();
    }
}

// Shows `see` each new value of the word, until it returns true.
template <class See>
void spin_on(uint64_t& word, See see) {
    // On a machine with few cores, the device needs this one now and then.
    constexpr uint32_t kLoadsPerYield = 4096;
    const uroce::Time deadline = uroce::Clock::now() + std::chrono::seconds(100);
    for (uint64_t last = 0; uroce::Clock::now() < deadline; sched_yield()) {
        for (uint32_t i = 0; i < kLoadsPerYield; ++i) {
            const uint64_t now = std::atomic_ref(word).load(std::memory_order_acquire);
            if (now != std::exchange(last, now) && see(now)) return;
        }
    }
    uroce::fail(ETIMEDOUT, "the last value never came");
}

// The server spins on a word that the client keeps writing.
void never_torn(Run& run) {
    constexpr uint64_t kLast = UINT64_MAX;
    Connection connection(run, IBV_QP_EX_WITH_ATOMIC_WRITE);
    if (run.peer.is_client()) {
        for (uint32_t round = 0; round < run.options.rounds; ++round) {
            for (uint32_t i = 0; i < kDepth; ++i) connection.atomic_write(0, value_of(round + i));
            REQUIRE(connection.finish() == IBV_WC_SUCCESS);
        }
        connection.atomic_write(0, kLast);
        REQUIRE(connection.finish() == IBV_WC_SUCCESS);
    } else {
        uint64_t seen = 0;
        spin_on(run.words[0], [&](uint64_t value) {
            if (value != kLast && value != value_of(value ^ value_of(0)))
                uroce::fail(EPROTO, "the word was torn: {:#018x}", value);
            ++seen;
            return value == kLast;
        });
        fmt::print("saw {} values\n", seen);
    }
    run.peer.barrier();
}

// Once a FLUSH has completed, the server sees the WRITEs before it.
void flush_writes(Run& run) {
    Connection connection(run, kQpExWithFlush);
    for (uint32_t round = 0; round < run.options.rounds; ++round) {
        if (run.peer.is_client()) {
            std::ranges::fill(run.words, value_of(round));
            for (uint32_t i = 0; i < kBlocks; ++i) {
                connection.write(offset_of_block(i));
                connection.flush(offset_of_block(i), kBlockSize);
            }
            connection.flush(0, kSize);
            connection.flush(kWord, 0);
            // For a whole region, the address and the length count for nothing.
            connection.flush(-connection.address, 0, kFlushRegion);
            connection.flush(1ULL << 40, 12345678, kFlushRegion);
            REQUIRE(connection.finish() == IBV_WC_SUCCESS);
        }
        run.peer.barrier();
        if (!run.peer.is_client())
            REQUIRE(run.words[0] == 0 && holds_only(run.words.subspan(1), value_of(round)));
        run.peer.barrier();
    }
}

// What the two are for: write a log's record, flush it, then move the log's tail, without waiting.
void append_to_log(Run& run) {
    Connection connection(run, kQpExWithFlush | IBV_QP_EX_WITH_ATOMIC_WRITE);
    for (uint32_t round = 0; round < run.options.rounds; ++round) {
        if (run.peer.is_client()) {
            std::ranges::fill(run.words, value_of(round));
            for (uint32_t i = 0; i < kBlocks; ++i) {
                connection.write(offset_of_block(i));
                connection.flush(offset_of_block(i), kBlockSize);
                connection.atomic_write(0, i + 1);
            }
            REQUIRE(connection.finish() == IBV_WC_SUCCESS);
        } else {
            spin_on(run.words[0], [&](uint64_t tail) {
                REQUIRE(tail <= kBlocks && holds_only(run.block(tail - 1), value_of(round)));
                return tail == kBlocks;
            });
            // A duplicate that was carried out again would bring the tail back.
            run.words[0] = 0;
        }
        run.peer.barrier();
        if (!run.peer.is_client()) REQUIRE(run.words[0] == 0);
        run.peer.barrier();
    }
}

struct Mistake {
    const char* name;
    ibv_wc_status status;
    void (*post)(Connection&);
    Rights rights;
};

void make_mistakes(Run& run, uint64_t operations, std::initializer_list<Mistake> mistakes) {
    for (const Mistake& mistake : mistakes) {
        Connection connection(run, operations, mistake.rights);
        if (run.peer.is_client()) {
            mistake.post(connection);
            if (const ibv_wc_status status = connection.finish(); status != mistake.status)
                uroce::fail(EPROTO, "{} gives: {}", mistake.name, ibv_wc_status_str(status));
        }
        run.peer.barrier();
        REQUIRE(holds_only(run.words, 0));
    }
}

void atomic_write_errors(Run& run) {
    const auto plain = [](Connection& to) { to.atomic_write(0, 1); };
    constexpr int kAllButWrite = kAllAccess & ~IBV_ACCESS_REMOTE_WRITE;
    make_mistakes(
        run, IBV_QP_EX_WITH_ATOMIC_WRITE,
        {{"a misaligned word", IBV_WC_REM_INV_REQ_ERR, [](auto& to) { to.atomic_write(4, 1); }},
         {"a word past the end", IBV_WC_REM_ACCESS_ERR,
          [](auto& to) { to.atomic_write(kSize, 1); }},
         {"a wrong key", IBV_WC_REM_ACCESS_ERR, [](auto& to) { ++to.key, to.atomic_write(0, 1); }},
         {"a region without the right", IBV_WC_REM_ACCESS_ERR, plain, {.region = kAllButWrite}},
         {"a QP without the right", IBV_WC_REM_INV_REQ_ERR, plain, {.qp = kAllButWrite}}});
}

// For a server whose memory uroce cannot reach with a single store.
void no_single_store(Run& run) {
    make_mistakes(
        run, IBV_QP_EX_WITH_ATOMIC_WRITE,
        {{"an ATOMIC WRITE", IBV_WC_REM_OP_ERR, [](auto& to) { to.atomic_write(0, 1); }}});
}

void flush_errors(Run& run) {
    const auto plain = [](Connection& to) { to.flush(0, kSize); };
    const auto persistent = [](Connection& to) {
        to.flush(0, kSize, kFlushRange, kFlushPersistent);
    };
    make_mistakes(
        run, kQpExWithFlush,
        {{"a range past the end", IBV_WC_REM_ACCESS_ERR, [](auto& to) { to.flush(1, kSize); }},
         {"a wrong key", IBV_WC_REM_ACCESS_ERR,
          [](auto& to) { ++to.key, to.flush(0, 0, kFlushRegion); }},
         {"a wrong key for no bytes", IBV_WC_REM_ACCESS_ERR,
          [](auto& to) { ++to.key, to.flush(0, 0); }},
         {"both types", IBV_WC_REM_ACCESS_ERR,
          [](auto& to) { to.flush(0, kSize, kFlushRange, kFlushGlobal | kFlushPersistent); }},
         {"a region without the right", IBV_WC_REM_ACCESS_ERR, plain, {.region = kAllAccess}},
         {"a QP without the right", IBV_WC_REM_INV_REQ_ERR, plain, {.qp = kAllAccess}},
         {"a region that is not persistent", IBV_WC_REM_ACCESS_ERR, persistent},
         {"a QP without persistence", IBV_WC_REM_INV_REQ_ERR, persistent, {.qp = kFlushable}}});

    // Only persistent memory can have this right.
    REQUIRE(!ibv_reg_mr(run.pd.get(), run.words.data(), kSize, kAccessFlushPersistent));
    REQUIRE(errno == EINVAL);
}

}  // namespace

int main(int argc, char** argv) try {
    using namespace verbs_check;
    const std::map<std::string_view, void (*)(Run&)> cases{
        {"atomic-write", write_words},
        {"atomic-write-errors", atomic_write_errors},
        {"never-torn", never_torn},
        {"flush", flush_writes},
        {"log", append_to_log},
        {"log-on-demand", [](Run& run) { run.paging = IBV_ACCESS_ON_DEMAND, append_to_log(run); }},
        {"flush-errors", flush_errors},
        {"no-single-store", no_single_store}};
    if (argc < 5 || argc > 6 || !cases.contains(argv[1]))
        fail(EINVAL, "usage: placement-check CASE MEMORY COUNT GID [SERVER]");
    const Options options{.server = argc == 6 ? argv[5] : "",
                          .memory = static_cast<MemoryKind>(index_in(kMemoryNames, argv[2])),
                          .gid_index = number_in(argv[4], 0, 255),
                          .rounds = number_in(argv[3], 1, UINT32_MAX)};
    with_memory(options.memory, kSize, [&](uint8_t* memory) {
        Run run{options, {reinterpret_cast<uint64_t*>(memory), kSize / kWord}};
        cases.at(argv[1])(run);
    });
    return 0;
} catch (const std::exception& error) {
    fmt::print(stderr, "placement-check: {}\n", error.what());
    return 1;
}
