#include "dma/queue.hpp"

#include <algorithm>
#include <bitset>
#include <cstring>
#include <mutex>
#include <utility>

#include "base/fence.hpp"
#include "base/prefetch.hpp"
#include "base/store_once.hpp"
#include "dma/pin_table.hpp"

namespace uroce::dma {
namespace {

// An atomic is a read and a write, so all workers take turns. One lock serves every address,
// because two programs may see the same shared word at different ones.
std::mutex atomics_lock;

void* pointer(const Address& address) { return reinterpret_cast<void*>(address.value); }

}  // namespace

void Queue::order_last_word() {
    Copy& body = copies_[size_ - 1];
    const uint32_t tail = (body.address.value + body.size - 1) % sizeof(uint64_t) + 1;
    if (body.size > tail) {
        body.size -= tail;
        write({body.address.space, body.address.value + body.size, body.address.pin},
              {static_cast<uint8_t*>(body.local) + body.size, tail}, body.tag);
    }
    copies_[size_ - 1].needs_fence = order_ == StoreOrder::weak;
}

void Queue::run() {
    std::span<Copy> rest(copies_.data(), std::exchange(size_, 0));
    prefetch_from_other_core(rest);
    while (!rest.empty()) {
        const Copy& first = rest.front();
        const auto needs_own_transfer = [&](const Copy& copy) {
            return copy.kind != first.kind || copy.address.space != first.address.space ||
                   copy.needs_fence;
        };
        const std::span alike(rest.begin(),
                              std::find_if(rest.begin() + 1, rest.end(), needs_own_transfer));
        store_fence();
        const size_t done = first.kind == Kind::atomic ? run_atomics(alike) : run_copies(alike);
        rest = rest.subspan(done);
        if (done == alike.size()) continue;

        Tag& failure = failures_.emplace_back(rest.front().tag);
        failure.process_has_ended = !first.address.space->exists();
        const Client* failed = failure.client;
        const auto client_of = [](const Copy& copy) { return copy.tag.client; };
        rest = {rest.begin(), std::ranges::remove(rest, failed, client_of).begin()};
    }
}

size_t Queue::run_copies(std::span<const Copy> copies) {
    const bool reading = copies.front().kind == Kind::read;
    if (!copies.front().address.space) {
        for (const Copy& copy : copies)
            reading ? void(std::memcpy(copy.local, pointer(copy.address), copy.size))
                    : store_once(pointer(copy.address), copy.local, copy.size);
        return copies.size();
    }
    for (size_t done = 0;; ++done) {
        const auto [whole, bytes] = run_as_one_transfer(copies.subspan(done));
        done += whole;
        if (done == copies.size()) return done;
        const Copy& copy = copies[done];
        const std::span rest(static_cast<uint8_t*>(copy.local) + bytes, copy.size - bytes);
        if (!copy.address.pin ||
            !copy.address.pin->transfer(reading ? Direction::read : Direction::write,
                                        copy.address.value + bytes, rest))
            return done;
        if (done + 1 == copies.size()) return copies.size();
    }
}

Queue::Progress Queue::run_as_one_transfer(std::span<const Copy> copies) {
    const bool reading = copies.front().kind == Kind::read;
    AddressSpace& space = *copies.front().address.space;
    const Direction direction = reading ? Direction::read : Direction::write;
    const PinTable::Access access(space.pins, direction);
    // The kernel pins each remote piece anew, so neighbours become one. A gap that is read too
    // is less than a page, so it lies in pages that the copies touch anyway.
    size_t locals = 0;
    size_t pieces = 0;
    uint64_t end = 0;
    for (const Copy& copy : copies) {
        const Address& target = copy.address;
        const std::optional<uint64_t> address =
            target.pin ? target.pin->locate(target.value, copy.size) : target.value;
        if (!address) break;
        uint64_t gap = *address - end;
        if (pieces == 0 || gap > (reading ? kWidestGap : 0)) {
            remote_[pieces++] = {reinterpret_cast<void*>(*address), 0};
            gap = 0;
        }
        if (gap > 0) local_[locals++] = {gap_.data(), gap};
        local_[locals++] = {copy.local, copy.size};
        remote_[pieces - 1].iov_len += gap + copy.size;
        end = *address + copy.size;
    }
    if (pieces == 0) return {};
    // For one page, /proc/PID/mem is quicker than process_vm_readv, which checks permissions anew.
    // It is not for writes, since the kernel's memcpy there may store a word twice.
    const bool is_lone_read = reading && locals == 1 && copies.front().address.pin;
    size_t moved =
        is_lone_read ? space.force(direction, local_[0], remote_[0])
                     : space.transfer(direction, {local_.data(), locals}, {remote_.data(), pieces});
    Progress progress;
    for (const iovec& local : std::span(local_).first(locals)) {
        const bool is_gap = local.iov_base == gap_.data();
        if (local.iov_len > moved) return {progress.copies, is_gap ? 0 : moved};
        moved -= local.iov_len;
        progress.copies += !is_gap;
    }
    return progress;
}

size_t Queue::run_atomics(std::span<const Copy> copies) {
    const std::scoped_lock lock(atomics_lock);
    size_t done = 0;
    while (done < copies.size()) {
        // Operations on one word must be next to each other, or a failure between them would
        // leave the later one applied. Two addresses can be one word of shared memory, but only
        // at the same offset in their pages.
        constexpr uint64_t kSmallestPage = 4096;
        std::bitset<kSmallestPage / sizeof(uint64_t)> offsets;
        const auto rest = copies.subspan(done, std::min(copies.size() - done, kAtomicsAtOnce));
        size_t count = 0;
        for (; count < rest.size(); ++count) {
            const Address& word = rest[count].address;
            if (count > 0 && word == rest[count - 1].address) continue;
            const size_t offset = word.value % kSmallestPage / sizeof(uint64_t);
            if (offsets[offset]) break;
            offsets.set(offset);
        }
        const size_t succeeded = run_atomic_group(rest.first(count));
        done += succeeded;
        if (succeeded < count) break;
    }
    return done;
}

// Reads each word once, applies the operations in order, and writes back what has changed.
size_t Queue::run_atomic_group(std::span<const Copy> atomics) {
    std::array<Copy, kAtomicsAtOnce> steps;
    std::array<uint64_t, kAtomicsAtOnce> values{};
    size_t words = 0;
    // A step's tag names the first operation on its word.
    for (uint32_t i = 0; i < atomics.size(); ++i) {
        if (i > 0 && atomics[i].address == atomics[i - 1].address) continue;
        steps[words] = {atomics[i].address, &values[words], sizeof(uint64_t),
                        Kind::read,         false,          Tag{.sequence = i}};
        ++words;
    }
    const size_t readable = run_copies({steps.data(), words});
    const auto first_on = [&](size_t word) -> size_t {
        return word < words ? steps[word].tag.sequence : atomics.size();
    };
    const size_t applied = first_on(readable);

    size_t writes = 0;
    for (size_t word = 0; word < readable; ++word) {
        uint64_t& value = values[word];
        const uint64_t before = value;
        for (size_t i = first_on(word); i < first_on(word + 1); ++i) {
            Atomic& operation = *static_cast<Atomic*>(atomics[i].local);
            operation.original = value;
            if (!operation.compare_and_swap)
                value += operation.operand;
            else if (value == operation.compare)
                value = operation.operand;
        }
        if (value != before) (steps[writes++] = steps[word]).kind = Kind::write;
    }
    const size_t written = writes > 0 ? run_copies({steps.data(), writes}) : 0;
    return written < writes ? steps[written].tag.sequence : applied;
}

}  // namespace uroce::dma
