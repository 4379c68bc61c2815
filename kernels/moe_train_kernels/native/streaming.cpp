// The loops behind streaming.h: dot products if a stored row is an output, and sums of rows if not.
#include "streaming.h"

#include "row_decoder.h"

namespace {

constexpr Index BLOCK = 24;               // rows that all tokens pass over while the next are fetched
constexpr Index SLAB = Matrices::WIDEST;  // of depth, so that a tile's tokens fit the first-level cache
constexpr Index MOST_TOKENS = 6;          // of a tile
constexpr Index LINE = 64;                // bytes

// A tile has a register for each pair of a row and a token, and one for each row's weights.
constexpr Index tile_rows(Index tokens) { return LANES == 16 || tokens <= 2 ? 4 : tokens == 3 ? 3 : 2; }

// Runs through the next block at the pace at which this one is multiplied, so memory is never idle.
struct Fetcher {
  const char* at;
  Index pace;  // bytes, or 0 to fetch nothing

  template <Index TIMES>
  INLINE void fetch() {
    if (!pace) return;
#pragma GCC unroll 8
    for (Index i = 0; i < TIMES; ++i, at += pace) __builtin_prefetch(at, 0, 2);
  }
};

// Adds each register's lanes to its output. Only the first `rows` of the tile's rows count.
template <Index ROWS, Index TOKENS>
INLINE void add_totals(const Vec (&tile)[TOKENS][ROWS], Index rows, float* const* sums, Index column) {
  constexpr Index SIZE = ROWS * TOKENS;
  const auto at = [&](Index i) __attribute__((always_inline)) { return i < SIZE ? tile[i / ROWS][i % ROWS] : Vec{}; };
  float totals[SIZE + 3];
#pragma GCC unroll 6
  for (Index i = 0; i < SIZE; i += 4) {
    *reinterpret_cast<Quad*>(totals + i) = sum_lanes(at(i), at(i + 1), at(i + 2), at(i + 3));
  }
#pragma GCC unroll 6
  for (Index t = 0; t < TOKENS; ++t) {
    float* to = sums[t] + column;
    if (rows >= ROWS) for (Index r = 0; r < ROWS; ++r) to[r] += totals[t * ROWS + r];
    else for (Index r = 0; r < rows; ++r) to[r] += totals[t * ROWS + r];
  }
}

// A slab of a block's rows. Their depth is a multiple of `STEP`.
template <class W>
struct Slab {
  const W* rows[BLOCK];
  Window window;
};

// Weights of type W times tokens of type X. bf16 weights are widened in registers for fp32 tokens.
template <Index TOKENS, class W, class X>
__attribute__((noinline)) const char* add_dots(const Slab<W>& slab, const X* const* tokens, float* const* sums,
                                               Fetcher fetcher) {
  constexpr Index ROWS = tile_rows(TOKENS);
  const Index height = slab.window.rows, depth = slab.window.columns;
  for (Index first = 0; first < height; first += ROWS) {
    const W* rows[ROWS];
    for (Index r = 0; r < ROWS; ++r) rows[r] = slab.rows[std::min(first + r, height - 1)];
    Vec tile[TOKENS][ROWS] = {};
    for (Index step = 0; step < depth; step += STEP) {
      fetcher.fetch<ROWS * STEP * sizeof(W) / LINE>();
      for (Index k = step; k < step + STEP; k += LANES * PER_CELL<X>) {
        Vec weights[ROWS];
#pragma GCC unroll 4
        for (Index r = 0; r < ROWS; ++r) {
          const char* from = reinterpret_cast<const char*>(rows[r] + k);
          weights[r] = sizeof(W) == sizeof(X) ? read_as<Vec>(from) : widen_bf16(from);
        }
#pragma GCC unroll 6
        for (Index t = 0; t < TOKENS; ++t) {
          Vec x = read_as<Vec>(tokens[t] + k);
          pin(x);
#pragma GCC unroll 4
          for (Index r = 0; r < ROWS; ++r) {
            tile[t][r] = multiply_add<X>(tile[t][r], weights[r], x);
            pin(tile[t][r]);
          }
        }
      }
    }
    add_totals(tile, height - first, sums, slab.window.row + first);
  }
  return fetcher.at;
}

template <Index TOKENS, class W, class X>
const char* add_dots_of(Index count, const Slab<W>& slab, const X* const* tokens, float* const* sums,
                        Fetcher fetcher) {
  if constexpr (TOKENS > 1) {
    if (count < TOKENS) return add_dots_of<TOKENS - 1>(count, slab, tokens, sums, fetcher);
  }
  return add_dots<TOKENS>(slab, tokens, sums, fetcher);
}

// Reads a slab where it lies, or decodes it once for all tokens. Returns where fetching has got to.
template <class W, class X>
const char* add_slab(const Matrices& matrices, Window window, const Inputs& inputs, const Batch& batch,
                     float* const* sums, const char* ahead) {
  static thread_local Scratch memory;
  W* room = reinterpret_cast<W*>(memory.take(BLOCK * Matrices::room_step<float>(SLAB)));
  Slab<W> slab{{}, window};
  matrices.read(window, room, slab.rows);
  slab.window.columns = round_up(window.columns, STEP);
  for (Index i = 0; window.columns % STEP && i < window.rows; ++i) {
    W* padded = room + i * Matrices::room_step<W>(window.columns);
    std::memmove(padded, slab.rows[i], window.columns * sizeof(W));
    std::fill(padded + window.columns, padded + slab.window.columns, W{});
    slab.rows[i] = padded;
  }
  // Tiles take nearly equal shares of the tokens, and each fetches its share of the next block.
  const Index line = matrices.are_stored_as<W>() ? LINE : 0;  // a decoder fetches for itself
  for (Index first = 0, tiles = ceil_div(batch.count, MOST_TOKENS); tiles; --tiles) {
    const Index count = ceil_div(batch.count - first, tiles);
    const X* tokens[MOST_TOKENS];
    for (Index t = 0; t < count; ++t) tokens[t] = inputs.row<X>(batch.rows[first + t]) + window.column;
    const Fetcher fetcher{ahead, ceil_div(line * count, batch.count)};
    ahead = add_dots_of<MOST_TOKENS>(count, slab, tokens, sums + first, fetcher);
    first += count;
  }
  return ahead;
}

// For one token, weights are decoded in registers. The sums are those of `add_slab`, to the bit.
template <Number KIND, Extras EXTRAS>
__attribute__((noinline)) const char* add_decoded_dots(const Format& format, const Part& part, const float* token,
                                                       float* sums, const char* ahead) {
  constexpr Index ROWS = 4, BYTES = STEP * bits_of(KIND) / 8;
  const Piece& piece = part.piece;
  const auto row_at = [&](Index i) { return part.row + std::min(i, part.rows - 1); };
  const auto scales_of = [&](Index i) { return piece.rows_per_scale == 1 ? row_at(i) : row_at(i) / piece.rows_per_scale; };
  Groups groups(format, part);
  const RowDecoder<KIND> decoder(format, part, groups, false);
  Fetcher fetcher{ahead, LINE};
  for (Index first = 0; first < part.rows; first += ROWS) {
    const Index first_scales = scales_of(first / LANES * LANES);
    if (first % LANES == 0) groups.read(first_scales, scales_of(first + LANES - 1) - first_scales + 1);
    const char* rows[ROWS];
    Index lanes[ROWS];
    for (Index r = 0; r < ROWS; ++r) {
      rows[r] = piece.codes[row_at(first + r)] + part.column / STEP * BYTES;
      lanes[r] = scales_of(first + r) - first_scales;
    }
    Vec tile[1][ROWS] = {};
    decoder.specialised([&]() __attribute__((always_inline)) {
      for (Index step = 0, steps = part.columns / STEP; step < steps; ++step) {
        fetcher.fetch<ROWS * BYTES / LINE>();
#pragma GCC unroll 4
        for (Index r = 0; r < ROWS; ++r) {
          Step weights;
          decoder.template decode<EXTRAS>(rows[r] + step * BYTES, lanes[r], step * STEP, weights);
#pragma GCC unroll 8
          for (Index at = 0; at < STEP; at += LANES) tile[0][r] += weights[at / LANES] * load(token + step * STEP + at);
          pin(tile[0][r]);
        }
      }
    });
    add_totals(tile, part.rows - first, &sums, first);
  }
  return fetcher.at;
}

// The loop for a format, or null if it is a rare one.
auto decoding_loop(const Matrices& matrices) -> decltype(&add_decoded_dots<NIBBLE, NONE>) {
  const Format& format = *matrices.format;
  const bool is_lean = ::is_lean(format, *matrices.pieces), rounds = format.rounding == BF16;
  switch (format.codes) {
    case NIBBLE:
      if (!is_lean) return add_decoded_dots<NIBBLE, ANY>;
      return rounds ? add_decoded_dots<NIBBLE, BF16_ROUNDING> : add_decoded_dots<NIBBLE, NONE>;
    case E4M3: return is_lean && !rounds ? add_decoded_dots<E4M3, NONE> : add_decoded_dots<E4M3, ANY>;
    case INT8: return add_decoded_dots<INT8, ANY>;
    default: return nullptr;
  }
}

const char* add_any_slab(const Matrices& matrices, Window window, const Inputs& inputs, const Batch& batch,
                         float* const* sums, const char* ahead) {
  if (matrices.are_stored_as<Bf16>()) {
    if constexpr (MULTIPLIES_BF16) {
      if (inputs.has_bf16) return add_slab<Bf16, Bf16>(matrices, window, inputs, batch, sums, ahead);
    }
    return add_slab<Bf16, float>(matrices, window, inputs, batch, sums, ahead);
  }
  const auto loop = batch.count == 1 && window.columns % STEP == 0 ? decoding_loop(matrices) : nullptr;
  if (!loop) return add_slab<float, float>(matrices, window, inputs, batch, sums, ahead);
  const float* token = inputs.row<float>(batch.rows[0]) + window.column;
  for_parts(matrices, window, [&](const Part& part, Index done) {
    ahead = loop(*matrices.format, part, token, sums[0] + window.row + done, ahead);
  });
  return ahead;
}

// For stored rows that are inputs: adds a few of them at a time, each times the token's value.
void add_scaled_rows(const Matrices& matrices, Index depth, Range outputs, const Inputs& inputs,
                     const Batch& batch, float* const* sums) {
  constexpr Index ROWS = 8, SPAN = 512;
  alignas(64) float room[ROWS * Matrices::room_step<float>(SPAN)];
  for (Index top = 0; top < depth; top += ROWS) {
    for (Index column = outputs.first / STEP * STEP; column < outputs.last; column += SPAN) {
      const Window window{batch.expert, top, std::min(ROWS, depth - top), column, std::min(SPAN, outputs.last - column)};
      const float* rows[ROWS];
      matrices.read(window, room, rows);
      std::fill(rows + window.rows, rows + ROWS, rows[0]);  // the tokens have zeros there
      for (Index t = 0; t < batch.count; ++t) {
        float values[ROWS];
        std::copy_n(inputs.row<float>(batch.rows[t]) + top, ROWS, values);
        float* const to = sums[t] + column;
        const auto add = [&](Index j, Index count) __attribute__((always_inline)) {
          Vec sum = load_as<Vec>(to + j, count);
#pragma GCC unroll 8
          for (Index r = 0; r < ROWS; ++r) sum += values[r] * load_as<Vec>(rows[r] + j, count);
          store(to + j, sum, count);
        };
        Index j = std::max<Index>(0, outputs.first - column);
        for (; j + LANES <= window.columns; j += LANES) add(j, LANES);
        if (j < window.columns) add(j, window.columns - j);
      }
    }
  }
}

}  // namespace

void add_products(const Matrices& matrices, Index depth, Range outputs, const Inputs& inputs, const Batch& batch,
                  float* const* sums, const char* then) {
  if (matrices.is_transposed) return add_scaled_rows(matrices, depth, outputs, inputs, batch, sums);
  for (Index row = outputs.first; row < outputs.last; row += BLOCK) {
    const char* ahead = row + BLOCK < outputs.last ? matrices.start_of(batch.expert, row + BLOCK) : then;
    for (Index top = 0; top < depth; top += SLAB) {
      const Window window{batch.expert, row, std::min(BLOCK, outputs.last - row), top, std::min(SLAB, depth - top)};
      ahead = add_any_slab(matrices, window, inputs, batch, sums, ahead);
    }
  }
}
