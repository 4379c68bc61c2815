// The widest fp32 vector of the machine at hand, and the few functions that the kernels need on it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#if defined(__AVX__) || defined(__AVX512F__)
#include <immintrin.h>
#endif

using Index = std::int64_t;

#if defined(__AVX512F__)
constexpr Index LANES = 16;
#elif defined(__AVX__)
constexpr Index LANES = 8;
#else
constexpr Index LANES = 4;
#endif

using Vec = float __attribute__((vector_size(4 * LANES), aligned(4)));
using IntVec = std::int32_t __attribute__((vector_size(4 * LANES), aligned(4)));

#define INLINE inline __attribute__((always_inline))

// Has a value computed into a register here. With only 16 of them, GCC's own order spills a full tile.
INLINE void pin([[maybe_unused]] Vec& v) {
#if defined(__AVX__) && !defined(__AVX512F__)
  asm volatile("" : "+x"(v));
#endif
}

INLINE Vec splat(float x) { return x - Vec{}; }

// Which lanes are among the first `count`.
INLINE IntVec first_lanes(Index count) {
  IntVec numbers;
  for (Index lane = 0; lane < LANES; ++lane) numbers[lane] = lane;
  return numbers < std::int32_t(count);
}

// Out of line, since it is for edges, and each copy of it slows the build.
__attribute__((noinline)) inline void copy_bytes(void* to, const void* from, Index bytes) {
  std::memcpy(to, from, bytes);
}

// These two move the first `count` elements of a vector, at an edge. `count` may be negative. They
// use masks where there are any: a call in a loop, even a rare one, keeps its values out of registers.
template <class Vector, class T>
INLINE Vector load_part(const T* from, Index count) {
  const Index bytes = std::max<Index>(count, 0) * sizeof(T);
  Vector v{};
#if defined(__AVX512BW__)
  const __m512i whole = _mm512_maskz_loadu_epi8((1ull << bytes) - 1, from);
  std::memcpy(&v, &whole, sizeof v);
  return v;
#elif defined(__AVX__) && !defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float> && sizeof v == sizeof(Vec)) {
    return (Vector)_mm256_maskload_ps(from, (__m256i)first_lanes(count));
  }
#endif
  copy_bytes(&v, from, bytes);
  return v;
}

template <class Vector, class T>
INLINE void store_part(T* to, Vector v, Index count) {
  const Index bytes = std::max<Index>(count, 0) * sizeof(T);
#if defined(__AVX512BW__)
  __m512i whole{};
  std::memcpy(&whole, &v, sizeof v);
  return _mm512_mask_storeu_epi8(to, (1ull << bytes) - 1, whole);
#elif defined(__AVX__) && !defined(__AVX512F__)
  if constexpr (std::is_same_v<T, float>) return _mm256_maskstore_ps(to, (__m256i)first_lanes(count), v);
#endif
  copy_bytes(to, &v, bytes);
}

// The first `count` lanes, if that is fewer than all; the rest read as 0, or as `fill`.
INLINE Vec load(const float* from, Index count = LANES) {
  if (__builtin_expect(count >= LANES, 1)) return *reinterpret_cast<const Vec*>(from);
  return load_part<Vec>(from, count);
}

template <class T>
INLINE Vec load(const T* from, Index count, float fill) {
  if (__builtin_expect(count >= LANES, 1)) return load(from);
  return first_lanes(count) ? load(from, count) : splat(fill);
}

INLINE void store(float* to, Vec v, Index count = LANES) {
  if (__builtin_expect(count >= LANES, 1)) *reinterpret_cast<Vec*>(to) = v;
  else store_part(to, v, count);
}

INLINE void add_to(float* to, Vec v, Index count = LANES) { store(to, load(to, count) + v, count); }

using Quad = float __attribute__((vector_size(16), aligned(4)));

// Combines the lanes as a tree, since one after the other would wait for each result.
template <class Combine>
INLINE float fold_lanes(Vec v, Combine combine) {
  Quad quad{v[0], v[1], v[2], v[3]};
#pragma GCC unroll 4
  for (Index at = 4; at < LANES; at += 4) quad = combine(quad, Quad{v[at], v[at + 1], v[at + 2], v[at + 3]});
  quad = combine(quad, Quad{quad[2], quad[3], quad[0], quad[1]});
  return combine(quad[0], quad[1]);
}

INLINE float sum_lanes(Vec v) {
  return fold_lanes(v, [](auto a, auto b) { return a + b; });
}

