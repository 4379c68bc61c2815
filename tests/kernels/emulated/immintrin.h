// The AVX-512 and AMX instructions that the kernels use, in plain C++, after Intel's descriptions.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>

using __m512 = float __attribute__((vector_size(64), aligned(4)));
using __m512bh = std::uint16_t __attribute__((vector_size(64), aligned(2)));
using __m256bh = std::uint16_t __attribute__((vector_size(32), aligned(2)));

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
