// One thread's matrix product C = A B, in register tiles.
//
// A's rows are read where they lie, so gathering them is free, and each finished tile goes to a
// callback while it is still in registers. Neither is possible through a BLAS call.
// A and B are both fp32 or both bf16, and sums are fp32. In bf16, A's rows must be evenly spaced,
// have zeros up to their `padded` depth, and be followed by room for a whole tile.
#pragma once

#include <type_traits>

#include "tiles.h"

constexpr Index BLOCK_FLOATS = 1 << 16;  // of B, kept in the second-level cache

// What a function that points at a matrix's rows or columns points at.
template <class Line>
using ElementOf = std::remove_const_t<std::remove_pointer_t<std::invoke_result_t<Line, Index>>>;

// B is packed as panels, each [cells of depth][PANEL], with zeros beyond its edges.
template <class T = float>
INLINE Index packed_size(Index depth, Index columns) {
  return cells<T>(depth) * ceil_div(columns, PANEL) * PANEL;
}

// `row(k)` points at B's row k. The panels have room for `more` cells of depth.
template <class Row, class T = ElementOf<Row>>
void pack_rows(float* packed, Index depth, Index columns, Row row, Index more = 0) {
  const Index height = cells<T>(depth);
  for (Index first = 0; first < height; first += 16) {
    for (Index j = 0; j < columns; j += PANEL) {
      for (Index k = first; k < std::min(first + 16, height); ++k) {
        float* to = packed + j * (height + more) + k * PANEL;
        store(to, cells_of_rows<T>(row, k, depth, j, columns));
        store(to + LANES, cells_of_rows<T>(row, k, depth, j + LANES, columns));
      }
    }
  }
}

// Packs one vector of a panel's columns. `from[lane]` points at a column, or is null for zeros.
template <class T>
void pack_lanes(float* to, Index depth, const T* const (&from)[LANES]) {
  const Index height = cells<T>(depth);
  const auto pack = [&](Index k, auto cells_at, Index count) __attribute__((always_inline)) {
    Vec block[LANES];
#pragma GCC unroll 16
    for (Index i = 0; i < LANES; ++i) block[i] = cells_at(from[i], k * PER_CELL<T>);
    transpose(block);
#pragma GCC unroll 16
    for (Index i = 0; i < LANES; ++i) {
      if (i < count) store(to + (k + i) * PANEL, block[i]);
    }
  };
  const auto whole = [](const T* column, Index at) { return load_as<Vec>(column + at, LANES * PER_CELL<T>); };
  const auto edge = [&](const T* column, Index at) {
    return column ? load_as<Vec>(column + at, depth - at) : Vec{};
  };
  Index k = 0;
  for (; from[LANES - 1] && (k + LANES) * PER_CELL<T> <= depth; k += LANES) pack(k, whole, LANES);
  for (; k < height; k += LANES) pack(k, edge, height - k);
}

// `column(j)` points at B's column j. It may be null, for zeros, from some lane of a vector on.
template <class Column, class T = ElementOf<Column>>
void pack_columns(float* packed, Index depth, Index columns, Column column, Index more = 0) {
  for (Index j = 0; j < ceil_div(columns, PANEL) * PANEL; j += LANES) {
    const T* from[LANES];
    for (Index lane = 0; lane < LANES; ++lane) {
      from[lane] = j + lane < columns ? column(j + lane) : nullptr;
    }
    pack_lanes(packed + j / PANEL * PANEL * (cells<T>(depth) + more) + j % PANEL, depth, from);
  }
}

