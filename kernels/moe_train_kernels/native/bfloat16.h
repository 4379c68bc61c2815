// bf16 in memory, and the 32-bit cells in which matrices are multiplied: one fp32, or two bf16.
#pragma once

#include "vectors.h"

#if defined(__AMX_BF16__) && defined(AMX_GRANTED)
constexpr bool HAS_AMX = true;
#define WITH_AMX
#else
constexpr bool HAS_AMX = false;
#endif

#if defined(__AVX512BF16__)
constexpr bool MULTIPLIES_BF16 = true;
#else
constexpr bool MULTIPLIES_BF16 = false;
#endif

enum class Bf16 : std::uint16_t {};
using ShortVec = std::uint16_t __attribute__((vector_size(2 * LANES), aligned(2)));
using BitsVec = std::uint32_t __attribute__((vector_size(4 * LANES), aligned(4)));

template <class T>
constexpr Index PER_CELL = 4 / sizeof(T);

// A depth in elements, rounded up to what one instruction takes.
template <class T>
INLINE Index padded(Index depth) {
  constexpr Index step = PER_CELL<T> == 1 ? 1 : HAS_AMX ? 32 : 2;
  return ceil_div(depth, step) * step;
}

template <class T>
INLINE Index cells(Index depth) {
  return padded<T>(depth) / PER_CELL<T>;
}

// From any address. GCC may copy a vector by halves for `memcpy`, which stalls the load after it.
template <class Value>
INLINE Value read_as(const void* from) {
  struct __attribute__((packed)) Unaligned {
    Value value;
  };
  return static_cast<const Unaligned*>(from)->value;
}

// A vector of whatever is at `from`, with zeros after `count` elements.
template <class Vector, class T>
INLINE Vector load_as(const T* from, Index count) {
  if (__builtin_expect(count < Index(sizeof(Vector) / sizeof(T)), 0)) return load_part<Vector>(from, count);
  return read_as<Vector>(from);
}

// Each number's bits, in the low half of a lane.
INLINE BitsVec load_bits(const Bf16* from, Index count) {
  const ShortVec narrow = load_as<ShortVec>(from, count);
#if defined(__AVX512F__)
  return (BitsVec)_mm512_cvtepu16_epi32((__m256i)narrow);  // GCC would convert it by halves
#else
  return __builtin_convertvector(narrow, BitsVec);
#endif
}

INLINE Vec load(const Bf16* from, Index count = LANES) { return (Vec)(load_bits(from, count) << 16); }

// Rounds to the nearest, and to even.
INLINE void store(Bf16* to, Vec v, Index count = LANES) {
#if defined(__AVX512BF16__)
  const ShortVec narrow = (ShortVec)_mm512_cvtneps_pbh(v);
#else
  const BitsVec bits = (BitsVec)v, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const ShortVec narrow = __builtin_convertvector(v == v ? rounded : BitsVec{} + 0x7fc0, ShortVec);
#endif
  if (__builtin_expect(count >= LANES, 1)) *reinterpret_cast<ShortVec*>(to) = narrow;
  else store_part(to, narrow, count);
}

// Rounds to the 8 bits of a bf16, to nearest and to even. Beside the large term, no more bits fit.
INLINE Vec as_bf16(Vec x) {
  const Vec large = x * 0x1p16f;
  return (x - large) + large;
}

// An array of fp32 or of bf16, which is read and written as fp32.
struct Numbers {
  void* first;  // or null, for none
  Index is_bf16;

  INLINE Vec load(Index at, Index count = LANES) const {
    return is_bf16 ? ::load(static_cast<Bf16*>(first) + at, count) : ::load(static_cast<float*>(first) + at, count);
  }

  INLINE void prefetch(Index at, Index count) const {
    if (is_bf16) ::prefetch(static_cast<Bf16*>(first) + at, count);
    else ::prefetch(static_cast<float*>(first) + at, count);
  }

  INLINE void store(Index at, Vec v, Index count = LANES) const {
    if (is_bf16) ::store(static_cast<Bf16*>(first) + at, v, count);
    else ::store(static_cast<float*>(first) + at, v, count);
  }
};

// The cells whose first numbers are at `even`, and whose second are at `odd`.
INLINE Vec paired(const Bf16* even, const Bf16* odd, Index count = LANES) {
  return (Vec)(load_bits(even, count) | load_bits(odd, count) << 16);
}

// The cells at depth `cell` of the columns from `j` on. `row(k)` points at row k, below `depth`.
template <class T, class Row>
INLINE Vec cells_of_rows(Row row, Index cell, Index depth, Index j, Index columns) {
  if constexpr (PER_CELL<T> == 1) {
    return load(row(cell) + j, columns - j);
  } else {
    const Index k = 2 * cell;
    if (k + 1 < depth) return paired(row(k) + j, row(k + 1) + j, columns - j);
    return k < depth ? (Vec)load_bits(row(k) + j, columns - j) : Vec{};
  }
}

// sum + a b, cell by cell.
template <class T>
INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
  if constexpr (PER_CELL<T> == 1) {
    return sum + a * b;
  } else {
#if defined(__AVX512BF16__)
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
#else
    const BitsVec x = (BitsVec)a, y = (BitsVec)b;
    return sum + (Vec)(x << 16) * (Vec)(y << 16) + (Vec)(x & 0xffff0000) * (Vec)(y & 0xffff0000);
#endif
  }
}