// The sum of each vector's lanes. All four are added up in the same order.
INLINE Quad sum_lanes(Vec first, Vec second, Vec third, Vec fourth) {
  const auto folded = [](Vec v) __attribute__((always_inline)) {
    Quad sum{v[0], v[1], v[2], v[3]};
#pragma GCC unroll 4
    for (Index at = 4; at < LANES; at += 4) sum += Quad{v[at], v[at + 1], v[at + 2], v[at + 3]};
    return sum;
  };
  const auto paired = [](Quad a, Quad b) __attribute__((always_inline)) {
    return Quad{a[0], a[2], b[0], b[2]} + Quad{a[1], a[3], b[1], b[3]};
  };
  return paired(paired(folded(first), folded(second)), paired(folded(third), folded(fourth)));
}

template <class T>
INLINE float dot(const T* a, const T* b, Index count) {
  Vec sums{};
  for (Index j = 0; j < count; j += LANES) sums += load(a + j, count - j) * load(b + j, count - j);
  return sum_lanes(sums);
}

template <class T>
INLINE float highest(const T* row, Index count) {
  Vec best = splat(-INFINITY);
  for (Index j = 0; j < count; j += LANES) {
    const Vec x = load(row + j, count - j, -INFINITY);
    best = x > best ? x : best;
  }
  return fold_lanes(best, [](auto a, auto b) { return a > b ? a : b; });
}

// Interleaving the two halves of the rows, log2(LANES) times over, transposes them.
INLINE void transpose(Vec (&rows)[LANES]) {
#if defined(__clang__)
  for (Index i = 0; i < LANES; ++i) {
    for (Index j = 0; j < i; ++j) {
      const float held = rows[i][j];
      rows[i][j] = rows[j][i];
      rows[j][i] = held;
    }
  }
#elif defined(__AVX__) && !defined(__AVX512F__)
  // Here a shuffle is one instruction only if it stays within the halves, or moves them whole.
  const auto mix = [&](Index distance, IntVec low, IntVec high) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (Index i = 0; i < LANES; ++i) {
      if (i & distance) continue;
      const Vec first = rows[i], second = rows[i + distance];
      rows[i] = __builtin_shuffle(first, second, low);
      rows[i + distance] = __builtin_shuffle(first, second, high);
    }
  };
  const IntVec low{0, 8, 1, 9, 4, 12, 5, 13};
  mix(2, low, low + 2);
  mix(1, low, low + 2);
  mix(4, IntVec{0, 1, 2, 3, 8, 9, 10, 11}, IntVec{4, 5, 6, 7, 12, 13, 14, 15});
#else
  IntVec low;
  for (Index lane = 0; lane < LANES; ++lane) low[lane] = lane / 2 + lane % 2 * LANES;
  const IntVec high = low + std::int32_t(LANES / 2);
#pragma GCC unroll 4
  for (Index round = 1; round < LANES; round *= 2) {
    Vec mixed[LANES];
#pragma GCC unroll 8
    for (Index i = 0; i < LANES / 2; ++i) {
      mixed[2 * i] = __builtin_shuffle(rows[i], rows[i + LANES / 2], low);
      mixed[2 * i + 1] = __builtin_shuffle(rows[i], rows[i + LANES / 2], high);
    }
#pragma GCC unroll 16
    for (Index i = 0; i < LANES; ++i) rows[i] = mixed[i];
  }
#endif
}

// To about 1e-7. It is 0 below -87, so that it makes no slow denormals, and it keeps a NaN.
INLINE Vec exp(Vec x) {
  const IntVec underflows = x < -87.0f;
  x = underflows ? splat(-87.0f) : x > 88.0f ? splat(88.0f) : x;
  // x = k ln 2 + r. Adding 1.5 * 2^23 rounds to an integer, which lands in the low bits.
  const Vec shifted = x * 1.44269504f + 12582912.0f, k = shifted - 12582912.0f;
  const Vec r = x - k * 0.693359375f + k * 2.12194440e-4f;
  Vec series = splat(1.0f / 5040);
  for (float coefficient : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * r + coefficient;
  }
  const IntVec power = ((IntVec)shifted + 127) << 23;
  return underflows ? Vec{} : series * (Vec)power;
}

INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + exp(-x)); }

INLINE Vec silu_slope(Vec x) {
  const Vec share = sigmoid(x);
  return share * (1 + x * (1 - share));
}

INLINE Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
INLINE Index round_up(Index a, Index multiple) { return ceil_div(a, multiple) * multiple; }

// Asks for those elements, which the thread will read soon.
template <class T>
INLINE void prefetch(const T* first, Index count) {
  for (Index j = 0; j < count; j += 64 / sizeof(T)) __builtin_prefetch(first + j);
}

// Memory that a thread keeps between calls, since fresh pages cost more than the work done in them.
class Scratch {
 public:
  float* take(Index count) {
    if (Index(memory_.size()) < count + 16) memory_ = std::vector<float>(count + count / 8 + 16);
    return memory_.data() + (-reinterpret_cast<std::uintptr_t>(memory_.data()) & 63) / 4;
  }

 private:
  std::vector<float> memory_;
};
