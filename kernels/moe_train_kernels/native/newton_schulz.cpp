// Cubic Newton-Schulz rounds for fp32. A thread takes one matrix through all of them, in cache.
#include <cmath>

#include "product.h"
#include "team.h"

namespace {

struct Matrix {
  Index rows, columns;
  float* values;
  Index step;

  auto lines() const { return [*this](Index i) { return values + i * step; }; }
};

// With room beyond each edge for a whole vector, and rows that are no power of two apart.
Matrix in_scratch(Scratch& memory, Index rows, Index columns) {
  const Index step = ceil_div(columns, PANEL) * PANEL + LANES;
  return {rows, columns, memory.take((rows + LANES) * step), step};
}

// Copies the block at row i and column j to the other side of the diagonal.
INLINE void copy_turned(const Matrix& from, const Matrix& to, Index i, Index j) {
  Vec block[LANES];
  for (Index k = 0; k < LANES; ++k) {
    block[k] = i + k < from.rows ? load(from.lines()(i + k) + j, from.columns - j) : Vec{};
  }
  transpose(block);
  for (Index k = 0; k < std::min(LANES, to.rows - j); ++k) store(to.lines()(j + k) + i, block[k], to.columns - i);
}

void copy(const Matrix& from, const Matrix& to, bool turned) {
  for (Index i = 0; i < from.rows; i += turned ? LANES : 1) {
    if (!turned) std::copy_n(from.lines()(i), from.columns, to.lines()(i));
    for (Index j = 0; turned && j < from.columns; j += LANES) copy_turned(from, to, i, j);
  }
}

double square_sum(const Matrix& m) {
  double sum = 0;
  for (Index i = 0; i < m.rows; ++i) sum += dot(m.lines()(i), m.lines()(i), m.columns);
  return sum;
}

void scale(const Matrix& m, float factor) {
  for (Index i = 0; i < m.rows; ++i) {
    for (Index j = 0; j < m.columns; j += LANES) store(m.lines()(i) + j, load(m.lines()(i) + j) * factor);
  }
}

// x x'. It multiplies out the lower half, a panel of columns at a time, and mirrors that.
void gram_of(const Matrix& x, const Matrix& gram, float* packed) {
  for (Index j = 0; j < x.rows; j += PANEL) {
    const Index width = std::min(PANEL, x.rows - j);
    const auto row = [&](Index i) { return x.lines()(j + i); };
    pack_columns(packed, x.columns, width, row);
    product_into(x.rows - j, x.columns, width, row, packed, [&](Index i) { return gram.lines()(j + i) + j; }, false);
  }
  for (Index i = PANEL; i < x.rows; i += LANES) {
    for (Index j = 0; j < i / PANEL * PANEL; j += LANES) copy_turned(gram, gram, i, j);
  }
}

void iterate(const Matrix& given, const Matrix& result, Index rounds, const float* cubics) {
  static thread_local Scratch memory[3];
  const bool is_tall = given.rows > given.columns;
  const auto [rows, columns] = std::minmax(given.rows, given.columns);
  const Matrix x = in_scratch(memory[0], rows, columns), gram = in_scratch(memory[1], rows, rows);
  float* packed = memory[2].take(packed_size(rows + PANEL, columns));
  copy(given, x, is_tall);
  scale(x, 1 / std::max(1e-20, std::sqrt(square_sum(x))));
  for (Index round = 0; round < rounds; ++round) {
    gram_of(x, gram, packed);
    const float bound = round ? 1 : std::max(1e-4, std::sqrt(square_sum(gram)));
    const float a = cubics[2 * round] / std::sqrt(bound), b = cubics[2 * round + 1] / std::sqrt(bound) / bound;
    scale(gram, b);
    for (Index i = 0; i < rows; ++i) gram.lines()(i)[i] += a;
    pack_rows(packed, rows, columns, x.lines());
    product_into(rows, rows, columns, gram.lines(), packed, x.lines(), false);
  }
  copy(x, result, is_tall);
}

}  // namespace

// `cubics` has a pair (a, b) for each round, which takes x to a x + b x x' x.
extern "C" bool newton_schulz(Index threads, Index count, Index rows, Index columns, float* matrices,
                              Index rounds, const float* cubics, float* results) {
  return over_runs(count, threads, [&](Index first, Index last, Index) {
    for (Index at = first * rows * columns; at < last * rows * columns; at += rows * columns) {
      iterate({rows, columns, matrices + at, columns}, {rows, columns, results + at, columns}, rounds, cubics);
    }
  });
}
