// Decodes windows of stored matrices. It reads no byte outside a window's rows.
#include "codes.h"

namespace {

constexpr Index NARROWEST_GROUP = 16;  // for which a vector has one scale

// A window within one piece.
struct Part {
  const Piece& piece;
  Index row, rows, column, columns;
  Index following;  // rows after it that belong to the same expert and piece
};

// Calls `work(part, done)` for each part of a window, with the number of rows before it.
template <class Work>
void for_parts(const Matrices& m, Window window, Work work) {
  const Piece* piece = m.pieces + window.expert * m.pieces_per_expert;
  const Index base = m.pieces_per_expert ? 0 : window.expert * m.rows;
  for (Index row = window.row, done = 0; done < window.rows; ++piece) {
    const Index height = std::min(piece->rows, m.rows), rows = std::min(height - row, window.rows - done);
    if (rows > 0) {
      work(Part{*piece, base + row, rows, window.column, window.columns, height - row - rows}, done);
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

  INLINE void read(Index row) {
    const char* from = piece_.scales[row];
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
    for (Index g = 0; piece_.zeros.first && g < count; ++g) zeros[g] = std::int8_t(piece_.zeros[row][first + g]);
    scales[count] = zeros[count] = 0;
  }

 private:
  const Format& format_;
  const Piece& piece_;
};

// Rounds to a narrower type, in whose range x lies, given the smallest normal number of that type.
// Adding `shifter` times x's power of two leaves no room for the bits that must go.
INLINE Vec rounded(Vec x, float shifter, float smallest) {
  const IntVec power = (IntVec)x & 0x7f800000, least = (IntVec)splat(smallest);
  const Vec unit = (Vec)(power > least ? power : least);
  return (x + unit * shifter) - unit * shifter;
}

template <Number KIND, class T>
void decode(const Format& format, const Part& part, T* room, Index room_step) {
  constexpr Index BITS = bits_of(KIND), VECTORS = STEP / LANES;
  constexpr bool IS_SCALED = KIND < FP16;
  const Piece& piece = part.piece;
  const Codes<KIND> levels_at(format);
  Groups groups(format, part);
  const Index group = format.group, columns = part.columns;
  const bool is_regular = !group || (group >= NARROWEST_GROUP && !(group & (group - 1)));
  const int shift = group ? __builtin_ctzll(group) : 62;
  const Index offset = group ? part.column % group : 0;
  const bool has_zeros = piece.zeros.first;
  const float reciprocal = format.reciprocal, shifter = format.shifter, smallest = format.smallest;
  const bool divides = reciprocal != 1, rounds = shifter != 0;
  // The rows below are read next, at these columns.
  const Index ahead = std::min(part.rows, part.following) * piece.codes.step;

  Index scale_row = part.row / piece.rows_per_scale, shared = part.row % piece.rows_per_scale;
  for (Index i = 0; i < part.rows; ++i) {
    if (IS_SCALED && (!i || !shared)) groups.read(scale_row);
    if (++shared == piece.rows_per_scale) shared = 0, ++scale_row;
    const char* from = piece.codes[part.row + i] + part.column * BITS / 8;
    T* to = room + i * room_step;
    char last[STEP * BITS / 8];  // a copy of a step that is cut short

    for (Index j = 0; j < columns; j += STEP, from += STEP * BITS / 8) {
      if (__builtin_expect(j + STEP > columns, 0)) {
        std::memset(last, 0, sizeof last);
        from = static_cast<char*>(std::memcpy(last, from, (columns - j) * BITS / 8));
      }
      __builtin_prefetch(from + ahead);
      Step weights;
      levels_at(from, weights);
      const auto each = [&](auto change) __attribute__((always_inline)) {
#pragma GCC unroll 8
        for (Index v = 0; v < VECTORS; ++v) change(weights[v], j + v * LANES);
      };
      if (IS_SCALED && __builtin_expect(is_regular, 1)) {
        const auto group_of = [&](Index at) { return (offset + j + ((at - j) & -NARROWEST_GROUP)) >> shift; };
        if (has_zeros) each([&](Vec& w, Index at) { w -= groups.zeros[group_of(at)]; });
        each([&](Vec& w, Index at) { w *= groups.scales[group_of(at)]; });
      } else if (IS_SCALED) {
        float values[STEP];
        each([&](Vec& w, Index at) { store(values + at - j, w); });
        for (Index k = 0; k < std::min(STEP, columns - j); ++k) {
          const Index g = (offset + j + k) / group;
          values[k] = (has_zeros ? values[k] - groups.zeros[g] : values[k]) * groups.scales[g];
        }
        each([&](Vec& w, Index at) { w = load(values + at - j); });
      }
      if (IS_SCALED && divides) each([&](Vec& w, Index) { w *= reciprocal; });
      if (IS_SCALED && rounds) each([&](Vec& w, Index) { w = rounded(w, shifter, smallest); });
      each([&](Vec& w, Index at) { store(to + at, w); });
    }
  }
}

template <class T>
auto decoder_of(Number kind) {
  switch (kind) {
    case NIBBLE: return decode<NIBBLE, T>;
    case INT8: return decode<INT8, T>;
    case UINT8: return decode<UINT8, T>;
    case E4M3: return decode<E4M3, T>;
    case E5M2: return decode<E5M2, T>;
    case FP16: return decode<FP16, T>;
    default: return decode<PER_CELL<T> == 1 ? BF16 : FP32, T>;
  }
}

}  // namespace

template <class T>
void Matrices::read(Window window, T* room, const T** lines) const {
  const Index step = room_step<T>(window.columns);
  const bool is_in_place = format->codes == (PER_CELL<T> == 1 ? FP32 : BF16);
  for_parts(*this, window, [&](const Part& part, Index done) {
    if (!is_in_place) decoder_of<T>(format->codes)(*format, part, room + done * step, step);
    for (Index i = 0; i < part.rows; ++i) {
      const T* stored = reinterpret_cast<const T*>(part.piece.codes[part.row + i]) + part.column;
      lines[done + i] = is_in_place ? stored : room + (done + i) * step;
    }
  });
}

template void Matrices::read(Window, float*, const float**) const;
template void Matrices::read(Window, Bf16*, const Bf16**) const;

void Matrices::announce(Window window, Lookahead& later) const {
  for_parts(*this, window, [&](const Part& part, Index) {
    const Piece& piece = part.piece;
    const Index bits = bits_of(format->codes);
    later.add(piece.codes[part.row] + part.column * bits / 8, part.columns * bits / 8, piece.codes.step, part.rows);
    if (!piece.scales.first) return;
    const Groups groups(*format, part);
    const Index size = bits_of(format->scales) / 8, first = part.row / piece.rows_per_scale;
    const Index rows = ceil_div(part.row + part.rows, piece.rows_per_scale) - first;
    later.add(piece.scales[first] + groups.first * size, groups.count * size, piece.scales.step, rows);
  });
}
