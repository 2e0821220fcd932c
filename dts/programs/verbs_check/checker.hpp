// Runs rounds. In each, both ends prepare their memory, post everything, and check each completion
// with the bytes that it vouches for. When both have finished, they check all their memory again.
#pragma once

#include <atomic>
#include <future>
#include <mutex>
#include <unordered_map>

#include "queues.hpp"

namespace verbs_check {

class Checker {
public:
    Checker(const Options& options, ibv_context* context, uint8_t* region, Exchange& exchange)
        : options_(options),
          shape_(options.shape),
          layout_(shape_),
          region_(region),
          exchange_(exchange),
          queues_(options, context, region, exchange),
          random_(shape_.seed),
          slots_(shape_.qps * shape_.depth),
          receives_(slots_),
          completed_(2 * slots_) {
        std::memset(region, 0, shape_.qps * sizeof(uint64_t));
        for (uint32_t qp = 0; qp < shape_.qps; ++qp) {
            outgoing_.emplace_back(shape_, qp, exchange.is_client());
            incoming_.emplace_back(shape_, qp, !exchange.is_client());
            qp_by_number_[queues_.qpn(qp)] = qp;
        }
    }

    uint64_t operations() const { return operations_; }
    uint64_t bytes() const { return bytes_; }

    void run_round() {
        prepare();
        if (!options_.late_receives) post_receives();
        exchange_.barrier();
        std::vector<std::future<void>> others;
        for (uint32_t thread = 1; thread < options_.threads; ++thread)
            others.push_back(std::async(std::launch::async, &Checker::work, this, thread));
        work(0);
        for (std::future<void>& other : others) other.get();
        exchange_.barrier();
        check_everything();
    }

private:
    // A work request's id is its slot, QP * depth + index. A receive's id has slots_ added.
    struct Receive {
        Buffer buffer;
        bool posted = false;
        const Operation* filled_by = nullptr;
    };

    // For each QP, how many operations one thread has seen finish.
    struct Progress {
        std::vector<uint32_t> sent;
        std::vector<uint32_t> received;
    };

    uint32_t grh_size() const { return shape_.type == IBV_QPT_UD ? verbs::kGrhSize : 0; }

    uroce::Time deadline() const {
        return uroce::Clock::now() + std::chrono::seconds(options_.patience);
    }

    void prepare() {
        missing_ = 0;
        for (std::atomic<bool>& flag : completed_) flag.store(false, std::memory_order_relaxed);
        for (uint32_t qp = 0; qp < shape_.qps; ++qp) {
            outgoing_[qp].plan_round();
            incoming_[qp].plan_round();
            for (const Operation& operation : outgoing_[qp].operations())
                prepare_outgoing(operation);
            for (uint32_t index = 0; index < incoming_[qp].operations().size(); ++index)
                prepare_incoming(qp, index);
        }
    }

    void prepare_outgoing(const Operation& operation) {
        if (operation.is_read() || operation.is_atomic())
            operation.local.clear(region_);
        else if (!operation.depends_on_previous)
            operation.local.store(region_, operation.bytes());
        if (operation.flags & IBV_SEND_SIGNALED) ++missing_;
        count(operation);
    }

    void prepare_incoming(uint32_t qp, uint32_t index) {
        const Operation& operation = incoming_[qp].operations()[index];
        if (operation.is_write()) operation.remote.clear(region_);
        if (operation.is_read() && !operation.depends_on_previous)
            operation.remote.store(region_, operation.bytes());
        count(operation);
        Receive& receive = receives_[qp * shape_.depth + index];
        receive = {.posted = operation.takes_receive()};
        if (!receive.posted) return;
        // Any message may land in any of an SRQ's buffers.
        const uint32_t size = !options_.srq && random_.one_in(2) ? operation.size : shape_.max_size;
        receive.buffer = Buffer(layout_.buffer(Layout::receive, qp, index), grh_size() + size,
                                shape_.sges, random_, grh_size());
        receive.buffer.clear(region_);
        ++missing_;
    }

    void count(const Operation& operation) {
        ++operations_;
        bytes_ += operation.size;
    }

    void post_receives() const {
        for (uint32_t slot = 0; slot < slots_; ++slot) {
            if (receives_[slot].posted)
                queues_.post_receive(slot / shape_.depth, slots_ + slot, receives_[slot].buffer);
        }
    }

    void work(uint32_t thread) {
        try {
            for (uint32_t qp = thread; qp < shape_.qps; qp += options_.threads) post_sends(qp);
            if (thread == 0 && options_.late_receives) post_receives();
            if (thread == 0 && options_.poll_last_byte) watch_writes();
            take_completions();
        } catch (...) {
            abandoned_ = true;
            throw;
        }
    }

