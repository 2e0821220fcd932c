#include "dma/queue.hpp"

#include <algorithm>
#include <bitset>
#include <cstring>
#include <mutex>
#include <utility>

#include "base/store_once.hpp"
#include "dma/pin_table.hpp"

namespace uroce::dma {
namespace {

// An atomic is a read and a write, so all workers take turns. One lock serves every address,
// because two programs may see the same shared word at different ones.
std::mutex atomics_lock;

void* pointer(const Address& place) { return reinterpret_cast<void*>(place.address); }

}  // namespace

void Queue::land_last_word_last() {
    Copy& body = copies_[size_ - 1];
    const uint32_t tail = (body.place.address + body.size - 1) % sizeof(uint64_t) + 1;
    if (body.size <= tail) return;
    body.size -= tail;
    write({body.place.space, body.place.address + body.size, body.place.pin},
          {static_cast<uint8_t*>(body.local) + body.size, tail}, body.tag);
}

void Queue::take_from(Queue& other) {
    size_ = std::exchange(other.size_, 0);
    std::copy_n(other.copies_.begin(), size_, copies_.begin());
}

void Queue::flush() {
    while (!flush_until_failure()) {
        const Tag failed = copies_.front().tag;
        size_ -= std::ranges::remove(std::span(copies_).first(size_), failed.client,
                                     [](const Copy& copy) { return copy.tag.client; })
                     .size();
        failed.client->copy_failed(failed);
    }
}

bool Queue::flush_until_failure() {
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

size_t Queue::run(std::span<const Copy> copies) {
    const bool reading = copies.front().kind == Kind::read;
    if (!copies.front().place.space) {
        for (const Copy& copy : copies)
            reading ? void(std::memcpy(copy.local, pointer(copy.place), copy.size))
                    : store_once(pointer(copy.place), copy.local, copy.size);
        return copies.size();
    }
    for (size_t done = 0;; ++done) {
        const auto [whole, bytes] = run_in_place(copies.subspan(done));
        done += whole;
        if (done == copies.size()) return done;
        const Copy& copy = copies[done];
        const std::span rest(static_cast<uint8_t*>(copy.local) + bytes, copy.size - bytes);
        if (!copy.place.pin ||
            !copy.place.pin->transfer(reading ? Direction::read : Direction::write,
                                      copy.place.address + bytes, rest))
            return done;
        if (done + 1 == copies.size()) return copies.size();
    }
}

Queue::Progress Queue::run_in_place(std::span<const Copy> copies) {
    const bool reading = copies.front().kind == Kind::read;
    AddressSpace& space = *copies.front().place.space;
    const Direction direction = reading ? Direction::read : Direction::write;
    const PinTable::Access access(space.pins, direction);
    // The kernel pins each remote piece anew, so neighbours become one. A gap that is read too
    // is less than a page, so it lies in pages that the copies touch anyway.
    size_t locals = 0;
    size_t pieces = 0;
    uint64_t end = 0;
    for (const Copy& copy : copies) {
        const Address& place = copy.place;
        const std::optional<uint64_t> address =
            place.pin ? place.pin->locate(place.address, copy.size) : place.address;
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
    size_t moved = space.transfer(direction, {local_.data(), locals}, {remote_.data(), pieces});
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
            const Address& word = rest[count].place;
            if (count > 0 && word == rest[count - 1].place) continue;
            const size_t offset = word.address % kSmallestPage / sizeof(uint64_t);
            if (offsets[offset]) break;
            offsets.set(offset);
        }
        const size_t succeeded = run_together(rest.first(count));
        done += succeeded;
        if (succeeded < count) break;
    }
    return done;
}

// Reads each word once, applies the operations in order, and writes back what has changed.
size_t Queue::run_together(std::span<const Copy> atomics) {
    std::array<Copy, kAtomicsAtOnce> steps;
    std::array<uint64_t, kAtomicsAtOnce> values{};
    size_t words = 0;
    // A step's tag names the first operation on its word.
    for (uint32_t i = 0; i < atomics.size(); ++i) {
        if (i > 0 && atomics[i].place == atomics[i - 1].place) continue;
        steps[words] = {atomics[i].place, &values[words], sizeof(uint64_t), Kind::read,
                        Tag{.sequence = i}};
        ++words;
    }
    const size_t readable = run({steps.data(), words});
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
    const size_t written = writes > 0 ? run({steps.data(), writes}) : 0;
    return written < writes ? steps[written].tag.sequence : applied;
}

}  // namespace uroce::dma
