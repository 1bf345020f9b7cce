// Dot products of the integers within each 32-bit lane, by instruction set.
#pragma once
#include "../vector.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

typedef std::int16_t Pairs __attribute__((vector_size(4 * LANES)));
typedef std::int8_t Bytes __attribute__((vector_size(4 * LANES)));

#if defined(__AVX512F__)
#define X86(operation, ...) _mm512_##operation(__VA_ARGS__)
using Register = __m512i;
#elif defined(__AVX2__)
#define X86(operation, ...) _mm256_##operation(__VA_ARGS__)
using Register = __m256i;
#elif defined(__SSE2__)
#define X86(operation, ...) _mm_##operation(__VA_ARGS__)
using Register = __m128i;
#endif

#if defined(__AVX512VNNI__)
#define VNNI(operation, ...) _mm512_##operation##_epi32(__VA_ARGS__)
#elif defined(__AVXVNNI__)
#define VNNI(operation, ...) _mm256_##operation##_avx_epi32(__VA_ARGS__)
#endif

INLINE Words splat_word(const void* from) { return read_as<std::uint32_t>(from) + Words{}; }

// Integer sums may be reordered, and GCC would then hold more of them than there are registers.
template <class Vector>
INLINE Vector in_order(Vector sums) {
#if defined(X86)
  asm("" : "+v"(sums));
#endif
  return sums;
}

// A lane's signed bytes 0 and 2, or 1 and 3, as 16-bit integers.
INLINE Words widen_bytes(Words bytes, int odd) {
  return (Words)((odd ? (Pairs)bytes : (Pairs)(bytes << 8)) >> 8);
}

// Adds the products of each lane's two signed 16-bit integers.
INLINE Integers dot_pairs(Integers sums, Words a, Words b) {
#if defined(VNNI)
  return (Integers)VNNI(dpwssd, (Register)sums, (Register)a, (Register)b);
#elif defined(X86)
  return in_order(sums + (Integers)X86(madd_epi16, (Register)a, (Register)b));
#else
  const auto high = [](Words pairs) ALWAYS { return (Integers)pairs >> 16; };
  return sums + high(a << 16) * high(b << 16) + high(a) * high(b);
#endif
}

// The sums of up to 8 products of nibbles with signed bytes, four of each to a lane. So few fit in
// 16 bits, which spares a CPU with no dot product of bytes half of its multiplications.
struct NibbleSums {
  Integers sums = {};

  INLINE void add(Words nibbles, Words bytes) {
#if defined(VNNI)
    sums = (Integers)VNNI(dpbusd, (Register)sums, (Register)nibbles, (Register)bytes);
#elif defined(__ARM_FEATURE_DOTPROD)
    sums = (Integers)vdotq_s32((int32x4_t)sums, (int8x16_t)nibbles, (int8x16_t)bytes);
#elif defined(__AVX2__)
    sums = (Integers)((Pairs)sums + (Pairs)X86(maddubs_epi16, (Register)nibbles, (Register)bytes));
#else
    UNROLL for (int odd = 0; odd < 2; odd++) {
      const Pairs products = (Pairs)widen_bytes(nibbles, odd) * (Pairs)widen_bytes(bytes, odd);
      sums = (Integers)((Pairs)sums + products);
    }
#endif
  }

  INLINE Integers total() const {
#if defined(VNNI) || defined(__ARM_FEATURE_DOTPROD)
    return sums;
#else
    return dot_pairs(Integers{}, (Words)sums, 0x00010001 + Words{});
#endif
  }
};

// The sums of int8 weights' products with 16-bit inputs, four of each to a lane, in two turns.
// Arm takes the inputs' low bytes and then their high ones. The rest take inputs 0 and 2, and then
// 1 and 3, with the weights widened to match.
struct ByteSums {
  typedef std::uint64_t Quads __attribute__((vector_size(4 * LANES)));

#if defined(__ARM_FEATURE_DOTPROD)
  static constexpr int VECTORS = 2;
  static constexpr bool WIDENS = false;
  Integers sums[2] = {};

  static INLINE Words arrange(Pairs inputs) {
    // A low byte counts as signed, so the high one makes up for it.
    const Pairs carried = inputs + ((inputs & 0x80) << 1);
    const uint8x16_t places = {0, 2, 4, 6, 1, 3, 5, 7, 8, 10, 12, 14, 9, 11, 13, 15};
    return (Words)vqtbl1q_u8((uint8x16_t)carried, places);
  }
  static INLINE Words weights(Words bytes, int) { return bytes; }
  INLINE void add(int turn, Words weights, Words inputs) {
    sums[turn] = (Integers)vdotq_s32((int32x4_t)sums[turn], (int8x16_t)weights, (int8x16_t)inputs);
  }
  INLINE Integers total() const { return (Integers)((Words)sums[0] + ((Words)sums[1] << 8)); }
#else
  static constexpr int VECTORS = 1;
  static constexpr bool WIDENS = true;
  Integers sums = {};

  static INLINE Words arrange(Pairs inputs) {
    const Quads quads = (Quads)inputs, swap = (quads ^ quads >> 16) & 0xffff0000;
    return (Words)(quads ^ swap ^ swap << 16);
  }
  static INLINE Words weights(Words bytes, int turn) { return widen_bytes(bytes, turn); }
  INLINE void add(int, Words weights, Words inputs) { sums = dot_pairs(sums, weights, inputs); }
  INLINE Integers total() const { return sums; }
#endif
};

// To the nearest integer, and to the even one in a tie, for sizes below 2^22.
INLINE Integers rounded(Floats values) { return (Integers)(values + 0x1.8p23f) - 0x4b400000; }

INLINE Floats magnitude(Floats values) { return (Floats)((Words)values & 0x7fffffff); }

INLINE float largest(Floats values) {
  float peak = values[0];
  UNROLL for (int i = 1; i < LANES; i++) peak = std::max<float>(peak, values[i]);
  return peak;
}
