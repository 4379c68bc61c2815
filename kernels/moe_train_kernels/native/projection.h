// One expert's matrix W [out, in] with its adapter, A [rank, in] and B [out, rank], packed.
//
// x W' + (x A') B' is the one product of [x, x A'] with [W, B]', so an adapter costs a thin product
// and a little more depth. Backward is alike: [g, g B] times W above A.
#pragma once

#include "matrices.h"
#include "product.h"

constexpr Index CHUNK = 384;  // rows whose intermediate values stay in cache

// Calls `work(first, count)` on chunks of nearly equal size.
template <class T, class Work>
void for_chunks(Index first, Index last, Work work) {
  const Index even = ceil_div(last - first, ceil_div(last - first, CHUNK));
  const Index size = round_up(even, ROWS_OF<T>);
  for (; first < last; first += size) work(first, std::min(size, last - first));
}

template <class T>
struct Stack {
  Index out, in, rank;
  const Matrices& weights;
  const T *a, *b;
  const T* bias;  // or null

  // That expert's adapter and bias. The weights stay those of all.
  Stack operator[](Index expert) const {
    return {out, in, rank, weights, a + expert * rank * in, b + expert * out * rank,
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
      : depth(depth), rank(rank), step_(round_up(length(), 32) + 16 * PER_CELL<T>) {
    const Index size = (CHUNK + ROWS_OF<T>) * step_;
    own_ = reinterpret_cast<T*>(memory.take(size / PER_CELL<T>));
    if (length() > depth + rank || padded<T>(rank) > rank) std::memset(own_, 0, size * sizeof(T));
    for (Index i = 0; i < CHUNK; ++i) rows_[i] = own(i);
  }

  // Rows without tails, which already lie as `product` needs them.
  Rows(Index depth, T* first, Index step) : depth(depth), rank(0), step_(step), own_(first) {
    for (Index i = 0; i < CHUNK; ++i) rows_[i] = own(i);
  }

  Index length() const { return padded<T>(depth) + rank; }
  T* own(Index i) const { return own_ + i * step_; }
  auto reader(Index from = 0) const { return [this, from](Index i) { return rows_[i] + from; }; }
  auto tails() const { return [this](Index i) { return own(i) + padded<T>(depth); }; }

  // fp32 rows that need no tail are read where they lie.
  template <class Row>
  void gather(Index count, Row row) {
    for (Index i = 0; i < count; ++i) {
      if (PER_CELL<T> == 1 && !rank) {
        rows_[i] = row(i);
        continue;
      }
      prefetch(row(std::min(i + 6, count - 1)), std::min<Index>(depth, 256));
      std::memcpy(own(i), row(i), depth * sizeof(T));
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

// It decodes and packs W a block at a time, as the first chunk comes to it, and meanwhile fetches
// the next. A block has some of the columns, and a slab of the depth.
template <class T>
class Projection {
 public:
  // It takes only the columns from `first`, a multiple of `Matrices::ALIGNMENT`, up to `last`.
  Projection(const Stack<T>& stack, Way way, Scratch& memory, Index first = 0, Index last = INT64_MAX)
      : stack_(stack),
        way_(way),
        first_(first),
        last_(std::min(last, way == BACKWARD ? stack.in
                             : way == PAIRED ? 2 * round_up(stack.out / 2, LANES)
                                             : stack.out)),
        depth_(way == BACKWARD ? stack.out : stack.in),
        usual_(blocking(SLAB)),
        for_some_(is_stored_by_row() ? usual_ : blocking(SLAB_FOR_SOME)) {
    const Index columns = round_up(last_ - first_, Matrices::ALIGNMENT);
    const Index whole = packed_size<T>(padded<T>(depth_) + stack.rank, columns);
    can_keep_ = whole <= MOST_KEPT;
    const auto size_of = [&](Blocking b) { return packed_size<T>(padded<T>(b.slab) + stack.rank, b.width); };
    const Index wide = can_keep_ ? whole : std::max(size_of(usual_), size_of(for_some_));
    const Index thin = packed_size<T>(depth_, stack.rank);
    const Index sums = is_deep() ? CHUNK * std::max(usual_.width, for_some_.width) : 0;
    wide_ = memory.take(wide + thin + ROOM + sums);
    thin_ = wide_ + wide;
    room_ = reinterpret_cast<T*>(thin_ + thin);
    sums_ = reinterpret_cast<TileRow*>(thin_ + thin + ROOM);
  }

  // With one chunk, each block takes the place of the last, and none leaves the cache.
  void begin(Index expert, Index rows) {
    expert_ = expert;
    keeps_ = can_keep_ && rows > CHUNK;
    is_packed_ = false;
    blocking_ = rows <= SOME ? for_some_ : usual_;
    is_direct_ = rows <= FEW && is_deep() && !is_stored_by_row();
    const Stack<T> m = stack_[expert];
    if (way_ == BACKWARD) pack_rows(thin_, m.out, m.rank, lines_of(m.b, m.rank));
    else pack_columns(thin_, m.in, m.rank, lines_of(m.a, m.in));
  }

  // What the first block of that expert is packed from. There is nothing for a negative one.
  Lookahead source(Index expert) const {
    return expert < 0 ? Lookahead{} : source(expert, block_at(first_, 0));
  }

  // Gives the rows their tails. The other arguments are as for `product`.
  template <class Target, class Finish>
  void multiply(Index count, const Rows<T>& rows, Target target, Finish finish, const Lookahead& then) {
    rows.extend(count, thin_);
    Carry carry{sums_, count};
    for (Block block = block_at(first_, 0), next; block.width > 0; block = next) {
      if (is_direct_) block = multiply_directly(count, rows, block, carry);
      next = after(block);
      carry.is_first = block.top == 0;
      carry.is_last = next.top == 0;
      const Index depth = padded<T>(block.depth) + (carry.is_last ? stack_.rank : 0);
      float* packed = wide_ + (keeps_ ? place_of(block) : 0);
      if (!is_packed_) pack(packed, block, cells<T>(depth));
      const Index first = block.first;
      const bool fetches = !is_packed_ && !is_direct_;
      product(count, depth, block.width, rows.reader(block.top), packed,
              [&](Index i, Index j) { return target(i, first + j); },
              [&](Index i, Index j, Vec left, Vec right) __attribute__((always_inline)) {
        finish(i, first + j, left, right);
      }, !fetches ? Lookahead{} : next.width > 0 ? source(expert_, next) : then, carry);
    }
    is_packed_ = keeps_;
  }

  template <class Output>
  void multiply_into(Index count, const Rows<T>& rows, Output output, bool add, const Lookahead& then) {
    const auto target = [&](Index i, Index j) { return output(i) + j; };
    multiply(count, rows, target, writing(output, last_, add), then);
  }

 private:
  static constexpr Index SLAB = 512 * PER_CELL<T>;  // a tile's rows of it fit the first-level cache
  static constexpr Index MOST_KEPT = 1 << 21;       // floats; a larger W is packed for each chunk
  static constexpr Index FEW = ON_AMX<T> ? 4 : 16;  // rows, for which packing does not pay
  static constexpr Index DEEP = 512;                // below which a dot product is too short to pay
  static constexpr Index STRIP_ROWS = 16 * PER_CELL<T>, STRIP_COLUMNS = 256;  // decoded at once
  static constexpr Index ROOM = 16 * (SLAB / PER_CELL<T> + 16);               // floats, for that
  static_assert(DEEP <= SLAB && SLAB <= Matrices::WIDEST);

  // So few rows all stay in the second-level cache. Deep slabs then save passing sums on, and read
  // W in longer runs. That was measured only for fp32 with AVX2.
  static constexpr Index SOME = 64, SLAB_FOR_SOME = LANES == 8 && PER_CELL<T> == 1 ? 4 * SLAB : SLAB;

  // The depth and the width of the blocks.
  struct Blocking {
    Index slab, width;
  };

  // Slabs are of nearly equal depth, which is at most `deepest`.
  Blocking blocking(Index deepest) const {
    const Index slab = depth_ <= deepest ? depth_ : round_up(ceil_div(depth_, ceil_div(depth_, deepest)), 64);
    return {slab, round_up(block_width<T>(slab + stack_.rank), Matrices::ALIGNMENT)};
  }

  // Of the right operand, whose columns are outputs.
  struct Block {
    Index first, width, top, depth;
  };

  Block block_at(Index first, Index top) const {
    return {first, std::min(blocking_.width, last_ - first), top, std::min(blocking_.slab, depth_ - top)};
  }

  Block after(Block block) const {
    const Index top = block.top + block.depth;
    return top < depth_ ? block_at(block.first, top) : block_at(block.first + block.width, 0);
  }

  Index place_of(Block block) const {
    const Index height = cells<T>(depth_) + cells<T>(stack_.rank);
    const Index width = round_up(block.width, Matrices::ALIGNMENT);
    return (block.first - first_) * height + packed_size<T>(block.top, width);
  }

  bool is_deep() const { return depth_ >= DEEP; }

  // Whether W's rows in memory are the rows of the right operand, or else its columns.
  bool is_stored_by_row() const { return (way_ == BACKWARD) != bool(stack_.weights.is_transposed); }

  // The first output in the vector of columns at `j`, and how many that vector has.
  std::pair<Index, Index> outputs_at(Index j) const {
    if (way_ != PAIRED) return {j, std::min(LANES, last_ - j)};
    const Index n = stack_.out / 2, first = j / PANEL * LANES;
    return {j % PANEL / LANES * n + first, std::min(LANES, n - first)};
  }

  Lookahead source(Index expert, Block block) const {
    Lookahead later;
    const auto announce = [&](Window window) { stack_.weights.announce(window, later); };
    if (is_stored_by_row()) {
      announce({expert, block.top, block.depth, block.first, block.width});
    } else if (way_ != PAIRED) {
      announce({expert, block.first, block.width, block.top, block.depth});
    } else {
      const Index n = stack_.out / 2, first = block.first / 2, count = std::min(block.width / 2, n - first);
      for (Index half : {Index(0), n}) announce({expert, half + first, count, block.top, block.depth});
    }
    return later;
  }

  // A slab of the vector of columns at `j`, if W's rows in memory are columns.
  Window window_at(Index j, Index top, Index depth) const {
    const auto [first, count] = outputs_at(j);
    return {expert_, first, count, top, depth};
  }

  // Points at such a window's rows, or at nothing beyond W's edge.
  void read_columns(Window window, const T* (&columns)[LANES]) const {
    std::fill_n(columns, LANES, nullptr);
    stack_.weights.read(window, room_, columns);
  }

  // The panels have `height` cells. What W leaves of them is for the adapter.
  void pack(float* packed, Block block, Index height) const {
    if (is_stored_by_row()) pack_by_row(packed, block, height);
    else pack_by_column(packed, block, height);
    const Index used = cells<T>(block.depth);
    if (used == height) return;
    const Stack<T> m = stack_[expert_];
    const auto row_of_b = [&](Index j) {
      const auto [first, count] = outputs_at(block.first + j - j % LANES);
      return j % LANES < count ? m.b + (first + j % LANES) * m.rank : nullptr;
    };
    float* thin = packed + used * PANEL;
    if (way_ == BACKWARD) pack_rows(thin, m.rank, block.width, lines_of(m.a + block.first, m.in), used);
    else pack_columns(thin, m.rank, block.width, row_of_b, used);
  }

  void pack_by_row(float* packed, Block block, Index height) const {
    for (Index j = 0; j < block.width; j += STRIP_COLUMNS) {
      const Index width = std::min(STRIP_COLUMNS, block.width - j);
      // A cell of fp32 has one weight, so a row is decoded straight into the panels.
      if (PER_CELL<T> == 1 && !stack_.weights.template are_stored_as<T>()) {
        const Window window{expert_, block.top, block.depth, block.first + j, width};
        stack_.weights.decode(window, Places<float>{packed + j * height, PANEL, PANEL * height});
        continue;
      }
      for (Index k = 0; k < block.depth; k += STRIP_ROWS) {
        const Index depth = std::min(STRIP_ROWS, block.depth - k);
        const T* rows[STRIP_ROWS];
        stack_.weights.read({expert_, block.top + k, depth, block.first + j, width}, room_, rows);
        float* to = packed + j * height + cells<T>(k) * PANEL;
        pack_rows(to, depth, width, [&](Index i) { return rows[i]; }, height - cells<T>(depth));
      }
    }
  }

  void pack_by_column(float* packed, Block block, Index height) const {
    for (Index j = 0; block.depth && j < block.width; j += PANEL) {
      float* panel = packed + j * height;
      const Window left = window_at(block.first + j, block.top, block.depth);
      const Window right = window_at(block.first + j + LANES, block.top, block.depth);
      if (PER_CELL<T> == 1 && stack_.weights.decode_as_columns(left, right, panel)) continue;
      for (Index k = 0; k < block.depth; k += SLAB) {
        const Index depth = std::min(SLAB, block.depth - k);
        for (Index half : {Index(0), LANES}) {
          const T* columns[LANES];
          read_columns(window_at(block.first + j + half, block.top + k, depth), columns);
          pack_lanes(panel + cells<T>(k) * PANEL + half, depth, columns);
        }
      }
    }
  }

  // Leaves W's share of those columns in `carry`, by dot products. Returns the block that remains,
  // which has only the adapter's.
  Block multiply_directly(Index count, const Rows<T>& rows, Block block, const Carry& carry) const {
    std::memset(carry.sums, 0, carry.height * round_up(block.width, PANEL) * sizeof(float));
    for (Index j = 0; j < block.width; j += LANES) {
      for (Index top = 0; top < depth_; top += usual_.slab) {
        const Index depth = std::min(usual_.slab, depth_ - top);
        const T* columns[LANES];
        read_columns(window_at(block.first + j, top, depth), columns);
        for (Index i = 0; i < count; ++i) {
          carry.at(i, j)[j % PANEL / LANES] += dot_lanes(rows.reader(top)(i), depth, columns);
        }
      }
    }
    return {block.first, block.width, padded<T>(depth_), 0};
  }

  const Stack<T> stack_;
  const Way way_;
  const Index first_, last_, depth_;
  const Blocking usual_, for_some_;
  Blocking blocking_ = usual_;  // of the current expert
  float *wide_, *thin_;
  T* room_;
  TileRow* sums_;
  Index expert_ = 0;
  bool can_keep_, keeps_ = false, is_packed_ = false, is_direct_ = false;
};
