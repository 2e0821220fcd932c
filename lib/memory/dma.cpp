#include "memory/dma.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <utility>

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

void Dma::take_from(Dma& other) {
    size_ = std::exchange(other.size_, 0);
    std::copy_n(other.copies_.begin(), size_, copies_.begin());
}

void Dma::flush() {
    while (!flush_until_failure()) {
        const Ticket failed = copies_.front().ticket;
        size_ -= std::ranges::remove(std::span(copies_).first(size_), failed.client,
                                     [](const Copy& copy) { return copy.ticket.client; })
                     .size();
        failed.client->copy_failed(failed);
    }
}

bool Dma::flush_until_failure() {
    std::span<Copy> rest(copies_.data(), size_);
    for (bool failed = false; !failed && !rest.empty();) {
        const Copy& first = rest.front();
        const auto differs = [&](const Copy& copy) {
            return copy.kind != first.kind || copy.place.space != first.place.space;
        };
        const std::span alike(rest.begin(), std::ranges::find_if(rest, differs));
        const size_t done = first.kind == Kind::atomic ? run_atomics(alike) : run(alike);
        failed = done < alike.size();
        rest = rest.subspan(done);
    }
    if (rest.size() < size_) std::ranges::copy(rest, copies_.begin());
    size_ = rest.size();
    return empty();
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

    // The kernel pins each remote piece anew, so neighbours become one. A gap that is read too
    // is less than a page, so it lies in pages that the copies touch anyway.
    size_t locals = 0;
    size_t pieces = 0;
    uint64_t end = 0;
    for (const Copy& copy : copies) {
        uint64_t gap = copy.place.address - end;
        if (pieces == 0 || gap > (reading ? kWidestGap : 0)) {
            remote_[pieces++] = {pointer(copy.place), 0};
            gap = 0;
        }
        if (gap > 0) local_[locals++] = {gap_.data(), gap};
        local_[locals++] = {copy.local, copy.size};
        remote_[pieces - 1].iov_len += gap + copy.size;
        end = copy.place.address + copy.size;
    }
    size_t moved = space->transfer(reading ? Direction::read : Direction::write,
                                   {local_.data(), locals}, {remote_.data(), pieces});
    size_t done = 0;
    for (const iovec& local : std::span(local_).first(locals)) {
        if (local.iov_len > moved) break;
        moved -= local.iov_len;
        done += local.iov_base != gap_.data();
    }
    return done;
}

// Two addresses can be one word of shared memory, but only at the same offset in their pages.
size_t Dma::run_atomics(std::span<const Copy> copies) {
    constexpr uint64_t kSmallestPage = 4096;
    const auto may_alias = [](const Copy& a, const Copy& b) {
        const uint64_t distance = a.place.address - b.place.address;
        return distance != 0 && distance % kSmallestPage == 0;
    };
    const std::scoped_lock lock(atomics_lock);
    size_t done = 0;
    while (done < copies.size()) {
        const auto rest = copies.subspan(done, std::min(copies.size() - done, kAtomicsAtOnce));
        size_t count = 1;
        while (count < rest.size() &&
               std::ranges::none_of(
                   rest.first(count), [&](const Copy& c) { return may_alias(c, rest[count]); }))
            ++count;
        const size_t succeeded = run_unaliased_atomics(rest.first(count));
        done += succeeded;
        if (succeeded < count) break;
    }
    return done;
}

// Reads each word once, applies the operations in order, and writes back what has changed.
size_t Dma::run_unaliased_atomics(std::span<const Copy> copies) {
    std::array<Copy, kAtomicsAtOnce> steps;
    std::array<uint64_t, kAtomicsAtOnce> values{};
    std::array<bool, kAtomicsAtOnce> changed{};
    std::array<size_t, kAtomicsAtOnce> word_of{};
    size_t words = 0;
    for (size_t i = 0; i < copies.size(); ++i) {
        const Place& place = copies[i].place;
        while (word_of[i] < words && steps[word_of[i]].place.address != place.address) ++word_of[i];
        if (word_of[i] < words) continue;
        // The ticket's sequence names the first operation on the word.
        steps[words] = {place, &values[words], sizeof(uint64_t), Kind::read,
                        Ticket{.sequence = static_cast<uint32_t>(i)}};
        ++words;
    }

    const size_t readable = run({steps.data(), words});
    const size_t count = readable < words ? steps[readable].ticket.sequence : copies.size();
    for (size_t i = 0; i < count; ++i) {
        Atomic& operation = *static_cast<Atomic*>(copies[i].local);
        uint64_t& value = values[word_of[i]];
        operation.original = value;
        if (operation.compare_and_swap && value != operation.compare) continue;
        value = operation.operand + (operation.compare_and_swap ? 0 : value);
        changed[word_of[i]] = true;
    }

    size_t writes = 0;
    for (size_t word = 0; word < readable; ++word)
        if (changed[word]) (steps[writes++] = steps[word]).kind = Kind::write;
    const size_t written = writes > 0 ? run({steps.data(), writes}) : 0;
    return written < writes ? steps[written].ticket.sequence : count;
}

}  // namespace uroce::memory
