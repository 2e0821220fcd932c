#pragma once

#include <cstdint>
#include <vector>

#include "abi/rings.hpp"
#include "abi/wr_opcodes.hpp"
#include "transport/scatter_list.hpp"
#include "wire/numbers.hpp"
#include "wire/opcode.hpp"

namespace uroce::transport {

// A checked, private copy of a send WQE, kept until it completes.
struct Request {
    abi::SendWqe wqe{};
    const abi::WrOpcode* opcode = nullptr;
    wire::Psn first_psn;
    uint32_t packets = 0;
    uint64_t atomic_result = 0;

    // A FLUSH has a length, but moves no bytes. Those of an ATOMIC WRITE are in the WQE.
    uint32_t bytes_in_sges() const { return opcode->gathers || opcode->scatters ? wqe.length : 0; }
    wire::Psn end_psn() const { return first_psn + packets; }
};

// Only a type 1 window loses its access that way. Type 2 is invalidated.
inline bool binds_type_2_to_nothing(const abi::SendWqe& wqe) {
    return wqe.opcode == IBV_WR_BIND_MW && wqe.bind.window_type == IBV_MW_TYPE_2 &&
           wqe.bind.length == 0;
}

// The consuming side of a send queue. Indices are those of the ring.
class SendQueue {
public:
    static constexpr uint32_t kMostInProgress = 256;

    explicit SendQueue(abi::Ring ring);

    uint32_t fetched() const { return fetched_; }
    uint32_t retired() const { return retired_; }
    bool has_room() const { return fetched_ - retired_ < requests_.size(); }
    bool has_new() { return fetched_ != produced_ || (ring_ && look_for_new()); }
    // The program has written an index that cannot be right.
    bool is_corrupt() const { return corrupt_; }

    // Copies the next WQE, which becomes request `fetched() - 1`, and says what is wrong with it.
    ibv_wc_status fetch(wire::Service service);
    void retire() { ++retired_; }
    // Skips all that has been posted.
    void reset();

    Request& operator[](uint32_t index) { return requests_[index & (requests_.size() - 1)]; }
    ScatterList sge_list(uint32_t index) {
        return {ring_.slot(index) + sizeof(abi::SendWqe), (*this)[index].wqe.sge_count};
    }
    const uint8_t* inline_data(uint32_t index) {
        const ScatterList sges = sge_list(index);
        return sges.entries + sges.count * sizeof(ibv_sge);
    }
    const abi::Ring& ring() const { return ring_; }

private:
    bool look_for_new();

    abi::Ring ring_;
    std::vector<Request> requests_;
    uint32_t produced_ = 0;  // as last seen
    uint32_t fetched_ = 0;
    uint32_t retired_ = 0;
    bool corrupt_ = false;
};

}  // namespace uroce::transport
