// One tile of a matrix product, in vector registers or, for bf16, in those of Intel's AMX.
#pragma once

#include "bfloat16.h"

constexpr Index TILE_ROWS = LANES == 16 ? 12 : 6;  // with two vectors each, most of the registers
constexpr Index PANEL = 2 * LANES;                 // columns of a tile

template <class T>
constexpr bool ON_AMX = HAS_AMX && PER_CELL<T> == 2;
template <class T>
constexpr Index ROWS_OF = ON_AMX<T> ? 32 : TILE_ROWS;

// Memory that the thread will want next, in runs. Each tile fetches some, behind its arithmetic.
struct Lookahead {
  const char* run = nullptr;
  Index length = 0, stride = 0, runs = 0, at = 0;  // in bytes

  template <class T>
  static Lookahead of(const T* first, Index count) {
    return {reinterpret_cast<const char*>(first), count * Index(sizeof(T)), 0, 1};
  }

  INLINE void fetch(Index lines) {
    for (; lines > 0 && runs > 0; --lines) {
      __builtin_prefetch(run + at, 0, 2);
      if ((at += 64) >= length) run += stride, at = 0, --runs;
    }
  }
};

// `depth` is in cells. Not inlined, so that every row pointer and every sum stays in a register.
template <Index STEP, class T>
__attribute__((noinline)) void multiply_tile(Index depth, const T* const (&rows)[TILE_ROWS],
                                             const float* b, Vec (&tile)[TILE_ROWS][2],
                                             Lookahead& later) {
  later.fetch(8 + depth / 16);
  const T* a[TILE_ROWS];
  Vec left[TILE_ROWS], right[TILE_ROWS];
#pragma GCC unroll 12
  for (Index r = 0; r < TILE_ROWS; ++r) {
    a[r] = STEP == 1 ? rows[r] : rows[0] + r;
    left[r] = right[r] = Vec{};
  }
#pragma GCC unroll 2
  for (Index k = 0; k < depth; ++k) {
    const Vec b0 = load(b + k * PANEL), b1 = load(b + k * PANEL + LANES);
    __builtin_prefetch(b + (k + 16) * PANEL);
#pragma GCC unroll 12
    for (Index r = 0; r < TILE_ROWS; ++r) {
      std::uint32_t cell;
      std::memcpy(&cell, a[r] + k * STEP * PER_CELL<T>, 4);
      const Vec x = (Vec)(cell + BitsVec{});
      left[r] = multiply_add<T>(left[r], x, b0);
      right[r] = multiply_add<T>(right[r], x, b1);
    }
  }
#pragma GCC unroll 12
  for (Index r = 0; r < TILE_ROWS; ++r) tile[r][0] = left[r], tile[r][1] = right[r];
}

// While one lives, the thread may multiply tiles of T.
template <class T>
struct TileUnit {};

#if defined(WITH_AMX)
template <>
struct TileUnit<Bf16> {
  // All eight registers are 16 rows of 64 bytes.
  alignas(64) static constexpr std::uint8_t SHAPES[64] = {
      1,  0, 0,  0, 0,  0, 0,  0, 0,  0, 0,  0, 0,  0, 0,  0,
      64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, 0, 64, 0,
      0,  0, 0,  0, 0,  0, 0,  0, 0,  0, 0,  0, 0,  0, 0,  0,
      16, 16, 16, 16, 16, 16, 16, 16};

  TileUnit() { _tile_loadconfig(SHAPES); }
  ~TileUnit() { _tile_release(); }
};

// It reads all 32 rows, as far apart as the first two are.
template <Index STEP>
INLINE void multiply_tile(Index depth, const Bf16* const (&rows)[32], const float* b,
                          Vec (&tile)[32][2], Lookahead& later) {
  const Index step = rows[1] - rows[0];
  asm volatile("" ::: "memory");  // GCC does not know that the tile instructions touch it
  _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
  for (Index k = 0; k < depth; k += 16) {
    _tile_loadd(4, rows[0] + 2 * k, 2 * step);
    _tile_loadd(6, b + k * PANEL, 4 * PANEL);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, b + k * PANEL + LANES, 4 * PANEL);
    _tile_dpbf16ps(1, 4, 7);
    _tile_loadd(5, rows[0] + 16 * step + 2 * k, 2 * step);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
    later.fetch(4);
  }
  _tile_stored(0, &tile[0][0], 4 * PANEL);
  _tile_stored(1, &tile[0][1], 4 * PANEL);
  _tile_stored(2, &tile[16][0], 4 * PANEL);
  _tile_stored(3, &tile[16][1], 4 * PANEL);
  asm volatile("" ::: "memory");
}
#endif
