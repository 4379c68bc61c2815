// One tile of a matrix product, in vector registers or, for bf16, in those of Intel's AMX.
#pragma once

#include "bfloat16.h"

constexpr Index TILE_ROWS = LANES == 16 ? 12 : 6;  // with two vectors each, most of the registers
constexpr Index PANEL = 2 * LANES;                 // columns of a tile

template <class T>
constexpr bool ON_AMX = HAS_AMX && PER_CELL<T> == 2;
template <class T>
constexpr Index ROWS_OF = ON_AMX<T> ? 32 : TILE_ROWS;

// Memory that the thread will want next. Each tile fetches some, behind its arithmetic.
class Lookahead {
 public:
  // A copy that fetches those elements first.
  template <class T>
  Lookahead with(const T* first, Index count) const {
    Lookahead later = *this;
    if (count) later.add(reinterpret_cast<const char*>(first), count * sizeof(T), 0, 1);
    return later;
  }

  // Adds `runs` runs of `length` bytes, `step` bytes apart, if it has room for them.
  void add(const char* first, Index length, Index step, Index runs) {
    if (count_ < MOST) spans_[count_++] = {first, first, length, step, runs};
  }

  // Sets the pace at which it is done after tiles of that depth in all, if it can be.
  void spread_over(Index cells) {
    Index lines = 0;
    for (Index i = 0; i < count_; ++i) lines += spans_[i].runs * (spans_[i].length / 64 + 2);
    const auto needed = [&] { return lines / (cells / interval_ + 1) + 1; };
    while (needed() > pace_ && interval_ > 16) interval_ /= 2;
    pace_ = std::min(pace_, needed());
  }

  // The cells of depth, in vector registers, from one `fetch()` to the next.
  Index interval() const { return interval_; }

  INLINE void fetch() { fetch(pace_); }

  INLINE void fetch(Index lines) {
    if (!count_) return;
    Span& span = spans_[count_ - 1];
    for (; lines > 0; --lines) {
      __builtin_prefetch(span.at, 0, 2);
      span.at += 64 - reinterpret_cast<std::uintptr_t>(span.at) % 64;
      if (span.at < span.run + span.length) continue;
      span.at = span.run += span.step;
      if (--span.runs == 0) return void(--count_);
    }
  }

 private:
  static constexpr Index MOST = 4;  // codes and scales, of a gate and an up projection

  struct Span {
    const char *run, *at;
    Index length, step, runs;
  } spans_[MOST];
  Index count_ = 0;
  Index pace_ = 6;  // lines at a time, since a long burst would wait for memory
  Index interval_ = 64;
};

using TileRow = Vec[2];

// `depth` is in cells. Not inlined, so that every row pointer and every sum stays in a register.
template <Index STEP, Index ROWS, class T>
__attribute__((noinline)) void multiply_rows(Index depth, const T* const* rows, const float* b,
                                             TileRow* tile, Lookahead& later) {
  const T* a[ROWS];
  Vec left[ROWS], right[ROWS];
#pragma GCC unroll 12
  for (Index r = 0; r < ROWS; ++r) {
    a[r] = STEP == 1 ? rows[r] : rows[0] + r;
    left[r] = right[r] = Vec{};
  }
  for (Index k = 0; k < depth;) {
    later.fetch();
    const Index stop = std::min(k + later.interval(), depth);
#pragma GCC unroll 2
    for (; k < stop; ++k) {
      const Vec b0 = load(b + k * PANEL), b1 = load(b + k * PANEL + LANES);
      __builtin_prefetch(b + (k + 16) * PANEL);
#pragma GCC unroll 12
      for (Index r = 0; r < ROWS; ++r) {
        std::uint32_t cell;
        std::memcpy(&cell, a[r] + k * STEP * PER_CELL<T>, 4);
        const Vec x = (Vec)(cell + BitsVec{});
        left[r] = multiply_add<T>(left[r], x, b0);
        right[r] = multiply_add<T>(right[r], x, b1);
      }
    }
  }
#pragma GCC unroll 12
  for (Index r = 0; r < ROWS; ++r) tile[r][0] = left[r], tile[r][1] = right[r];
}

constexpr Index ROW_UNIT = TILE_ROWS / 6;  // a tile has four, five or six of these

// How many of the remaining rows the next tile takes. Equal shares leave no tile nearly empty.
template <Index STEP, class T>
INLINE Index next_tile_rows(Index remaining) {
  if (STEP != 1 || ON_AMX<T> || remaining > 5 * TILE_ROWS) return std::min(remaining, ROWS_OF<T>);
  const Index share = ceil_div(remaining, ceil_div(remaining, TILE_ROWS));
  return std::min(remaining, round_up(share, ROW_UNIT));
}

// The same for a tile of which only the first `count` rows are wanted.
template <Index STEP, class T>
INLINE void multiply_tile(Index count, Index depth, const T* const (&rows)[TILE_ROWS], const float* b,
                          TileRow* tile, Lookahead& later) {
  if constexpr (STEP == 1) {
    if (count <= 4 * ROW_UNIT) return multiply_rows<STEP, 4 * ROW_UNIT>(depth, rows, b, tile, later);
    if (count <= 5 * ROW_UNIT) return multiply_rows<STEP, 5 * ROW_UNIT>(depth, rows, b, tile, later);
  }
  multiply_rows<STEP, TILE_ROWS>(depth, rows, b, tile, later);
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
INLINE void multiply_tile(Index, Index depth, const Bf16* const (&rows)[32], const float* b,
                          TileRow* tile, Lookahead& later) {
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
