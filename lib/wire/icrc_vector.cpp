// The ICRC by wide carry-less multiplication. ISA-L needs two calls for a frame, because of the
// variant bits, and each ends in a reduction that costs as much as a kilobyte of data.
//
// A CRC is the remainder of the message, as a polynomial, times x^32. A 16-byte lane that lies n
// bits before another can be folded into it by multiplying it with the remainder of x^n. As the
// CRC is reflected, the lowest bit of every value here is its highest power of x.
#include "wire/icrc_kernels.hpp"

#ifdef __x86_64__
#include <immintrin.h>

#include <algorithm>
#include <utility>

#define UROCE_AVX2 [[gnu::target("avx2,pclmul,vpclmulqdq")]]
#define UROCE_AVX512 [[gnu::target("avx512f,avx2,pclmul,vpclmulqdq")]]

namespace uroce::wire {
namespace {

constexpr uint32_t kPolynomial = 0xedb88320;  // without its x^32
constexpr int kWord = 4;
constexpr int kLane = 16;
constexpr int kBlock = 64;

// The remainder of x^power. The power may be negative, since x has an inverse.
constexpr uint32_t remainder_of_x_to(int power) {
    uint32_t value = 1U << 31;
    for (; power > 0; --power) value = value & 1 ? value >> 1 ^ kPolynomial : value >> 1;
    for (; power < 0; ++power) value = value >> 31 ? (value ^ kPolynomial) << 1 | 1 : value << 1;
    return value;
}

// x^95 divided by the polynomial, for Barrett's reduction.
constexpr uint64_t kReciprocal = [] {
    uint64_t quotient = 0;
    for (int bit = 0; bit < 64; ++bit) quotient |= uint64_t{remainder_of_x_to(31 + bit) & 1} << bit;
    return quotient;
}();

// A factor for each half of each lane of a block.
struct alignas(kBlock) Factors {
    std::array<uint64_t, 8> halves;
};

// Moves the first lane `bytes` on, and each later lane `less_a_lane` fewer. Multiplying two
// reflected values of 64 and 32 bits into 128 brings a factor of x^33 by itself.
constexpr Factors moving_by(int bytes, int less_a_lane = 0) {
    Factors factors{};
    for (size_t half = 0; half < factors.halves.size(); half += 2, bytes -= less_a_lane) {
        factors.halves[half] = remainder_of_x_to(8 * bytes + 64 - 33);
        factors.halves[half + 1] = remainder_of_x_to(8 * bytes - 33);
    }
    return factors;
}

template <int Blocks>
constexpr Factors kByBlocks = moving_by(kBlock * Blocks);

// The last block is filled up with words of zeros, and there is an entry for each number of them.
// It takes them off again, and moves every lane to 8 bytes past the message's end.
constexpr auto kToTheEnd = [] {
    std::array<Factors, kBlock / kWord> table{};
    for (int zeros = 0; zeros < kBlock / kWord; ++zeros)
        table[zeros] = moving_by(kBlock - kLane - kWord * zeros + 8, kLane);
    return table;
}();

// `lane` has 96 bits, and then 32 zeros.
UROCE_AVX2 uint32_t remainder_of(const __m128i& lane) {
    const __m128i constants = _mm_set_epi64x(int64_t{kPolynomial} << 1 | 1, kReciprocal);
    const __m128i quotient = _mm_clmulepi64_si128(lane, constants, 0x00);
    return _mm_extract_epi32(lane ^ _mm_clmulepi64_si128(quotient, constants, 0x10), 2);
}

// The two kinds of block. Neither is ever passed by value, which takes the callee's instruction
// set.

struct Avx512Block {
    UROCE_AVX512 void add(const uint8_t* bytes) { lanes ^= _mm512_loadu_si512(bytes); }
    UROCE_AVX512 void add(const Avx512Block& other) { lanes ^= other.lanes; }
    UROCE_AVX512 void add_words(const uint8_t* bytes, int count) {
        lanes ^= _mm512_maskz_loadu_epi32((1U << count) - 1, bytes);
    }
    UROCE_AVX512 void set_bits(const uint8_t* bytes) { lanes |= _mm512_loadu_si512(bytes); }
    UROCE_AVX512 void multiply(const Factors& factors) {
        const __m512i by = _mm512_load_si512(&factors);
        lanes = _mm512_clmulepi64_epi128(lanes, by, 0) ^ _mm512_clmulepi64_epi128(lanes, by, 0x11);
    }
    UROCE_AVX512 uint32_t remainder() const {
        const __m256i pair = _mm512_maskz_extracti64x4_epi64(0xf, lanes, 0) ^
                             _mm512_maskz_extracti64x4_epi64(0xf, lanes, 1);
        return remainder_of(_mm256_castsi256_si128(pair) ^ _mm256_extracti128_si256(pair, 1));
    }

