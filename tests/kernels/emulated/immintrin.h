// The AVX-512 and AMX instructions that the kernels use, in plain C++, after Intel's descriptions.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

using __m512 = float __attribute__((vector_size(64), aligned(4)));
using __m512bh = std::uint16_t __attribute__((vector_size(64), aligned(2)));
using __m256bh = std::uint16_t __attribute__((vector_size(32), aligned(2)));
using __m128i = long long __attribute__((vector_size(16)));
using __m256i = long long __attribute__((vector_size(32)));
using __m512i = long long __attribute__((vector_size(64)));

// Converts each element of a vector.
template <class Result, class To, class From, class Vector>
inline Result converted(Vector narrow) {
  From from[16];
  To to[16];
  std::memcpy(from, &narrow, sizeof from);
  for (int i = 0; i < 16; ++i) to[i] = from[i];
  return __builtin_bit_cast(Result, to);
}

inline __m256i _mm256_cvtepi8_epi16(__m128i x) { return converted<__m256i, std::int16_t, std::int8_t>(x); }
inline __m512i _mm512_cvtepi8_epi32(__m128i x) { return converted<__m512i, std::int32_t, std::int8_t>(x); }
inline __m512i _mm512_cvtepu16_epi32(__m256i x) { return converted<__m512i, std::int32_t, std::uint16_t>(x); }

inline __m512i _mm512_maskz_loadu_epi8(std::uint64_t mask, const void* from) {
  char bytes[64];
  for (int i = 0; i < 64; ++i) bytes[i] = mask >> i & 1 ? ((const char*)from)[i] : 0;
  return __builtin_bit_cast(__m512i, bytes);
}

inline void _mm512_mask_storeu_epi8(void* to, std::uint64_t mask, __m512i x) {
  for (int i = 0; i < 64; ++i) {
    if (mask >> i & 1) ((char*)to)[i] = ((const char*)&x)[i];
  }
}

inline __m512 _mm512_cvtph_ps(__m256i x) {
  const __m256bh halves = (__m256bh)x;
  __m512 wide;
  for (int i = 0; i < 16; ++i) {
    const int exponent = halves[i] >> 10 & 31, fraction = halves[i] & 1023;
    const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                       : exponent     ? std::ldexp(1024.0f + fraction, exponent - 25)
                                      : std::ldexp(float(fraction), -24);
    wide[i] = halves[i] >> 15 ? -size : size;
  }
  return wide;
}

inline __m512 _mm512_permutexvar_ps(__m512i indices, __m512 table) {
  __m512 chosen;
  for (int i = 0; i < 16; ++i) chosen[i] = table[((__m512bh)indices)[2 * i] & 15];
  return chosen;
}

inline float widened(std::uint16_t half) {
  return __builtin_bit_cast(float, std::uint32_t(half) << 16);
}

inline __m256bh _mm512_cvtneps_pbh(__m512 wide) {
  __m256bh narrow;
  for (int i = 0; i < 16; ++i) {
    const auto bits = __builtin_bit_cast(std::uint32_t, float(wide[i]));
    narrow[i] = wide[i] != wide[i] ? bits >> 16 | 64 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  return narrow;
}

__attribute__((noinline)) inline __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  for (int i = 31; i >= 0; --i) sum[i / 2] += widened(a[i]) * widened(b[i]);
  return sum;
}

inline thread_local __m512 tile_registers[8][16];
inline thread_local int configurations;

// A processor would raise an illegal instruction.
inline __m512* tile_register(int number) {
  if (!configurations) std::abort();
  return tile_registers[number];
}

inline void _tile_loadconfig(const void*) { configurations = 1; }
inline void _tile_release() { configurations = 0; }
inline void _tile_zero(int to) { std::memset(tile_register(to), 0, 1024); }

inline void _tile_loadd(int to, const void* from, long stride) {
  for (int i = 0; i < 16; ++i) std::memcpy(tile_register(to) + i, (const char*)from + i * stride, 64);
}

inline void _tile_stored(int from, void* to, long stride) {
  for (int i = 0; i < 16; ++i) std::memcpy((char*)to + i * stride, tile_register(from) + i, 64);
}

__attribute__((noinline)) inline void _tile_dpbf16ps(int sums, int a, int b) {
  for (int i = 0; i < 16; ++i) {
    for (int k = 0; k < 16; ++k) {
      const __m512bh row = (__m512bh)tile_register(a)[i];
      __m512bh pair;
      for (int j = 0; j < 32; ++j) pair[j] = row[2 * k + j % 2];
      __m512& sum = tile_register(sums)[i];
      sum = _mm512_dpbf16_ps(sum, pair, (__m512bh)tile_register(b)[k]);
    }
  }
}
