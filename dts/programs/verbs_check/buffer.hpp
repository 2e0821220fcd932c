// A message's place in memory, the bytes that belong there, and the guard bytes around them.
#pragma once

#include <cstring>
#include <span>

#include "options.hpp"

namespace verbs_check {

// SplitMix64: both ends draw the same numbers, whatever their C++ library.
class Random {
public:
    explicit Random(uint64_t seed) : state_(seed) {}

    uint64_t next() {
        uint64_t value = state_ += 0x9e3779b97f4a7c15;
        value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
        value = (value ^ value >> 27) * 0x94d049bb133111eb;
        return value ^ value >> 31;
    }
    uint32_t up_to(uint32_t most) { return next() % (uint64_t{most} + 1); }
    bool one_in(uint32_t count) { return next() % count == 0; }
    Random branch(uint64_t label) const {
        return Random(Random(state_ ^ Random(label).next()).next());
    }

private:
    uint64_t state_;
};

inline constexpr uint8_t kGuardByte = 0xa5;

// The bytes stay valid until this thread's next call. The last one is never kGuardByte.
inline std::span<const uint8_t> payload(uint64_t key, uint32_t size) {
    thread_local std::vector<uint64_t> words;
    words.resize(std::max(words.size(), size / sizeof(uint64_t) + 1));
    Random random(key);
    std::generate_n(words.begin(), size / sizeof(uint64_t) + 1, [&] { return random.next(); });
    const std::span bytes(reinterpret_cast<uint8_t*>(words.data()), size);
    if (size > 0 && bytes.back() == kGuardByte) bytes.back() = 0;
    return bytes;
}

// Pieces at ascending offsets into a region. All else between its bounds is guard bytes.
class Buffer {
public:
    struct Piece {
        size_t offset;
        uint32_t length;
    };

    // How far apart buffers must start. It keeps the alignment that atomics need.
    static size_t stride(size_t capacity, uint32_t pieces) {
        return (capacity + (pieces + 1) * kMaxGap + 7) / 8 * 8;
    }

    Buffer() = default;

    // Cuts `capacity` bytes at random. The first piece has at least `head` of them.
    Buffer(size_t start, uint32_t capacity, uint32_t max_pieces, Random& random, uint32_t head = 0)
        : start_(start), end_(start) {
        for (uint32_t left = 1 + random.up_to(max_pieces - 1); capacity > 0; --left, head = 0) {
            const uint32_t length =
                left == 1 ? capacity : std::max(head, 1 + random.up_to(capacity - 1));
            // An atomic's result lands on an aligned word.
            end_ += length == sizeof(uint64_t) ? kMaxGap : 1 + random.up_to(kMaxGap - 1);
            pieces_.push_back({end_, length});
            end_ += length;
            capacity -= length;
        }
        end_ += kMaxGap;
    }

    std::span<const Piece> pieces() const { return pieces_; }
    size_t first_offset() const { return pieces_.empty() ? start_ : pieces_.front().offset; }

    void clear(uint8_t* region) const { std::memset(region + start_, kGuardByte, end_ - start_); }

    void store(uint8_t* region, std::span<const uint8_t> bytes) const {
        clear(region);
        for (const Piece& piece : pieces_) {
            std::memcpy(region + piece.offset, bytes.data(), piece.length);
            bytes = bytes.subspan(piece.length);
        }
    }

    // Requires `bytes` after `ignored` ones of any value, and guard bytes everywhere else.
    void expect(const uint8_t* region, std::span<const uint8_t> bytes, uint32_t ignored = 0) const {
        size_t checked_to = start_;
        size_t done = 0;
        for (Piece piece : pieces_) {
            expect_guard(region, checked_to, piece.offset);
            piece = {piece.offset + ignored, piece.length - ignored};
            ignored = 0;
            const auto wanted =
                bytes.subspan(done, std::min<size_t>(piece.length, bytes.size() - done));
            const uint8_t* found = region + piece.offset;
            if (!std::equal(wanted.begin(), wanted.end(), found)) {
                const size_t at = std::mismatch(wanted.begin(), wanted.end(), found).second - found;
                fail(EBADMSG, "byte {} is {:#04x}, not {:#04x}", done + at, found[at], wanted[at]);
            }
            done += wanted.size();
            checked_to = piece.offset + wanted.size();
        }
        expect_guard(region, checked_to, end_);
    }

private:
    static constexpr uint32_t kMaxGap = 32;

    void expect_guard(const uint8_t* region, size_t from, size_t to) const {
        for (size_t at = from; at < to; ++at) {
            if (region[at] != kGuardByte)
                fail(EBADMSG, "the guard byte at {} in its buffer is {:#04x}", at - start_,
                     region[at]);
        }
    }

    size_t start_ = 0;
    size_t end_ = 0;
    std::vector<Piece> pieces_;
};

}  // namespace verbs_check