// The dot product of a row with each of a vector of columns. Lanes of null columns get any value.
template <class T>
Vec dot_lanes(const T* row, Index depth, const T* const (&columns)[LANES]) {
  constexpr Index STEP = LANES * PER_CELL<T>;
  const T* from[LANES];
  Vec sums[LANES] = {};
#pragma GCC unroll 16
  for (Index i = 0; i < LANES; ++i) from[i] = columns[i] ? columns[i] : row;
  const auto add = [&](Index k, Index count) __attribute__((always_inline)) {
    const Vec x = load_as<Vec>(row + k, count);
#pragma GCC unroll 16
    for (Index i = 0; i < LANES; ++i) sums[i] = multiply_add<T>(sums[i], x, load_as<Vec>(from[i] + k, count));
  };
  Index k = 0;
  for (; k + STEP <= depth; k += STEP) add(k, STEP);
  if (k < depth) add(k, depth - k);
  transpose(sums);
#pragma GCC unroll 16
  for (Index i = 1; i < LANES; ++i) sums[0] += sums[i];
  return sums[0];
}

// The columns of a block of B.
template <class T>
INLINE Index block_width(Index depth) {
  return (BLOCK_FLOATS / (cells<T>(depth) + 1) / PANEL + 1) * PANEL;
}

// Sums that pass from one slab of a product's depth to the next.
struct Carry {
  TileRow* sums = nullptr;  // [panels][height]
  Index height = 0;
  bool is_first = true, is_last = true;

  TileRow& at(Index i, Index j) const { return sums[j / PANEL * height + i]; }
};

// Calls `finish(i, j, left, right)` with the two vectors of C's row i that start at column j.
// A[i][k] is `row(i)[k * STEP]`. `target(i)` is the row that `finish` will write, to prefetch it.
template <Index STEP = 1, class Row, class Target, class Finish, class T = ElementOf<Row>>
void product(Index rows, Index depth, Index columns, Row row, const float* packed, Target target,
             Finish finish, Lookahead later = {}, Carry carry = {}) {
  constexpr Index ROWS = ROWS_OF<T>;
  [[maybe_unused]] const TileUnit<T> unit;
  // A tile's rows stay in the first-level cache while a block of B streams past from the second.
  const Index height = cells<T>(depth), block = block_width<T>(depth);
  later.spread_over(ceil_div(rows, ROWS) * ceil_div(columns, PANEL) * height);
  for (Index first = 0; first < columns; first += block) {
    const Index last = std::min(columns, first + block);
    for (Index i = 0, count; i < rows; i += count) {
      count = next_tile_rows<STEP, T>(rows - i);
      const T* a[ROWS];
      for (Index r = 0; r < ROWS; ++r) {
        a[r] = STEP == 1 ? row(std::min(i + r, rows - 1)) : row(i) + r;
      }
      for (Index j = first; j < last; j += PANEL) {
        // Fetch this tile's outputs, and the next rows of A a little with each tile.
        const Index ahead = std::min(depth, j - first);
        for (Index r = 0; r < ROWS; ++r) {
          const auto* to = target(std::min(i + r, rows - 1), j);
          if (carry.is_last) __builtin_prefetch(to, 1);
          if (carry.is_last && PANEL * sizeof *to > 64) __builtin_prefetch(to + LANES, 1);
          if (STEP == 1 && PER_CELL<T> == 1) {
            __builtin_prefetch(row(std::min(i + count + r, rows - 1)) + ahead, 0, 2);
          }
        }
        alignas(64) TileRow tile[ROWS];
        multiply_tile<STEP>(count, height, a, packed + j * height, tile, later);
        for (Index r = 0; r < count; ++r) {
          Vec left = tile[r][0], right = tile[r][1];
          if (!carry.is_first) left += carry.at(i + r, j)[0], right += carry.at(i + r, j)[1];
          if (carry.is_last) finish(i + r, j, left, right);
          else carry.at(i + r, j)[0] = left, carry.at(i + r, j)[1] = right;
        }
      }
    }
  }
}

// A `finish` that writes or adds to the rows that `output(i)` points at.
template <class Output>
INLINE auto writing(Output output, Index columns, bool add) {
  return [=](Index i, Index j, Vec left, Vec right) __attribute__((always_inline)) {
    auto* to = output(i) + j;
    if (add) {
      left += load(to, columns - j);
      right += load(to + LANES, columns - j - LANES);
    }
    store(to, left, columns - j);
    store(to + LANES, right, columns - j - LANES);
  };
}

