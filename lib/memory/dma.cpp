#include "memory/dma.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>

namespace uroce::memory {
namespace {

// An atomic is a read and a write, so all workers take turns. One lock serves every address,
// because two programs may see the same shared word at different ones.
std::mutex atomics_lock;

void* pointer(const Place& place) { return reinterpret_cast<void*>(place.address); }

}  // namespace

void Dma::land_last_word_last() {
    Copy& body = copies_[size_ - 1];
    const uint32_t tail = (body.place.address + body.size - 1) % sizeof(uint64_t) + 1;
    if (body.size <= tail) return;
    body.size -= tail;
    write({body.place.space, body.place.address + body.size},
          {static_cast<uint8_t*>(body.local) + body.size, tail}, body.ticket);
}

void Dma::flush() {
    std::span<Copy> rest(copies_.data(), size_);
    while (!rest.empty()) {
        const Copy& first = rest.front();
        const size_t alike = std::ranges::find_if(rest,
                                                  [&](const Copy& copy) {
                                                      return copy.kind != first.kind ||
                                                             copy.place.space != first.place.space;
                                                  }) -
                             rest.begin();

        size_t done = alike;
        if (first.kind == Kind::atomic) {
            done = run_atomics(rest.first(alike));
        } else if (first.kind != Kind::skipped) {
            done = run(rest.first(alike));
        }
        rest = rest.subspan(done);
        if (done == alike) continue;

        const Ticket failed = rest.front().ticket;
        for (Copy& copy : rest)
            if (copy.ticket.client == failed.client) copy.kind = Kind::skipped;
        failed.client->copy_failed(failed);
    }
    size_ = 0;
}

size_t Dma::run(std::span<const Copy> copies) {
    const bool reading = copies.front().kind == Kind::read;
    AddressSpace* space = copies.front().place.space;
    if (!space) {
        for (const Copy& copy : copies) {
            void* place = pointer(copy.place);
            std::memcpy(reading ? copy.local : place, reading ? place : copy.local, copy.size);
            std::atomic_signal_fence(std::memory_order_release);
        }
        return copies.size();
    }

    // The kernel pins each remote piece anew, so neighbours become one.
    size_t pieces = 0;
    uint64_t end = 0;
    for (size_t i = 0; i < copies.size(); ++i) {
        const Copy& copy = copies[i];
        local_[i] = {copy.local, copy.size};
        if (pieces == 0 || copy.place.address != end) remote_[pieces++] = {pointer(copy.place), 0};
        remote_[pieces - 1].iov_len += copy.size;
        end = copy.place.address + copy.size;
    }
    size_t moved = space->transfer(reading ? Direction::read : Direction::write,
                                   {local_.data(), copies.size()}, {remote_.data(), pieces});
    size_t done = 0;
    for (; done < copies.size() && copies[done].size <= moved; ++done) moved -= copies[done].size;
    return done;
}

size_t Dma::run_atomics(std::span<const Copy> copies) {
    const std::scoped_lock lock(atomics_lock);
    for (size_t done = 0; done < copies.size(); ++done) {
        Atomic& operation = *static_cast<Atomic*>(copies[done].local);
        Copy step{copies[done].place, &operation.original, sizeof(uint64_t), Kind::read};
        if (run({&step, 1}) == 0) return done;
        if (operation.compare_and_swap && operation.original != operation.compare) continue;

        uint64_t value = operation.operand + (operation.compare_and_swap ? 0 : operation.original);
        step = {step.place, &value, sizeof value, Kind::write};
        if (run({&step, 1}) == 0) return done;
    }
    return copies.size();
}

}  // namespace uroce::memory
