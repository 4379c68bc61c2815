// Decodes windows of stored matrices, row by row. It reads no byte outside a window's rows.
#include "row_decoder.h"

namespace {

// Stores the steps from column `first` to `last`. It prefetches the codes that lie `ahead` bytes further on.
template <Extras EXTRAS, Number KIND, class T>
INLINE void decode_steps(const RowDecoder<KIND>& decoder, const char* from, Index lane, Index ahead, T* to,
                         Index panel_step, Index first, Index last) {
  for (Index j = first; j < last; j += STEP, from += STEP * bits_of(KIND) / 8, to += STEP / PANEL * panel_step) {
    __builtin_prefetch(from + ahead);
    Step weights;
    decoder.template decode<EXTRAS>(from, lane, j, weights);
#pragma GCC unroll 8
    for (Index at = 0; at < STEP; at += LANES) store(to + at / PANEL * panel_step + at % PANEL, weights[at / LANES]);
  }
}

template <Number KIND, class T>
INLINE void decode_row(const RowDecoder<KIND>& decoder, const char* from, Index lane, Index ahead, T* to,
                       Index panel_step, Index columns) {
  constexpr Index BITS = bits_of(KIND);
  const Index whole = columns / STEP * STEP;
  switch (decoder.extras()) {
    case NONE: decode_steps<NONE>(decoder, from, lane, ahead, to, panel_step, 0, whole); break;
    case BF16_ROUNDING: decode_steps<BF16_ROUNDING>(decoder, from, lane, ahead, to, panel_step, 0, whole); break;
    default: decode_steps<ANY>(decoder, from, lane, ahead, to, panel_step, 0, whole);
  }
  if (__builtin_expect(whole == columns, 1)) return;
  char last[STEP * BITS / 8] = {};
  std::memcpy(last, from + whole * BITS / 8, (columns - whole) * BITS / 8);
  decode_steps<ANY>(decoder, last, lane, 0, to + whole / PANEL * panel_step, panel_step, whole, whole + STEP);
}

template <Number KIND, class T>
void decode_part(const Format& format, const Part& part, Places<T> to) {
  const Piece& piece = part.piece;
  const Strided codes{piece.codes[part.row] + part.column * bits_of(KIND) / 8, piece.codes.step};
  Groups groups(format, part);
  const RowDecoder<KIND> decoder(format, part, groups, PER_CELL<T> == 2);
  const Index rows = part.rows, columns = part.columns, rows_per_scale = piece.rows_per_scale;
  // While a row is decoded, the one this far below it is prefetched.
  const auto ahead = [&](Index i) { return i + LANES < part.rows_left ? LANES : 0; };
  const Index first_scales = part.row / rows_per_scale;
  const Index scale_rows = ceil_div(part.row + rows, rows_per_scale) - first_scales;
  for (Index i = 0, done = 0; i < rows; ++done) {
    const Index lane = done & (LANES - 1), row = first_scales + done;
    if (KIND < FP16 && lane == 0) groups.read(row, scale_rows - done);
    for (const Index last = std::min(rows, (row + 1) * rows_per_scale - part.row); i < last; ++i) {
      decode_row(decoder, codes[i], lane, ahead(i) * codes.step, to.first + i * to.row_step, to.panel_step, columns);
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
  const Index step = room_step<T>(window.columns);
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

const char* Matrices::start_of(Index expert, Index row) const {
  const char* start = nullptr;
  for_parts(*this, {expert, row, 1, 0, 0}, [&](const Part& part, Index) { start = part.piece.codes[part.row]; });
  return start;
}