    void post_sends(uint32_t qp) const {
        const std::span operations(outgoing_[qp].operations());
        for (size_t first = 0; first < operations.size();) {
            const size_t length = 1 + operations[first].immediate % 8;
            const auto list =
                operations.subspan(first, std::min(length, operations.size() - first));
            const std::scoped_lock lock(posting_[qp]);
            queues_.post_sends(qp, qp * shape_.depth + first, list);
            // The memory of inline data is the program's again at once.
            for (const Operation& operation : list) {
                if (operation.flags & IBV_SEND_INLINE) operation.local.clear(region_);
            }
            first += list.size();
        }
    }

    void watch_writes() const {
        for (uint32_t qp = 0; qp < shape_.qps; ++qp) {
            for (uint32_t index = 0; const Operation& operation : incoming_[qp].operations()) {
                if (operation.is_write() && operation.size > 0) {
                    wait_for_change(region_[operation.remote.first_offset() + operation.size - 1]);
                    check_incoming(qp, index);
                }
                ++index;
            }
        }
    }

    void wait_for_change(uint8_t& byte) const {
        const uroce::Time limit = deadline();
        while (std::atomic_ref(byte).load() == kGuardByte) {
            if (uroce::Clock::now() > limit) fail(ETIMEDOUT, "a WRITE's last byte never came");
            sched_yield();
        }
    }

    void take_completions() {
        Progress progress{std::vector<uint32_t>(shape_.qps), std::vector<uint32_t>(shape_.qps)};
        std::array<ibv_wc, 16> room{};
        uroce::Time limit = deadline();
        for (uint32_t missed = 0, missing; (missing = missing_) > 0 && !abandoned_;
             missed = missing) {
            if (missing != missed) limit = deadline();
            if (uroce::Clock::now() > limit) fail(ETIMEDOUT, "{} completions never came", missing);
            const std::span completions = queues_.poll(room);
            for (const ibv_wc& completion : completions) take(completion, progress);
            if (completions.empty()) queues_.wait_for_completions();
        }
    }

    void take(const ibv_wc& completion, Progress& progress) {
        const uint64_t id = completion.wr_id;
        if (completion.status != IBV_WC_SUCCESS) {
            fail(EIO, "QP {:#x}, {} {}: {}", completion.qp_num,
                 id < slots_ ? "operation" : "receive", id % shape_.depth,
                 ibv_wc_status_str(completion.status));
        }
        const auto qp = qp_by_number_.find(completion.qp_num);
        if (id >= completed_.size() || qp == qp_by_number_.end())
            fail(EBADMSG, "a completion has the id {} and the QP {:#x}", id, completion.qp_num);
        if (completed_[id].exchange(true)) fail(EBADMSG, "request {} completed twice", id);
        if (id < slots_)
            take_send(completion, qp->second, progress.sent[qp->second]);
        else
            take_receive(completion, qp->second, progress.received[qp->second]);
        --missing_;
    }

    void take_send(const ibv_wc& completion, uint32_t qp, uint32_t& finished) const {
        static constexpr std::array kOpcodes{IBV_WC_RDMA_WRITE, IBV_WC_RDMA_WRITE, IBV_WC_SEND,
                                             IBV_WC_SEND,       IBV_WC_RDMA_READ,  IBV_WC_COMP_SWAP,
                                             IBV_WC_FETCH_ADD};
        expect_equal("a completion's QP", qp, completion.wr_id / shape_.depth);
        const uint32_t index = completion.wr_id % shape_.depth;
        about("outgoing", outgoing_, qp, index, [&](const Operation& operation) {
            if (index < finished) fail(EBADMSG, "it completed out of order");
            if (!(operation.flags & IBV_SEND_SIGNALED)) fail(EBADMSG, "it is not signalled");
            expect_equal("the opcode", completion.opcode, kOpcodes[operation.opcode]);
            if (operation.is_read() || operation.is_atomic())
                expect_equal("the length", completion.byte_len, operation.size);
        });
        const std::scoped_lock lock(posting_[qp]);
        for (; finished <= index; ++finished) check_outgoing(qp, finished);
    }

    void take_receive(const ibv_wc& completion, uint32_t qp, uint32_t& finished) {
        const uint32_t slot = completion.wr_id - slots_;
        Receive& receive = receives_[slot];
        if (!receive.posted) fail(EBADMSG, "receive {} was never posted", slot);
        if (!options_.srq) expect_equal("a completion's QP", qp, slot / shape_.depth);
        const uint32_t index = options_.srq ? next_to_receive(qp, finished) : slot % shape_.depth;
        about("incoming", incoming_, qp, index, [&](const Operation& operation) {
            if (index < finished) fail(EBADMSG, "it arrived out of order");
            expect_equal("the opcode", completion.opcode,
                         operation.is_send() ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM);
            expect_equal("the length", completion.byte_len, grh_size() + operation.size);
            expect_equal("the immediate flag", !!(completion.wc_flags & IBV_WC_WITH_IMM),
                         operation.has_immediate());
            if (operation.has_immediate())
                expect_equal("the immediate", completion.imm_data, operation.immediate);
            if (grh_size() > 0) {
                expect_equal("the source QP", completion.src_qp, queues_.peer_qpn(qp));
                expect_equal("the GRH flag", completion.wc_flags & IBV_WC_GRH, IBV_WC_GRH);
            }
            receive.filled_by = &operation;
            check_receive(receive);
        });
        for (; finished <= index; ++finished) check_incoming(qp, finished);
    }