    __m512i lanes;
};

struct Avx2Block {
    UROCE_AVX2 static __m256i half_of(const void* bytes, int half) {
        return _mm256_loadu_si256(static_cast<const __m256i*>(bytes) + half);
    }
    UROCE_AVX2 static __m256i words_of(const uint8_t* bytes, int half, int count) {
        const __m256i wanted = _mm256_cmpgt_epi32(_mm256_set1_epi32(count - 8 * half),
                                                  _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
        return _mm256_maskload_epi32(reinterpret_cast<const int*>(bytes) + size_t{8} * half,
                                     wanted);
    }
    UROCE_AVX2 static __m256i product(__m256i lanes, __m256i by) {
        return _mm256_clmulepi64_epi128(lanes, by, 0) ^ _mm256_clmulepi64_epi128(lanes, by, 0x11);
    }

    UROCE_AVX2 void add(const uint8_t* bytes) { add({half_of(bytes, 0), half_of(bytes, 1)}); }
    UROCE_AVX2 void add(const Avx2Block& other) {
        low ^= other.low;
        high ^= other.high;
    }
    UROCE_AVX2 void add_words(const uint8_t* bytes, int count) {
        add({words_of(bytes, 0, count), words_of(bytes, 1, count)});
    }
    UROCE_AVX2 void set_bits(const uint8_t* bytes) {
        low |= half_of(bytes, 0);
        high |= half_of(bytes, 1);
    }
    UROCE_AVX2 void multiply(const Factors& factors) {
        low = product(low, half_of(&factors, 0));
        high = product(high, half_of(&factors, 1));
    }
    UROCE_AVX2 uint32_t remainder() const {
        const __m256i pair = low ^ high;
        return remainder_of(_mm256_castsi256_si128(pair) ^ _mm256_extracti128_si256(pair, 1));
    }

    __m256i low;
    __m256i high;
};

// Four sums at once, since each product takes several cycles to come. `at` is the block after
// `sum`, and at least three are left.
template <class Block>
void fold_in_fours(Block& sum, const uint8_t*& at, const uint8_t* end) {
    Block second{};
    Block third{};
    Block fourth{};
    const auto add = [&](Block& block) { block.add(std::exchange(at, at + kBlock)); };
    const auto fold = [&](auto&... blocks) { ((blocks.multiply(kByBlocks<4>), add(blocks)), ...); };
    add(second);
    add(third);
    add(fourth);
    while (end - at >= ptrdiff_t{4} * kBlock) fold(sum, second, third, fourth);

    sum.multiply(kByBlocks<3>);
    second.multiply(kByBlocks<2>);
    third.multiply(kByBlocks<1>);
    sum.add(second);
    third.add(fourth);
    sum.add(third);
}

template <class Block>
uint32_t icrc_in_blocks(Bytes covered, const VariantBits& variant) {
    alignas(kBlock) static constexpr std::array<uint32_t, kBlock / kWord> kSeedBlock{kIcrcSeed};
    const uint8_t* at = covered.data();
    const uint8_t* const end = at + covered.size();
    Block sum{};
    const auto add_next = [&] {
        const int bytes = static_cast<int>(std::min<ptrdiff_t>(end - at, kBlock));
        sum.add_words(std::exchange(at, at + bytes), bytes / kWord);
    };

    add_next();
    sum.set_bits(variant.data());
    sum.add(reinterpret_cast<const uint8_t*>(kSeedBlock.data()));
    if (end - at >= ptrdiff_t{3} * kBlock) fold_in_fours(sum, at, end);
    while (at < end) {
        sum.multiply(kByBlocks<1>);
        add_next();
    }
    sum.multiply(kToTheEnd[-covered.size() % kBlock / kWord]);
    return ~sum.remainder();
}

UROCE_AVX512 [[gnu::flatten]] uint32_t avx512_icrc(Bytes covered, const VariantBits& variant) {
    return icrc_in_blocks<Avx512Block>(covered, variant);
}

UROCE_AVX2 [[gnu::flatten]] uint32_t avx2_icrc(Bytes covered, const VariantBits& variant) {
    return icrc_in_blocks<Avx2Block>(covered, variant);
}

}  // namespace

std::vector<IcrcKernel> vector_icrc_kernels() {
    __builtin_cpu_init();
    if (!__builtin_cpu_supports("vpclmulqdq") || !__builtin_cpu_supports("avx2")) return {};
    if (!__builtin_cpu_supports("avx512f")) return {avx2_icrc};
    return {avx512_icrc, avx2_icrc};
}

}  // namespace uroce::wire
#else
std::vector<uroce::wire::IcrcKernel> uroce::wire::vector_icrc_kernels() { return {}; }
#endif
