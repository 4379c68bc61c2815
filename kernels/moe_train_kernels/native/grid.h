// The small matrices that a kernel keeps in cache between its products.
#pragma once

#include "bfloat16.h"

// A matrix of a thread's own, whose rows lie as `product` needs them. It starts as zeros.
template <class T>
class Grid {
 public:
  Grid(Index rows, Index columns) : step_(round_up(columns, 32) + 16 * PER_CELL<T>) { reset(rows); }

  void reset(Index rows) {
    first_ = reinterpret_cast<T*>(memory_.take(rows * step_ / PER_CELL<T>));
    std::fill_n(first_, rows * step_, T{});
  }

  T* operator[](Index i) const { return first_ + i * step_; }

  // The rows from that one on, each from that column on.
  auto lines(Index row = 0, Index column = 0) const {
    return [first = (*this)[row] + column, step = step_](Index i) { return first + i * step; };
  }

  // Copies `count` rows, of which `row(i)` points at each.
  template <class Row>
  void gather(Index count, Index columns, Row row) {
    for (Index i = 0; i < count; ++i) {
      prefetch(row(std::min(i + 8, count - 1)), columns);
      for (Index j = 0; j < columns; j += LANES * PER_CELL<T>) {
        store(reinterpret_cast<float*>((*this)[i] + j), load_as<Vec>(row(i) + j, columns - j));
      }
    }
  }

 private:
  const Index step_;
  Scratch memory_;
  T* first_;
};

// Turns a matrix's columns from `first` up to `last` into rows. `read(k, j)` gives the vector at
// column j of row k, and `write(j, k, part)` takes the vector at row k of column j.
template <class Read, class Write>
INLINE void for_columns(Index rows, Index first, Index last, Read read, Write write) {
  for (Index j = first; j < last; j += LANES) {
    for (Index k = 0; k < rows; k += LANES) {
      Vec block[LANES];
      for (Index r = 0; r < LANES; ++r) block[r] = k + r < rows ? read(k + r, j) : Vec{};
      transpose(block);
      for (Index r = 0; r < std::min(LANES, last - j); ++r) write(j + r, k, block[r]);
    }
  }
}
