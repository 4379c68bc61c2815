// One thread's matrix product C = A B, in register tiles.
//
// A's rows are read where they lie, so gathering them is free, and each finished tile goes to a
// callback while it is still in registers. Neither is possible through a BLAS call.
#pragma once

#include "vectors.h"

constexpr Index TILE_ROWS = LANES == 16 ? 12 : 6;  // with two vectors each, most of the registers
constexpr Index PANEL = 2 * LANES;                 // columns of a tile
constexpr Index BLOCK_FLOATS = 1 << 16;            // of B, kept in the second-level cache

// B is packed as panels, each [depth][PANEL], with zeros beyond its last column.
INLINE Index packed_size(Index depth, Index columns) {
  return depth * ceil_div(columns, PANEL) * PANEL;
}

// `row(k)` points at B's row k.
template <class Row>
void pack_rows(float* packed, Index depth, Index columns, Row row) {
  for (Index first = 0; first < depth; first += 16) {
    for (Index j = 0; j < columns; j += PANEL) {
      for (Index k = first; k < std::min(first + 16, depth); ++k) {
        float* to = packed + j * depth + k * PANEL;
        store(to, load(row(k) + j, columns - j));
        store(to + LANES, load(row(k) + j + LANES, columns - j - LANES));
      }
    }
  }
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

// `column(j)` points at B's column j, or is null for a column of zeros.
template <class Column>
void pack_columns(float* packed, Index depth, Index columns, Column column) {
  for (Index j = 0; j < ceil_div(columns, PANEL) * PANEL; j += LANES) {
    const float* from[LANES];
    for (Index lane = 0; lane < LANES; ++lane) {
      from[lane] = j + lane < columns ? column(j + lane) : nullptr;
    }
    float* to = packed + j / PANEL * PANEL * depth + j % PANEL;
    for (Index k = 0; k < depth; k += LANES) {
      Vec block[LANES];
#pragma GCC unroll 16
      for (Index i = 0; i < LANES; ++i) block[i] = from[i] ? load(from[i] + k, depth - k) : Vec{};
      transpose(block);
#pragma GCC unroll 16
      for (Index i = 0; i < LANES; ++i) {
        if (k + i < depth) store(to + (k + i) * PANEL, block[i]);
      }
    }
  }
}

// Not inlined, so that the compiler keeps every row pointer and every sum in a register.
template <Index STEP>
__attribute__((noinline)) void multiply_tile(Index depth, const float* const (&rows)[TILE_ROWS],
                                             const float* b, Vec (&tile)[TILE_ROWS][2]) {
  const float* a[TILE_ROWS];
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
      const Vec x = splat(a[r][k * STEP]);
      left[r] += x * b0;
      right[r] += x * b1;
    }
  }
#pragma GCC unroll 12
  for (Index r = 0; r < TILE_ROWS; ++r) tile[r][0] = left[r], tile[r][1] = right[r];
}

// Memory that the thread will want next. Each tile fetches a little, behind its arithmetic.
struct Lookahead {
  const float *next = nullptr, *end = nullptr;

  INLINE void fetch() {
    for (int line = 0; line < 8 && next < end; ++line, next += 16) __builtin_prefetch(next, 0, 1);
  }
};

// Calls `finish(i, j, left, right)` with the two vectors of C's row i that start at column j.
// A[i][k] is `row(i)[k * STEP]`. `target(i)` is the row that `finish` will write, to prefetch it.
template <Index STEP = 1, class Row, class Target, class Finish>
void product(Index rows, Index depth, Index columns, Row row, const float* packed, Target target,
             Finish finish, Lookahead* later = nullptr) {
  // A tile's rows stay in the first-level cache while a block of B streams past from the second.
  const Index block = (BLOCK_FLOATS / (depth + 1) / PANEL + 1) * PANEL;
  for (Index first = 0; first < columns; first += block) {
    const Index last = std::min(columns, first + block);
    for (Index i = 0; i < rows; i += TILE_ROWS) {
      const float* a[TILE_ROWS];
      for (Index r = 0; r < TILE_ROWS; ++r) {
        a[r] = STEP == 1 ? row(std::min(i + r, rows - 1)) : row(i) + r;
      }
      for (Index j = first; j < last; j += PANEL) {
        // Fetch this tile's outputs, and the next rows of A a little with each tile.
        const Index ahead = std::min(depth, j - first);
#pragma GCC unroll 12
        for (Index r = 0; r < TILE_ROWS; ++r) {
          __builtin_prefetch(target(std::min(i + r, rows - 1), j), 1);
          if (STEP == 1) __builtin_prefetch(row(std::min(i + TILE_ROWS + r, rows - 1)) + ahead, 0, 2);
        }
        if (later) later->fetch();
        Vec tile[TILE_ROWS][2];
        multiply_tile<STEP>(depth, a, packed + j * depth, tile);
#pragma GCC unroll 12
        for (Index r = 0; r < TILE_ROWS; ++r) {
          if (i + r < rows) finish(i + r, j, tile[r][0], tile[r][1]);
        }
      }
    }
  }
}

// The product, written or added to the rows that `output(i)` points at.
template <Index STEP = 1, class Row, class Output>
void product_into(Index rows, Index depth, Index columns, Row row, const float* packed,
                  Output output, bool add, Lookahead* later = nullptr) {
  const auto target = [&](Index i, Index j) { return output(i) + j; };
  product<STEP>(rows, depth, columns, row, packed, target,
                [&](Index i, Index j, Vec left, Vec right) __attribute__((always_inline)) {
    float* to = output(i) + j;
    if (add) {
      left += load(to, columns - j);
      right += load(to + LANES, columns - j - LANES);
    }
    store(to, left, columns - j);
    store(to + LANES, right, columns - j - LANES);
  }, later);
}

// As `product_into`, but `column(k)` points at A's column k. A is packed, a block at a time.
template <class Column, class Output>
void transposed_product(Index rows, Index depth, Index columns, Column column, const float* packed,
                        Output output, bool add) {
  static thread_local Scratch memory;
  constexpr Index BLOCK = 96;
  float* a = memory.take(BLOCK * depth);
  for (Index first = 0; first < rows; first += BLOCK) {
    const Index count = std::min(BLOCK, rows - first);
    for (Index k = 0; k < depth; ++k) {
      const float *from = column(k) + first, *ahead = column(std::min(k + 8, depth - 1)) + first;
      for (Index i = 0; i < count; i += 16) __builtin_prefetch(ahead + i);
      Index i = 0;
      for (; i + TILE_ROWS <= count; i += TILE_ROWS) {
        std::memcpy(a + i * depth + k * TILE_ROWS, from + i, 4 * TILE_ROWS);
      }
      for (Index r = 0; i < count && r < TILE_ROWS; ++r) {
        a[i * depth + k * TILE_ROWS + r] = i + r < count ? from[i + r] : 0;
      }
    }
    product_into<TILE_ROWS>(count, depth, columns, [&](Index i) { return a + i * depth; }, packed,
                            [&](Index i) { return output(first + i); }, add);
  }
}

// C [height, width] = or += the sum over k of left(k)' right(k): the gradient of a weight.
template <class Left, class Right>
void outer_products(float* c, Index height, Index width, Index depth, Left left, Right right,
                    bool add) {
  static thread_local Scratch memory;
  float* packed = memory.take(packed_size(depth, width));
  pack_rows(packed, depth, width, right);
  transposed_product(height, depth, width, left, packed, [&](Index i) { return c + i * width; }, add);
}