template <Index STEP = 1, class Row, class Output>
void product_into(Index rows, Index depth, Index columns, Row row, const float* packed,
                  Output output, bool add, Lookahead later = {}) {
  const auto target = [&](Index i, Index j) { return output(i) + j; };
  product<STEP>(rows, depth, columns, row, packed, target, writing(output, columns, add), later);
}

// Copies `count` of A's rows into tiles, each [depth][TILE_ROWS].
template <class Column>
void pack_tiles(float* a, Index count, Index depth, Column column) {
  for (Index k = 0; k < depth; ++k) {
    const float *from = column(k), *ahead = column(std::min(k + 8, depth - 1));
    for (Index i = 0; i < count; i += 16) __builtin_prefetch(ahead + i);
    Index i = 0;
    for (; i + TILE_ROWS <= count; i += TILE_ROWS) {
      std::memcpy(a + i * depth + k * TILE_ROWS, from + i, 4 * TILE_ROWS);
    }
    for (Index r = 0; i < count && r < TILE_ROWS; ++r) {
      a[i * depth + k * TILE_ROWS + r] = i + r < count ? from[i + r] : 0;
    }
  }
}

// Copies `count` of a bf16 A's rows, `step` cells apart.
template <class Column>
void transpose_pairs(float* a, Index step, Index count, Index depth, Column column) {
  for (Index k = 0; k < cells<Bf16>(depth); k += LANES) {
    for (Index next = 2 * (k + LANES); next < std::min(depth, 2 * (k + 2 * LANES)); ++next) {
      prefetch(column(next), count);
    }
    for (Index i = 0; i < count; i += LANES) {
      Vec block[LANES];
      if (2 * (k + LANES) <= depth && i + LANES <= count) {  // with no edge to check for
#pragma GCC unroll 16
        for (Index c = 0; c < LANES; ++c) block[c] = paired(column(2 * (k + c)) + i, column(2 * (k + c) + 1) + i);
      } else {
        for (Index c = 0; c < LANES; ++c) block[c] = cells_of_rows<Bf16>(column, k + c, depth, i, count);
      }
      transpose(block);
#pragma GCC unroll 16
      for (Index r = 0; r < LANES; ++r) store(a + (i + r) * step + k, block[r]);
    }
  }
}

// As `product_into`, but `column(k)` points at A's column k. A is packed, a block at a time.
template <class Column, class Output, class T = ElementOf<Column>>
void transposed_product(Index rows, Index depth, Index columns, Column column, const float* packed,
                        Output output, bool add) {
  static thread_local Scratch memory;
  constexpr Index BLOCK = 96;
  const Index step = PER_CELL<T> == 1 ? depth : round_up(cells<T>(depth), LANES) + LANES;
  float* a = memory.take(BLOCK * step);
  for (Index first = 0; first < rows; first += BLOCK) {
    const Index count = std::min(BLOCK, rows - first);
    const auto part = [&](Index k) { return column(k) + first; };
    if constexpr (PER_CELL<T> == 1) pack_tiles(a, count, depth, part);
    else transpose_pairs(a, step, count, depth, part);
    product_into<PER_CELL<T> == 1 ? TILE_ROWS : 1>(
        count, depth, columns, [&](Index i) { return reinterpret_cast<const T*>(a + i * step); },
        packed, [&](Index i) { return output(first + i); }, add);
  }
}

// C [height, width] = or += the sum over k of left(k)' right(k): the gradient of a weight.
template <class Left, class Right>
void outer_products(float* c, Index height, Index width, Index depth, Left left, Right right,
                    bool add) {
  static thread_local Scratch memory;
  float* packed = memory.take(packed_size<ElementOf<Right>>(depth, width));
  pack_rows(packed, depth, width, right);
  transposed_product(height, depth, width, left, packed, [&](Index i) { return c + i * width; }, add);
}
