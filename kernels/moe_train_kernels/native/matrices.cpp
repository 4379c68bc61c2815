// Decodes windows of stored matrices. It reads no byte outside a window's rows.
#include "codes.h"

namespace {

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

// The scales and zero points that a part's columns have in one row.
class Groups {
 public:
  const Index first, count;

  Groups(const Format& format, const Part& part)
      : first(format.group ? part.column / format.group : 0),
        count(format.group ? ceil_div(part.column + part.columns, format.group) - first : 1),
        format_(format),
        piece_(part.piece) {}

  // One more of each than `count`, for the columns that fill up the last step.
  float scales[Matrices::WIDEST + 1], zeros[Matrices::WIDEST + 1];

  // It prefetches the scales of the row that is `ahead` further on.
  void read(Index row, Index ahead) {
    const char* from = piece_.scales[row];
    __builtin_prefetch(piece_.scales[row + ahead] + first * bits_of(format_.scales) / 8);
    const auto each = [&](auto stored, auto value_of) __attribute__((always_inline)) {
      for (Index g = 0; g < count; ++g) {
        scales[g] = value_of(read_as<decltype(stored)>(from + (first + g) * sizeof stored));
      }
    };
    switch (format_.scales) {
      case FP32: each(float(), [](float scale) { return scale; }); break;
      case BF16: each(std::uint16_t(), [](std::uint32_t bits) { return float_of(bits << 16); }); break;
      case FP16: each(std::uint16_t(), [](std::uint16_t bits) { return from_fp16(bits); }); break;
      default: each(std::uint8_t(), [&](std::uint8_t byte) { return format_.byte_scales[byte]; });
    }
    if (piece_.global_scales.first) {
      const float global_scale = read_as<float>(piece_.global_scales[row]);
      for (Index g = 0; g < count; ++g) scales[g] /= global_scale;
    }
    const float unit = format_.codes == E4M3 ? E4M3_UNIT : 1;
    for (Index g = 0; unit != 1 && g < count; ++g) scales[g] *= unit;
    for (Index g = 0; piece_.zeros.first && g < count; ++g) {
      zeros[g] = std::int8_t(piece_.zeros[row][first + g]) * (1 / unit);
    }
    scales[count] = zeros[count] = 0;
  }

  // Turns levels into weights, for groups of any size. `column` counts from the first group's start.
  __attribute__((noinline)) void apply(float* levels, Index column, Index columns) const {
    for (Index j = 0; j < columns; ++j) {
      const Index g = (column + j) / format_.group;
      levels[j] = (piece_.zeros.first ? levels[j] - zeros[g] : levels[j]) * scales[g];
    }
  }

 private:
  const Format& format_;
  const Piece& piece_;
};

// Rounds to the 8 bits of a bf16, to nearest and to even, by Veltkamp's splitting.
INLINE Vec as_bf16(Vec x) {
  const Vec large = x + x * 0x1p16f;
  return large + (x - large);
}

// Rounds to an fp16, within its range. A large summand leaves no room for the bits that must go.
INLINE Vec as_fp16(Vec x) {
  const IntVec power = (IntVec)x & 0x7f800000, least = (IntVec)splat(0x1p-14f);
  const Vec large = (Vec)(power > least ? power : least) * 0x1.8p13f;
  return (x + large) - large;
}

// What a step's loop does besides multiplying by the scales. The first two are kept lean.
enum Extras { NONE, BF16_ROUNDING, ANY };

// Decodes one row of a part at a time. A regular group is a whole row, or a power of two from 16.
template <Number KIND, class T>
class RowDecoder {
 public:
  RowDecoder(const Format& format, const Part& part, const Groups& groups, Index panel_step)
      : levels_at_(format),
        groups_(groups),
        columns_(part.columns),
        panel_step_(panel_step),
        group_(format.group),
        shift_(group_ ? __builtin_ctzll(group_) : 62),
        offset_(group_ ? part.column % group_ : 0),
        is_regular_(!group_ || (group_ >= NARROWEST_GROUP && group_ == Index(1) << shift_)),
        has_zeros_(part.piece.zeros.first),
        reciprocal_(format.reciprocal),
        rounding_(format.rounding) {
    if (rounding_ == BF16 && PER_CELL<T> == 2) rounding_ = FP32;  // since storing a weight rounds it
    const bool is_lean = is_regular_ && !has_zeros_ && reciprocal_ == 1 && rounding_ != FP16;
    extras_ = !IS_SCALED ? NONE : !is_lean ? ANY : rounding_ == BF16 ? BF16_ROUNDING : NONE;
  }

  // It prefetches the codes that lie `ahead` bytes further on.
  INLINE void operator()(const char* from, Index ahead, T* to) const {
    const Index whole = columns_ / STEP * STEP;
    if (extras_ == NONE) steps<NONE>(from, ahead, to, 0, whole);
    else if (extras_ == BF16_ROUNDING) steps<BF16_ROUNDING>(from, ahead, to, 0, whole);
    else steps<ANY>(from, ahead, to, 0, whole);
    if (__builtin_expect(whole == columns_, 1)) return;
    char last[STEP * BITS / 8] = {};
    std::memcpy(last, from + whole * BITS / 8, (columns_ - whole) * BITS / 8);
    steps<ANY>(last, 0, to + whole / PANEL * panel_step_, whole, whole + STEP);
  }

