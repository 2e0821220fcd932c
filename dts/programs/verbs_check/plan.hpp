// The operations of a round. Both ends work them out from the seed, so each knows what must arrive.
#pragma once

#include <bit>

#include "buffer.hpp"

namespace verbs_check {

// Where things are in each end's one region: a counter for each QP, then three kinds of buffer.
class Layout {
public:
    enum Use { local, remote, receive, kUses };

    explicit Layout(const Shape& shape)
        : shape_(shape),
          stride_(Buffer::stride(size_t{shape.max_size} + verbs::kGrhSize, shape.sges)) {}

    size_t counter(uint32_t qp) const { return shape_.shared_counter ? 0 : qp * sizeof(uint64_t); }
    size_t buffer(Use use, uint32_t qp, uint32_t index) const {
        return shape_.qps * sizeof(uint64_t) +
               ((size_t{use} * shape_.qps + qp) * shape_.depth + index) * stride_;
    }
    size_t size() const { return buffer(kUses, 0, 0); }

private:
    Shape shape_;
    size_t stride_;
};

struct Operation {
    ibv_wr_opcode opcode;
    unsigned flags = 0;
    uint32_t size = 0;
    uint64_t key = 0;  // of the payload
    uint32_t immediate = 0;
    Buffer local;   // at the sender
    Buffer remote;  // at its peer, for a WRITE or a READ
    // It takes its payload from where the operation before it puts one.
    bool depends_on_previous = false;
    uint64_t compare_or_add = 0;
    uint64_t swap = 0;
    uint64_t original = 0;  // what an atomic must return

    bool is_write() const {
        return opcode == IBV_WR_RDMA_WRITE || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    }
    bool is_send() const { return opcode == IBV_WR_SEND || opcode == IBV_WR_SEND_WITH_IMM; }
    bool is_read() const { return opcode == IBV_WR_RDMA_READ; }
    bool is_atomic() const { return !is_write() && !is_send() && !is_read(); }
    bool has_immediate() const {
        return opcode == IBV_WR_SEND_WITH_IMM || opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
    }
    bool takes_receive() const { return is_send() || has_immediate(); }
    std::span<const uint8_t> bytes() const { return payload(key, size); }
};

// One direction of one QP.
class Flow {
public:
    Flow(const Shape& shape, uint32_t qp, bool from_client)
        : shape_(shape),
          qp_(qp),
          length_(from_client || !shape.one_way ? shape.depth : 0),
          random_(Random(shape.seed).branch(qp).branch(from_client)) {}

    const std::vector<Operation>& operations() const { return operations_; }
    // The value of the peer's counter once this round is over.
    uint64_t counter() const { return counter_; }

    void plan_round() {
        operations_.clear();
        while (operations_.size() < length_) operations_.push_back(plan_operation());
    }

private:
    Operation plan_operation() {
        const uint32_t index = operations_.size();
        const bool last = index + 1 == length_;
        Operation operation{.opcode = pick_opcode(), .key = random_.next()};
        // On UC only a receive completion tells the peer that the round has arrived.
        if (last && shape_.type == IBV_QPT_UC && operation.is_write())
            operation.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
        operation.size = operation.is_atomic() ? sizeof(uint64_t) : pick_size();
        operation.immediate = random_.next();
        if (last || random_.one_in(3)) operation.flags |= IBV_SEND_SIGNALED;
        const Operation* source = pick_source(operation);
        if (source) {
            operation.depends_on_previous = true;
            operation.size = source->size;
            operation.key = source->key;
        }
        const Layout layout(shape_);
        operation.local = Buffer(layout.buffer(Layout::local, qp_, index), operation.size,
                                 operation.is_atomic() ? 1 : shape_.sges, random_);
        operation.remote =
            Buffer(layout.buffer(Layout::remote, qp_, index), operation.size, 1, random_);
        if (operation.is_atomic()) {
            plan_atomic(operation);
        } else if (operation.is_read()) {
            if (source) operation.remote = source->remote;
        } else if (source) {
            operation.local = source->local;
            operation.flags |= IBV_SEND_FENCE;
        } else if (shape_.max_inline > 0 && operation.size <= shape_.max_inline &&
                   random_.one_in(2)) {
            operation.flags |= IBV_SEND_INLINE;
        }
        return operation;
    }

    ibv_wr_opcode pick_opcode() {
        for (;;) {
            const uint32_t opcode = random_.up_to(kOpcodeNames.size() - 1);
            if (shape_.opcodes >> opcode & 1) return static_cast<ibv_wr_opcode>(opcode);
        }
    }

    // Favours the edges of packets and of inline data, and gives each magnitude its share.
    uint32_t pick_size() {
        const uint32_t mtu = verbs::bytes_of(static_cast<ibv_mtu>(shape_.mtu));
        const uint32_t packets = 1 + random_.up_to(2);
        const uint32_t magnitude = random_.up_to(std::bit_width(shape_.max_size));
        const std::array sizes{random_.up_to(1),
                               packets * mtu - 1 + random_.up_to(2),
                               shape_.max_inline + random_.up_to(1),
                               random_.up_to((uint64_t{1} << magnitude) - 1),
                               random_.up_to(shape_.max_size),
                               shape_.max_size - random_.up_to(std::min(shape_.max_size, 3U))};
        return std::clamp(sizes[random_.up_to(sizes.size() - 1)], shape_.min_size, shape_.max_size);
    }

    // A READ must see the WRITE before it, and a fenced operation the READ before it.
    const Operation* pick_source(const Operation& operation) {
        if (operations_.empty() || operation.is_atomic() || random_.one_in(2)) return nullptr;
        if (shape_.no_fences && !operation.is_read()) return nullptr;
        const Operation& previous = operations_.back();
        return (operation.is_read() ? previous.is_write() : previous.is_read()) ? &previous
                                                                                : nullptr;
    }

    void plan_atomic(Operation& operation) {
        operation.original = counter_;
        if (operation.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
            operation.compare_or_add = shape_.shared_counter ? 1 : random_.next();
            counter_ += operation.compare_or_add;
            return;
        }
        const bool matches = !random_.one_in(3);
        operation.compare_or_add = matches ? counter_ : counter_ ^ uint64_t{1} << random_.up_to(63);
        operation.swap = random_.next();
        if (matches) counter_ = operation.swap;
    }

    Shape shape_;
    uint32_t qp_;
    uint32_t length_;
    Random random_;
    uint64_t counter_ = 0;
    std::vector<Operation> operations_;
};

}  // namespace verbs_check
