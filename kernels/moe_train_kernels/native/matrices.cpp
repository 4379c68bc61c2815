// Decodes windows of stored matrices, row by row. It reads no byte outside a window's rows.
#include "groups.h"

namespace {

// What a step's loop does besides multiplying by the scales.
enum Extras { NONE, BF16_ROUNDING, ANY };

// Decodes one row of a part at a time.
template <Number KIND, class T>
class RowDecoder {
 public:
  RowDecoder(const Format& format, const Part& part, const Groups& groups, Index panel_step)
      : levels_at_(format),
        groups_(groups),
        columns_(part.columns),
        panel_step_(panel_step),
        shift_(group_shift(format)),
        offset_(format.group ? part.column % format.group : 0),
        is_regular_(has_regular_groups(format)),
        has_zeros_(part.piece.zeros.first),
        reciprocal_(format.reciprocal),
        rounding_(format.rounding) {
    if (rounding_ == BF16 && PER_CELL<T> == 2) rounding_ = FP32;  // since storing a weight rounds it
    extras_ = !IS_SCALED ? NONE : !is_lean(format, part.piece) ? ANY : rounding_ == BF16 ? BF16_ROUNDING : NONE;
  }

  // The row has that lane of the groups. It prefetches the codes that lie `ahead` bytes further on.
  INLINE void operator()(const char* from, Index lane, Index ahead, T* to) const {
    const Index whole = columns_ / STEP * STEP;
    if (extras_ == NONE) steps<NONE>(from, lane, ahead, to, 0, whole);
    else if (extras_ == BF16_ROUNDING) steps<BF16_ROUNDING>(from, lane, ahead, to, 0, whole);
    else steps<ANY>(from, lane, ahead, to, 0, whole);
    if (__builtin_expect(whole == columns_, 1)) return;
    char last[STEP * BITS / 8] = {};
    std::memcpy(last, from + whole * BITS / 8, (columns_ - whole) * BITS / 8);
    steps<ANY>(last, lane, 0, to + whole / PANEL * panel_step_, whole, whole + STEP);
  }

 private:
  static constexpr Index BITS = bits_of(KIND);
  static constexpr bool IS_SCALED = KIND < FP16;

  template <Extras EXTRAS>
  INLINE void steps(const char* from, Index lane, Index ahead, T* to, Index first, Index last) const {
    for (Index j = first; j < last; j += STEP, from += STEP * BITS / 8, to += STEP / PANEL * panel_step_) {
      __builtin_prefetch(from + ahead);
      Step weights;
      levels_at_(from, weights);
      if (IS_SCALED && EXTRAS == ANY && !is_regular_) scale_one_by_one(weights, lane, j);
#pragma GCC unroll 8
      for (Index at = 0; at < STEP; at += LANES) {
        Vec w = weights[at / LANES];
        if (IS_SCALED && (EXTRAS != ANY || is_regular_)) {
          const Index g = (offset_ + j + at / NARROWEST_GROUP * NARROWEST_GROUP) >> shift_;
          if (EXTRAS == ANY && has_zeros_) w -= groups_.zeros[g][lane];
          w *= groups_.scales[g][lane];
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

  INLINE void scale_one_by_one(Step& weights, Index lane, Index j) const {
    float values[STEP];
    for (Index at = 0; at < STEP; at += LANES) store(values + at, weights[at / LANES]);
    groups_.apply(values, lane, offset_ + j, std::min(STEP, columns_ - j));
    for (Index at = 0; at < STEP; at += LANES) weights[at / LANES] = load(values + at);
  }

  const Codes<KIND> levels_at_;
  const Groups& groups_;
  const Index columns_, panel_step_, shift_, offset_;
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
  const Index first_scales = part.row / rows_per_scale;
  const Index scale_rows = ceil_div(part.row + rows, rows_per_scale) - first_scales;
  for (Index i = 0, done = 0; i < rows; ++done) {
    const Index lane = done & (LANES - 1), row = first_scales + done;
    if (KIND < FP16 && lane == 0) groups.read(row, scale_rows - done);
    for (const Index last = std::min(rows, (row + 1) * rows_per_scale - part.row); i < last; ++i) {
      decode_row(codes[i], lane, ahead(i) * codes.step, to.first + i * to.row_step);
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
