// What the decoders share: the parts of a window, their groups' scales, and a format's rounding.
#pragma once

#include "codes.h"

constexpr Index NARROWEST_GROUP = 16;  // for which a vector has one scale

// A window within one piece.
struct Part {
  const Piece& piece;
  Index row, rows, column, columns;
  Index rows_left;  // in the piece, from its first on, that belong to the same expert
};

// Calls `work(part, done)` for each part of a window, with the number of rows before it.
template <class Work>
void for_parts(const Matrices& m, Window window, Work work) {
  const Piece* piece = m.pieces + window.expert * m.pieces_per_expert;
  const Index base = m.pieces_per_expert ? 0 : window.expert * m.rows;
  for (Index row = window.row, done = 0; done < window.rows; ++piece) {
    const Index height = std::min(piece->rows, m.rows), rows = std::min(height - row, window.rows - done);
    if (rows > 0) {
      work(Part{*piece, base + row, rows, window.column, window.columns, height - row}, done);
      done += rows;
    }
    row = std::max<Index>(0, row - height);
  }
}

// The scales and zero points that a part's columns have. Each lane is for one row of scales.
class Groups {
 public:
  const Index first, count;

  Groups(const Format& format, const Part& part)
      : first(format.group ? part.column / format.group : 0),
        count(format.group ? ceil_div(part.column + part.columns, format.group) - first : 1),
        format_(format),
        piece_(part.piece) {}

  // One more of each than `count`, for the columns that fill up the last step.
  alignas(64) float scales[Matrices::WIDEST + 1][LANES], zeros[Matrices::WIDEST + 1][LANES];

  // Reads `rows` rows of scales, from `row` on. Any further lanes repeat the last.
  __attribute__((noinline)) void read(Index row, Index rows) {
    const auto gather = [&](Strided part, Index from, Index count, auto stored, auto value_of, auto finish)
                            __attribute__((always_inline)) {
      const char* lanes[LANES];
#pragma GCC unroll 16
      for (Index i = 0; i < LANES; ++i) lanes[i] = part[row + std::min(i, rows - 1)] + from * sizeof stored;
      for (Index g = 0; g < count; ++g) {
        Vec values{};
#pragma GCC unroll 16
        for (Index i = 0; i < LANES; ++i) values[i] = value_of(read_as<decltype(stored)>(lanes[i] + g * sizeof stored));
        finish(g, values);
      }
    };
    const auto as_it_is = [](float value) { return value; };
    const float unit = format_.codes == E4M3 ? E4M3_UNIT : 1;
    const bool has_global_scales = piece_.global_scales.first;
    Vec global_scales{};
    if (has_global_scales) {
      gather(piece_.global_scales, 0, 1, float(), as_it_is, [&](Index, Vec values) { global_scales = values; });
    }
    const auto read_scales = [&](auto stored, auto value_of) __attribute__((always_inline)) {
      gather(piece_.scales, first, count, stored, value_of, [&](Index g, Vec values) {
        store(scales[g], (has_global_scales ? values / global_scales : values) * unit);
      });
    };
    const float* byte_scales = format_.byte_scales;
    switch (format_.scales) {
      case FP32: read_scales(float(), as_it_is); break;
      case BF16: read_scales(std::uint16_t(), [](std::uint32_t bits) { return float_of(bits << 16); }); break;
      case FP16: read_scales(std::uint16_t(), [](std::uint16_t bits) { return from_fp16(bits); }); break;
      default: read_scales(std::uint8_t(), [=](std::uint8_t byte) { return byte_scales[byte]; });
    }
    if (piece_.zeros.first) {
      gather(piece_.zeros, first, count, std::int8_t(), as_it_is,
             [&](Index g, Vec values) { store(zeros[g], values * (1 / unit)); });
    }
    store(scales[count], Vec{});
    store(zeros[count], Vec{});
  }

  // Turns levels into weights, for groups of any size. `column` counts from the first group's start.
  __attribute__((noinline)) void apply(float* levels, Index lane, Index column, Index columns) const {
    for (Index j = 0; j < columns; ++j) {
      const Index g = (column + j) / format_.group;
      levels[j] = (piece_.zeros.first ? levels[j] - zeros[g][lane] : levels[j]) * scales[g][lane];
    }
  }

 private:
  const Format& format_;
  const Piece& piece_;
};

// Rounds to an fp16, within its range. A large summand leaves no room for the bits that must go.
INLINE Vec as_fp16(Vec x) {
  const IntVec power = (IntVec)x & 0x7f800000, least = (IntVec)splat(0x1p-14f);
  const Vec large = (Vec)(power > least ? power : least) * 0x1.8p13f;
  return (x + large) - large;
}

// A regular group is a whole row, or a power of two from 16.
inline bool has_regular_groups(const Format& format) {
  return !format.group || (format.group >= NARROWEST_GROUP && !(format.group & (format.group - 1)));
}

// By which a column is shifted to give its regular group.
inline Index group_shift(const Format& format) { return format.group ? __builtin_ctzll(format.group) : 62; }

// Whether a weight is only its level times the scale of a regular group, perhaps rounded to bf16.
inline bool is_lean(const Format& format, const Piece& piece) {
  return has_regular_groups(format) && !piece.zeros.first && format.reciprocal == 1 && format.rounding != FP16;
}