 private:
  static constexpr Index BITS = bits_of(KIND);
  static constexpr bool IS_SCALED = KIND < FP16;

  template <Extras EXTRAS>
  INLINE void steps(const char* from, Index ahead, T* to, Index first, Index last) const {
    for (Index j = first; j < last; j += STEP, from += STEP * BITS / 8, to += STEP / PANEL * panel_step_) {
      __builtin_prefetch(from + ahead);
      Step weights;
      levels_at_(from, weights);
      if (IS_SCALED && EXTRAS == ANY && !is_regular_) scale_one_by_one(weights, j);
#pragma GCC unroll 8
      for (Index at = 0; at < STEP; at += LANES) {
        Vec w = weights[at / LANES];
        if (IS_SCALED && (EXTRAS != ANY || is_regular_)) {
          const Index g = (offset_ + j + at / NARROWEST_GROUP * NARROWEST_GROUP) >> shift_;
          if (EXTRAS == ANY && has_zeros_) w -= groups_.zeros[g];
          w *= groups_.scales[g];
        }
        if (IS_SCALED && EXTRAS == ANY) {
          w *= reciprocal_;
          w = rounding_ == BF16 ? as_bf16(w) : rounding_ == FP16 ? as_fp16(w) : w;
        }
        if (EXTRAS == BF16_ROUNDING) w = as_bf16(w);
        store(to + at / PANEL * panel_step_ + at % PANEL, w);
      }
    }
  }

  INLINE void scale_one_by_one(Step& weights, Index j) const {
    float values[STEP];
    for (Index at = 0; at < STEP; at += LANES) store(values + at, weights[at / LANES]);
    groups_.apply(values, offset_ + j, std::min(STEP, columns_ - j));
    for (Index at = 0; at < STEP; at += LANES) weights[at / LANES] = load(values + at);
  }

  const Codes<KIND> levels_at_;
  const Groups& groups_;
  const Index columns_, panel_step_, group_, shift_, offset_;
  const bool is_regular_, has_zeros_;
  const float reciprocal_;
  Number rounding_;
  Extras extras_;
};

template <Number KIND, class T>
void decode_part(const Format& format, const Part& part, Places<T> to) {
  const Piece& piece = part.piece;
  const Strided codes{piece.codes[part.row] + part.column * bits_of(KIND) / 8, piece.codes.step};
  Groups groups(format, part);
  const RowDecoder<KIND, T> decode_row(format, part, groups, to.panel_step);
  const Index rows = part.rows, rows_per_scale = piece.rows_per_scale;
  // While a row is decoded, the one this far below it is prefetched.
  const auto ahead = [&](Index i) { return i + LANES < part.rows_left ? LANES : 0; };
  for (Index i = 0, row = part.row / rows_per_scale; i < rows; ++row) {
    if (KIND < FP16) groups.read(row, rows_per_scale == 1 ? ahead(i) : 0);
    for (const Index last = std::min(rows, (row + 1) * rows_per_scale - part.row); i < last; ++i) {
      decode_row(codes[i], ahead(i) * codes.step, to.first + i * to.row_step);
    }
  }
}

template <class T>
auto decoder_of(Number kind) {
  switch (kind) {
    case NIBBLE: return decode_part<NIBBLE, T>;
    case INT8: return decode_part<INT8, T>;
    case UINT8: return decode_part<UINT8, T>;
    case E4M3: return decode_part<E4M3, T>;
    case E5M2: return decode_part<E5M2, T>;
    case FP16: return decode_part<FP16, T>;
    default: return decode_part<PER_CELL<T> == 1 ? BF16 : FP32, T>;
  }
}

}  // namespace

template <class T>
void Matrices::decode(Window window, Places<T> to) const {
  for_parts(*this, window, [&](const Part& part, Index done) {
    decoder_of<T>(format->codes)(*format, part, {to.first + done * to.row_step, to.row_step, to.panel_step});
  });
}

template <class T>
void Matrices::read(Window window, T* room, const T** rows) const {
  if (are_stored_as<T>()) {
    return for_parts(*this, window, [&](const Part& part, Index done) {
      for (Index i = 0; i < part.rows; ++i) {
        rows[done + i] = reinterpret_cast<const T*>(part.piece.codes[part.row + i]) + part.column;
      }
    });
  }
  const Index step = round_up(window.columns, ALIGNMENT) + 16 * PER_CELL<T>;  // not a power of two
  decode<T>(window, {room, step, PANEL});
  for (Index i = 0; i < window.rows; ++i) rows[i] = room + i * step;
}

template void Matrices::decode(Window, Places<float>) const;
template void Matrices::read(Window, float*, const float**) const;
template void Matrices::read(Window, Bf16*, const Bf16**) const;

void Matrices::announce(Window window, Lookahead& later) const {
  for_parts(*this, window, [&](const Part& part, Index) {
    const Piece& piece = part.piece;
    const Index bits = bits_of(format->codes);
    const char* codes = piece.codes[part.row] + part.column * bits / 8;
    later.add(codes, part.columns * bits / 8, piece.codes.step, part.rows);
    if (!piece.scales.first) return;
    const Groups groups(*format, part);
    const Index size = bits_of(format->scales) / 8, first = part.row / piece.rows_per_scale;
    const Index rows = ceil_div(part.row + part.rows, piece.rows_per_scale) - first;
    later.add(piece.scales[first] + groups.first * size, groups.count * size, piece.scales.step, rows);
  });
}
