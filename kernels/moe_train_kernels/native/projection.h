// One expert's matrix W [out, in] with its adapter, A [rank, in] and B [out, rank], packed.
//
// x W' + (x A') B' is the one product of [x, x A'] with [W, B]', so an adapter costs a thin product
// and a little more depth. Backward is alike: [g, g B] times W above A.
#pragma once

#include "product.h"

constexpr Index CHUNK = 384;  // slots of one expert whose intermediate values stay in cache

template <class T>
struct Stack {
  Index out, in, rank;
  const char* weight;
  Index weight_size;  // of an element. If that is not T's, packing casts it
  const T *a, *b;
  bool transposed;  // W is stored [in, out]
  const T* bias;    // or null

  Stack operator[](Index expert) const {
    return {out, in, rank, weight + expert * out * in * weight_size, weight_size,
            a + expert * rank * in, b + expert * out * rank, transposed,
            bias ? bias + expert * out : nullptr};
  }
};

template <class T>
auto lines_of(const T* matrix, Index length) {
  return [=](Index k) { return matrix + k * length; };
}

// A chunk's left operand. Each row has `depth` values, and then its tail: their thin product.
template <class T>
class Rows {
 public:
  const Index depth, rank;

  Rows(Index depth, Index rank, Scratch& memory)
      : depth(depth), rank(rank), step_(ceil_div(length(), 32) * 32 + 16 * PER_CELL<T>) {
    const Index size = (CHUNK + ROWS_OF<T>) * step_;
    own_ = reinterpret_cast<T*>(memory.take(size / PER_CELL<T>));
    if (length() > depth + rank || padded<T>(rank) > rank) std::memset(own_, 0, size * sizeof(T));
    for (Index i = 0; i < CHUNK; ++i) rows_[i] = own(i);
  }

  Index length() const { return padded<T>(depth) + rank; }
  T* own(Index i) const { return own_ + i * step_; }
  auto reader() const { return [this](Index i) { return rows_[i]; }; }
  auto tails() const { return [this](Index i) { return own(i) + padded<T>(depth); }; }

  // fp32 rows that need no tail are read where they lie.
  template <class Row>
  void gather(Index count, Row row) {
    for (Index i = 0; i < count; ++i) {
      if (PER_CELL<T> == 1 && !rank) rows_[i] = row(i);
      else std::memcpy(own(i), row(i), depth * sizeof(T));
    }
  }

  void extend(Index count, const float* thin) const {
    if (rank) product_into(count, depth, rank, reader(), thin, tails(), false);
  }

 private:
  const Index step_;
  T* own_;
  const T* rows_[CHUNK];
};

enum Way {
  FORWARD,   // x W'
  PAIRED,    // the same, where a panel has a vector of gate columns and the same up columns;
             // not for a transposed W
  BACKWARD,  // g W
};

// It packs W a block at a time, as the first chunk comes to it, and meanwhile fetches the next.
template <class T, Way WAY>
class Projection {
 public:
  Projection(const Stack<T>& stack, Scratch& memory)
      : stack_(stack),
        depth_(WAY == BACKWARD ? stack.out : stack.in),
        columns_(WAY == BACKWARD ? stack.in
                 : WAY == PAIRED ? ceil_div(stack.out / 2, LANES) * PANEL
                                 : stack.out),
        block_(block_width<T>(padded<T>(depth_) + stack.rank)) {
    const Index size = packed_size<T>(padded<T>(depth_) + stack.rank, columns_);
    wide_ = memory.take(size + packed_size<T>(depth_, stack.rank));
    thin_ = wide_ + size;
  }

  // With one chunk, each block takes the place of the last, and none leaves the cache.
  void begin(Index expert, bool has_one_chunk) {
    expert_ = expert, overwrites_ = has_one_chunk, is_packed_ = false;
    const Stack<T> m = stack_[expert];
    if (WAY == BACKWARD) pack_rows(thin_, m.out, m.rank, lines_of(m.b, m.rank));
    else pack_columns(thin_, m.in, m.rank, lines_of(m.a, m.in));
  }

  // The part of an expert's W from which the block at that column is packed.
  Lookahead source(Index expert, Index first = 0) const {
    const Stack<T> m = stack_[expert];
    const Index width = std::min(block_, columns_ - first), size = m.weight_size;
    const char* start = m.weight;
    if (is_stored_by_row()) return {start + first * size, width * size, columns_ * size, depth_};
    const Index halves = WAY == PAIRED ? 2 : 1, row = depth_ * size / halves;
    return {start + first * row, width * row, m.out * row, halves};
  }

  // Gives the rows their tails. The other arguments are as for `product`.
  template <class Target, class Finish>
  void multiply(Index count, const Rows<T>& rows, Target target, Finish finish, Lookahead then) {
    rows.extend(count, thin_);
    for (Index first = 0; first < columns_; first += block_) {
      const Index width = std::min(block_, columns_ - first), next = first + width;
      float* packed = wide_ + (overwrites_ ? 0 : first * cells<T>(rows.length()));
      if (!is_packed_) pack(packed, first, width);
      product(count, rows.length(), width, rows.reader(), packed,
              [&](Index i, Index j) { return target(i, first + j); },
              [&](Index i, Index j, Vec left, Vec right) __attribute__((always_inline)) {
        finish(i, first + j, left, right);
      }, is_packed_ ? Lookahead{} : next < columns_ ? source(expert_, next) : then);
    }
    is_packed_ = true;
  }

  template <class Output>
  void multiply_into(Index count, const Rows<T>& rows, Output output, bool add, Lookahead then) {
    const auto target = [&](Index i, Index j) { return output(i) + j; };
    multiply(count, rows, target, writing(output, columns_, add), then);
  }

 private:
  // Whether W's lines in memory are the rows of the right operand, or else its columns.
  bool is_stored_by_row() const { return (WAY == BACKWARD) != stack_.transposed; }

  void pack(float* packed, Index first, Index width) const {
    const Stack<T> m = stack_[expert_];
    const Index height = cells<T>(depth_), tail = cells<T>(m.rank);
    const auto columns_of = [&](const auto* matrix, Index length) {
      return [=](Index j) -> decltype(matrix) {
        if (WAY != PAIRED) return matrix + (first + j) * length;
        const Index n = m.out / 2, column = (first + j) / PANEL * LANES + j % LANES;
        return column < n ? matrix + (j % PANEL / LANES * n + column) * length : nullptr;
      };
    };
    const auto pack_weight = [&](const auto* weight) {
      const auto rows = lines_of(weight + first, columns_);
      const auto columns = columns_of(weight, depth_);
      if (is_stored_by_row()) pack_rows<decltype(rows), T>(packed, depth_, width, rows, tail);
      else pack_columns<decltype(columns), T>(packed, depth_, width, columns, tail);
    };
    if (m.weight_size == sizeof(T)) pack_weight(reinterpret_cast<const T*>(m.weight));
    else pack_weight(reinterpret_cast<const OtherThan<T>*>(m.weight));
    float* thin = packed + height * PANEL;
    if (WAY == BACKWARD) pack_rows(thin, m.rank, width, lines_of(m.a + first, m.in), height);
    else pack_columns(thin, m.rank, width, columns_of(m.b, m.rank), height);
  }

  const Stack<T> stack_;
  const Index depth_, columns_, block_;
  float *wide_, *thin_;
  Index expert_ = 0;
  bool overwrites_ = false, is_packed_ = false;
};