    uint32_t next_to_receive(uint32_t qp, uint32_t from) const {
        const std::vector<Operation>& operations = incoming_[qp].operations();
        return std::find_if(operations.begin() + from, operations.end(),
                            std::mem_fn(&Operation::takes_receive)) -
               operations.begin();
    }

    void check_receive(const Receive& receive) const {
        const Operation& operation = *receive.filled_by;
        receive.buffer.expect(
            region_, operation.bytes().first(operation.is_send() ? operation.size : 0), grh_size());
    }

    void check_outgoing(uint32_t qp, uint32_t index) const {
        about("outgoing", outgoing_, qp, index, [&](const Operation& operation) {
            if (!operation.is_atomic()) {
                const uint32_t kept = operation.flags & IBV_SEND_INLINE ? 0 : operation.size;
                return operation.local.expect(region_, operation.bytes().first(kept));
            }
            if (!shape_.shared_counter)
                expect_equal("the result", word_at(operation.local.first_offset()),
                             operation.original);
            operation.local.expect(region_, {}, sizeof(uint64_t));
        });
    }

    void check_incoming(uint32_t qp, uint32_t index) const {
        about("incoming", incoming_, qp, index, [&](const Operation& operation) {
            if (operation.is_write() || operation.is_read())
                operation.remote.expect(region_, operation.bytes());
        });
    }

    void check_everything() {
        std::array<ibv_wc, 1> room{};
        if (!queues_.poll(room).empty())
            fail(EBADMSG, "request {} has a completion too many", room[0].wr_id);
        for (uint32_t qp = 0; qp < shape_.qps; ++qp) {
            for (uint32_t index = 0; index < outgoing_[qp].operations().size(); ++index)
                check_outgoing(qp, index);
            for (uint32_t index = 0; index < incoming_[qp].operations().size(); ++index) {
                check_incoming(qp, index);
                const Receive& receive = receives_[qp * shape_.depth + index];
                if (receive.posted) check_receive(receive);
            }
            expect_equal("a counter", word_at(layout_.counter(qp)),
                         incoming_[qp].counter() * (shape_.shared_counter ? shape_.qps : 1));
        }
        if (shape_.shared_counter) check_tickets();
    }

    // Each value that the shared counter passed through went to exactly one operation.
    void check_tickets() {
        std::vector<uint64_t> tickets;
        for (const Flow& flow : outgoing_) {
            for (const Operation& operation : flow.operations())
                tickets.push_back(word_at(operation.local.first_offset()));
        }
        std::ranges::sort(tickets);
        for (const uint64_t ticket : tickets)
            expect_equal("a fetched value", ticket, next_ticket_++);
    }

    uint64_t word_at(size_t offset) const {
        uint64_t word = 0;
        std::memcpy(&word, region_ + offset, sizeof word);
        return word;
    }

    static void expect_equal(std::string_view what, uint64_t found, uint64_t wanted) {
        if (found != wanted) fail(EBADMSG, "{} is {:#x}, not {:#x}", what, found, wanted);
    }

    // Runs checks on one operation, and names it if one fails.
    template <class Checks>
    void about(std::string_view direction, const std::vector<Flow>& flows, uint32_t qp,
               uint32_t index, Checks checks) const {
        if (index >= flows[qp].operations().size())
            fail(EBADMSG, "QP {:#x} has one {} operation too many", queues_.qpn(qp), direction);
        const Operation& operation = flows[qp].operations()[index];
        try {
            checks(operation);
        } catch (const uroce::Error& error) {
            fail(error.code(), "QP {:#x}, {} operation {} ({} of {} bytes, flags {:#x}): {}",
                 queues_.qpn(qp), direction, index, kOpcodeNames[operation.opcode], operation.size,
                 operation.flags, error.what());
        }
    }

    const Options& options_;
    const Shape& shape_;
    Layout layout_;
    uint8_t* region_;
    Exchange& exchange_;
    Queues queues_;
    Random random_;
    uint32_t slots_;
    std::vector<Flow> outgoing_;
    std::vector<Flow> incoming_;
    std::unordered_map<uint32_t, uint32_t> qp_by_number_;
    std::vector<Receive> receives_;
    std::vector<std::atomic<bool>> completed_;
    // Another thread may take a completion before its poster has overwritten the inline data.
    mutable std::vector<std::mutex> posting_{shape_.qps};
    std::atomic<uint32_t> missing_ = 0;
    std::atomic<bool> abandoned_ = false;
    uint64_t next_ticket_ = 0;
    uint64_t operations_ = 0;
    uint64_t bytes_ = 0;
};

}  // namespace verbs_check
