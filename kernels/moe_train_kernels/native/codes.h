// The levels that stored codes select, a step of 32 codes at a time.
#pragma once

#if defined(__AVX512F__) || (defined(__AVX2__) && defined(__F16C__))
#include <immintrin.h>
#define WITH_WIDENING
#endif

#include "matrices.h"

constexpr Index STEP = Matrices::ALIGNMENT;
using Step = Vec[STEP / LANES];

INLINE float float_of(std::uint32_t bits) { return read_as<float>(&bits); }

INLINE float from_fp16(std::uint16_t half) {
  const std::uint32_t size = half & 0x7fff, bias = size < 0x7c00 ? 112 : 224;
  const float value = size < 0x400 ? size * 0x1p-24f : float_of((size << 13) + (bias << 23));
  return half & 0x8000 ? -value : value;
}

using Shorts = std::uint16_t __attribute__((vector_size(32), aligned(1)));

// Compilers make slow code of these conversions unless they are told the instructions.
#if defined(__AVX512F__)
INLINE void widen_fp16(Shorts x, Vec* to) { *to = _mm512_cvtph_ps((__m256i)x); }
INLINE Vec widen_bf16(const char* from) {
  return (Vec)((BitsVec)_mm512_cvtepu16_epi32(read_as<__m256i>(from)) << 16);
}
INLINE IntVec widen_int8(const char* from) { return (IntVec)_mm512_cvtepi8_epi32(read_as<__m128i>(from)); }
#elif defined(WITH_WIDENING)
INLINE void widen_fp16(Shorts x, Vec* to) {
  to[0] = _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)x));
  to[1] = _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)x, 1));
}
INLINE Vec widen_bf16(const char* from) {
  // The load fills both halves, so one shuffle within them does it. -1 selects a zero.
  const __m256i places = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,
                                          -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  return (Vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)from)), places);
}
INLINE IntVec widen_int8(const char* from) {
  return (IntVec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
}
#else
INLINE void widen_fp16(const Shorts& x, Vec* to) {
  for (Index j = 0; j < 16; ++j) to[j / LANES][j % LANES] = from_fp16(x[j]);
}
INLINE Vec widen_bf16(const char* from) { return load(reinterpret_cast<const Bf16*>(from)); }
INLINE IntVec widen_int8(const char* from) {
  IntVec v;
  for (Index lane = 0; lane < LANES; ++lane) v[lane] = std::int8_t(from[lane]);
  return v;
}
#endif

// Each byte with its sign in the upper half.
INLINE void extend_bytes(const char* from, Shorts& to) {
#if defined(WITH_WIDENING)
  to = (Shorts)_mm256_cvtepi8_epi16(read_as<__m128i>(from));
#else
  for (Index j = 0; j < 16; ++j) to[j] = std::int8_t(from[j]);
#endif
}

constexpr float E4M3_UNIT = 256;

// `Codes<KIND>(format)(from, levels)` reads one step. Levels of e4m3 come divided by `E4M3_UNIT`.
template <Number KIND>
struct Codes {
  explicit Codes(const Format&) {}

  INLINE void operator()(const char* from, Step& levels) const {
    constexpr bool IS_HALF = KIND == FP16 || KIND == E5M2 || KIND == E4M3;
#pragma GCC unroll 8
    for (Index j = 0; j < STEP; j += IS_HALF ? 16 : LANES) {
      const char* codes = from + j * bits_of(KIND) / 8;
      Vec& to = levels[j / LANES];
      if constexpr (IS_HALF) through_fp16(codes, &to);
      if constexpr (KIND == INT8) to = __builtin_convertvector(widen_int8(codes), Vec);
      if constexpr (KIND == UINT8) to = __builtin_convertvector((widen_int8(codes) & 255) - 128, Vec);
      if constexpr (KIND == BF16) to = widen_bf16(codes);
      if constexpr (KIND == FP32) to = read_as<Vec>(codes);
    }
  }

 private:
  // e5m2 is the upper byte of an fp16. e4m3 fits one too, with an exponent that is 8 too low.
  static INLINE void through_fp16(const char* from, Vec* to) {
    Shorts x;
    if constexpr (KIND == FP16) x = *reinterpret_cast<const Shorts*>(from);
    else extend_bytes(from, x);
    if constexpr (KIND == E5M2) x <<= 8;
    if constexpr (KIND == E4M3) {
      x <<= 7;
      x ^= (x + 0x80) & 0x4000;  // clears the sign's copy, unless all bits are set, which is a NaN
    }
    widen_fp16(x, to);
  }
};

// 4-bit codes also have `of_lanes(words, use)`, for words that are each from another row. It calls
// `use(byte, nibble, levels)` for a word's eight codes. Nibble 0 is the low one.
#if defined(__AVX512F__)
// The table of levels fits one register.
template <>
struct Codes<NIBBLE> {
  explicit Codes(const Format& format) : table_(load(format.levels)) {
    for (Index lane = 0; lane < LANES; ++lane) shifts_[lane] = 4 * (lane % 8 ^ format.is_high_first);
  }

  INLINE void operator()(const char* from, Step& levels) const {
    constexpr IntVec is_second{0, 0, 0, 0, 0, 0, 0, 0, -1, -1, -1, -1, -1, -1, -1, -1};
#pragma GCC unroll 2
    for (Vec& v : levels) {
      const BitsVec first = read_as<std::uint32_t>(from) + BitsVec{};
      const BitsVec second = read_as<std::uint32_t>(from + 4) + BitsVec{};
      v = _mm512_permutexvar_ps((__m512i)((is_second ? second : first) >> shifts_), table_);
      from += 8;
    }
  }

  template <class Use>
  INLINE void of_lanes(BitsVec words, Use use) const {
#pragma GCC unroll 8
    for (int code = 0; code < 8; ++code) {
      use(code / 2, code % 2, _mm512_permutexvar_ps((__m512i)(words >> 4 * code), table_));
    }
  }

 private:
  Vec table_;
  BitsVec shifts_;
};
#elif defined(WITH_WIDENING)
// It looks up each byte of the levels apart, for 32 codes at once, and interleaves the results.
template <>
struct Codes<NIBBLE> {
  explicit Codes(const Format& format) {
    for (Index byte = 0; byte < 4; ++byte) tables_[byte] = in_both_halves(format.level_bytes[byte]);
    are_bf16_ = _mm256_testz_si256(tables_[0] | tables_[1], tables_[0] | tables_[1]);
    low_ = _mm256_set1_epi16(format.is_high_first ? 0x0f00 : 0x000f);
    high_ = _mm256_set1_epi16(format.is_high_first ? 0x000f : 0x0f00);
  }

  bool are_bf16() const { return are_bf16_; }

  INLINE void operator()(const char* from, Step& levels) const {
    // Interleaving stays within each half of a register, so the halves take four codes in turn.
    const __m256i places = _mm256_setr_epi8(0, 0, 1, 1, 4, 4, 5, 5, 8, 8, 9, 9, 12, 12, 13, 13,
                                            2, 2, 3, 3, 6, 6, 7, 7, 10, 10, 11, 11, 14, 14, 15, 15);
    const __m256i bytes = _mm256_shuffle_epi8(in_both_halves(from), places);
    const __m256i codes = (bytes & low_) | (_mm256_srli_epi16(bytes, 4) & high_);
    __m256i upper[2], lower[2] = {};
    look_up(tables_ + 2, codes, upper);
    if (!are_bf16_) look_up(tables_, codes, lower);
#pragma GCC unroll 2
    for (Index half = 0; half < 2; ++half) {
      levels[2 * half] = (Vec)_mm256_unpacklo_epi16(lower[half], upper[half]);
      levels[2 * half + 1] = (Vec)_mm256_unpackhi_epi16(lower[half], upper[half]);
    }
  }

  template <class Use>
  INLINE void of_lanes(BitsVec words, Use use) const {
    // After this, interleaving gives each lane a pair of its own codes.
    const __m256i places = _mm256_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15,
                                            0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    const BitsVec bytes = (BitsVec)_mm256_shuffle_epi8((__m256i)words, places);
    if (__builtin_expect(are_bf16_, 1)) of_pairs<true>(bytes, use);
    else of_pairs<false>(bytes, use);
  }

 private:
  template <bool ARE_BF16, class Use>
  INLINE void of_pairs(BitsVec bytes, Use use) const {
    __m256i upper[2][2], lower[2][2] = {};
#pragma GCC unroll 2
    for (int nibble = 0; nibble < 2; ++nibble) {
      const __m256i codes = (__m256i)(bytes >> 4 * nibble & 0x0f0f0f0f);
      look_up(tables_ + 2, codes, upper[nibble]);
      if (!ARE_BF16) look_up(tables_, codes, lower[nibble]);
    }
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const int pair = i / 2, nibble = i % 2;
      const BitsVec high = (BitsVec)upper[nibble][pair], low = (BitsVec)lower[nibble][pair];
      use(2 * pair, nibble, (Vec)(high << 16 | (low & 0xffff)));
      use(2 * pair + 1, nibble, (Vec)((high & 0xffff0000) | low >> 16));
    }
  }

  static INLINE __m256i in_both_halves(const void* from) {
    return _mm256_broadcastsi128_si256(_mm_loadu_si128(static_cast<const __m128i*>(from)));
  }

  // Two bytes of each level.
  static INLINE void look_up(const __m256i* tables, __m256i codes, __m256i (&shorts)[2]) {
    const __m256i low = _mm256_shuffle_epi8(tables[0], codes), high = _mm256_shuffle_epi8(tables[1], codes);
    shorts[0] = _mm256_unpacklo_epi8(low, high);
    shorts[1] = _mm256_unpackhi_epi8(low, high);
  }

  __m256i tables_[4], low_, high_;
  bool are_bf16_;  // the levels' two lower bytes are zero
};
#else
template <>
struct Codes<NIBBLE> {
  explicit Codes(const Format& format) : format_(format) {}

  INLINE void operator()(const char* from, Step& levels) const {
#pragma GCC unroll 32
    for (Index j = 0; j < STEP; ++j) {
      const int code = from[j / 2] >> 4 * (j % 2 ^ format_.is_high_first) & 15;
      levels[j / LANES][j % LANES] = format_.levels[code];
    }
  }

  template <class Use>
  INLINE void of_lanes(BitsVec words, Use use) const {
    for (int code = 0; code < 8; ++code) {
      Vec levels{};
      for (Index lane = 0; lane < LANES; ++lane) levels[lane] = format_.levels[words[lane] >> 4 * code & 15];
      use(code / 2, code % 2, levels);
    }
  }

 private:
  const Format& format_;
};
#endif
