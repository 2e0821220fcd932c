// What the fuzz targets share.
#pragma once

#include <fuzzer/FuzzedDataProvider.h>

#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <vector>

namespace uroce::test {

// Turns a fuzzer's bytes into choices.
class Input : FuzzedDataProvider {
public:
    using FuzzedDataProvider::FuzzedDataProvider;

    explicit operator bool() { return remaining_bytes() > 0; }
    bool flag() { return ConsumeBool(); }
    uint32_t below(uint32_t end) { return ConsumeIntegralInRange<uint32_t>(0, end - 1); }
    template <class T>
    T any() {
        return ConsumeIntegral<T>();
    }
    // Mostly the value that makes sense, so that runs get deep.
    template <class T>
    T mostly(T sensible) {
        return below(16) == 15 ? any<T>() : sensible;
    }
    template <class T>
    T pick(std::initializer_list<T> choices) {
        return choices.begin()[below(choices.size())];
    }
    std::vector<uint8_t> bytes(size_t most) { return ConsumeBytes<uint8_t>(below(most + 1)); }
};

inline void require(bool holds, const char* claim) {
    if (holds) return;
    std::fprintf(stderr, "not true: %s\n", claim);
    std::abort();
}

}  // namespace uroce::test
