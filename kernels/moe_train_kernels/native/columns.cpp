// Decodes rows of 4-bit codes straight into the columns of a panel, so that no fp32 is transposed.
#include <optional>

#include "groups.h"

namespace {

// Decodes `LANES` rows of 4-bit codes in a lean format, each into a column of a panel. It transposes
// the codes, which are an eighth of the weights' size.
class ColumnDecoder {
 public:
  static constexpr Index WORD = 8, RUN = WORD * LANES;  // codes in 32 bits, and in a vector

  static bool takes(const Part& part) {
    return part.rows == LANES && part.columns % WORD == 0 && part.piece.rows_per_scale == 1;
  }

  ColumnDecoder(const Format& format, const Part& part)
      : format_(format),
        codes_{part.piece.codes[part.row] + part.column / 2, part.piece.codes.step},
        columns_(part.columns),
        offset_(format.group ? part.column % format.group : 0),
        groups_(format, part) {
    groups_.read(part.row, LANES);
  }

  // Decodes the run of codes from `first` on.
  template <bool ROUNDS>
  INLINE void decode_run(const Codes<NIBBLE>& codes, Index first, float* panel) const {
    const Index count = std::min(RUN, columns_ - first), shift = group_shift(format_);
    const Index offset = offset_, is_high_first = format_.is_high_first;
    Vec words[LANES];
#pragma GCC unroll 16
    for (Index i = 0; i < LANES; ++i) {
      const char* from = codes_[i] + first / 2;
      words[i] = load_as<Vec>(from, count / 2);
      __builtin_prefetch(from + 64);
    }
    transpose(words);
    for (Index word = 0, k = first; word < count / WORD; ++word, k += WORD) {
      const Vec scales = load(groups_.scales[(offset + k) >> shift]);
      float* const to[2] = {panel + (k + is_high_first) * PANEL, panel + (k + 1 - is_high_first) * PANEL};
      codes.of_lanes((BitsVec)words[word], [&](int byte, int nibble, Vec levels) __attribute__((always_inline)) {
        const Vec weights = levels * scales;
        store(to[nibble] + 2 * byte * PANEL, ROUNDS ? as_bf16(weights) : weights);
      });
    }
  }

 private:
  const Format& format_;
  const Strided codes_;
  const Index columns_, offset_;
  Groups groups_;
};

// The halves take turns, so that a line of the panel is finished while it is in the first-level cache.
template <bool ROUNDS>
void decode_halves(const Format& format, const Part& left, const Part& right, float* panel) {
  const Codes<NIBBLE> codes(format);
  const ColumnDecoder halves[2] = {{format, left}, {format, right}};
  for (Index first = 0; first < left.columns; first += ColumnDecoder::RUN) {
    for (Index half = 0; half < 2; ++half) halves[half].decode_run<ROUNDS>(codes, first, panel + half * LANES);
  }
}

#if defined(WITH_WIDENING) && !defined(__AVX512F__)
#define WITH_TABLES

// The weights of all codes under all scales, if a scale is one byte and a weight is a bf16.
class WeightTable {
 public:
  alignas(64) std::uint8_t bytes[256][2][16];  // by scale, by the weight's low or high byte, by code

  // It keeps the last table if that is the same. A format is never freed, so its address names it.
  void fill(const Format& format, float global_scale) {
    if (&format == format_ && !std::memcmp(&global_scale, &global_scale_, sizeof(float))) return;
    format_ = &format;
    global_scale_ = global_scale;
    for (Index scale = 0; scale < 256; ++scale) {
      const float step = format.byte_scales[scale] / global_scale;
      std::uint32_t bits[16];
      for (Index code = 0; code < 16; code += LANES) {
        const Vec weights = load(format.levels + code) * step;
        store(reinterpret_cast<float*>(bits + code), format.rounding == BF16 ? as_bf16(weights) : weights);
      }
      for (Index code = 0; code < 16; ++code) {
        bytes[scale][0][code] = bits[code] >> 16;
        bytes[scale][1][code] = bits[code] >> 24;
      }
    }
  }

 private:
  const Format* format_ = nullptr;
  float global_scale_ = 0;
};

// Does the job of a `ColumnDecoder` with no arithmetic, by looking each weight up in such a table.
class TableDecoder {
 public:
  // For a part that a `ColumnDecoder` takes.
  static bool takes(const Format& format, const Part& part) {
    if (bits_of(format.scales) != 8 || part.columns % STEP) return false;
    const Strided& global_scales = part.piece.global_scales;
    for (Index i = 1; global_scales.first && i < LANES; ++i) {
      if (std::memcmp(global_scales[part.row + i], global_scales[part.row], sizeof(float))) return false;
    }
    if (format.rounding == BF16) return true;
    return format.scales == E8M0 && !global_scales.first && Codes<NIBBLE>(format).are_bf16();
  }

  TableDecoder(const Format& format, const Part& part, WeightTable& table)
      : table_(table),
        codes_{part.piece.codes[part.row], part.piece.codes.step},
        scales_{part.piece.scales[part.row], part.piece.scales.step},
        column_(part.column),
        shift_(group_shift(format)),
        is_high_first_(format.is_high_first) {
    const Strided& global_scales = part.piece.global_scales;
    table.fill(format, global_scales.first ? read_as<float>(global_scales[part.row]) : 1);
  }

  // Decodes the step of codes from `first` on. Register i has rows i and i + 4 in its halves.
  INLINE void decode_step(Index first, float* panel) const {
    const Index column = column_ + first;
    // In four steps, this fetches the next line of each of the eight rows.
    for (Index i : {0, 4}) __builtin_prefetch(codes_[(first / STEP & 3) + i] + column / 2 + 64);
    __m256i codes[2][4];
#pragma GCC unroll 4
    for (Index i = 0; i < 4; ++i) {
      const char *lower = codes_[i] + column / 2, *upper = codes_[i + 4] + column / 2;
      const BitsVec bytes = (BitsVec)halves(lower, upper);
      const __m256i even = (__m256i)(bytes & 0x0f0f0f0f), odd = (__m256i)(bytes >> 4 & 0x0f0f0f0f);
      codes[0][i] = _mm256_unpacklo_epi8(even, odd);
      codes[1][i] = _mm256_unpackhi_epi8(even, odd);
    }
    // The rows that the low and the high nibbles of the first byte go to.
    float* const to[2] = {panel + (first + is_high_first_) * PANEL, panel + (first + 1 - is_high_first_) * PANEL};
#pragma GCC unroll 2
    for (Index at = 0; at < STEP; at += 16) {
      const Index group = (column + at) >> shift_;
      __m256i pairs[2][4];
#pragma GCC unroll 4
      for (Index i = 0; i < 4; ++i) look_up(codes[at / 16][i], i, group, pairs[0][i], pairs[1][i]);
      store_transposed(pairs[0], to[0] + at * PANEL, to[1] + at * PANEL);
      store_transposed(pairs[1], to[0] + (at + 8) * PANEL, to[1] + (at + 8) * PANEL);
    }
  }

 private:
  static INLINE __m256i halves(const void* lower, const void* upper) {
    return _mm256_loadu2_m128i(static_cast<const __m128i*>(upper), static_cast<const __m128i*>(lower));
  }

  // Gives the bf16 weights of the first eight codes in each half, and those of the last eight.
  INLINE void look_up(__m256i codes, Index i, Index group, __m256i& first, __m256i& last) const {
    const auto& lower = table_.bytes[std::uint8_t(scales_[i][group])];
    const auto& upper = table_.bytes[std::uint8_t(scales_[i + 4][group])];
    const __m256i low = _mm256_shuffle_epi8(halves(lower[0], upper[0]), codes);
    const __m256i high = _mm256_shuffle_epi8(halves(lower[1], upper[1]), codes);
    first = _mm256_unpacklo_epi8(low, high);
    last = _mm256_unpackhi_epi8(low, high);
  }

  // Each half of `rows` has four pairs of weights. A pair goes to every second row of the panel.
  static INLINE void store_transposed(const __m256i (&rows)[4], float* low, float* high) {
    const __m256i near[2] = {_mm256_unpacklo_epi32(rows[0], rows[1]), _mm256_unpackhi_epi32(rows[0], rows[1])};
    const __m256i far[2] = {_mm256_unpacklo_epi32(rows[2], rows[3]), _mm256_unpackhi_epi32(rows[2], rows[3])};
#pragma GCC unroll 4
    for (Index pair = 0; pair < 4; ++pair) {
      const __m256i a = near[pair / 2], b = far[pair / 2];
      const BitsVec bits = (BitsVec)(pair % 2 ? _mm256_unpackhi_epi64(a, b) : _mm256_unpacklo_epi64(a, b));
      store(low + 2 * pair * PANEL, (Vec)(bits << 16));
      store(high + 2 * pair * PANEL, (Vec)(bits & 0xffff0000));
    }
  }

  const WeightTable& table_;
  const Strided codes_, scales_;
  const Index column_, shift_, is_high_first_;
};

void look_up_halves(const Format& format, const Part& left, const Part& right, float* panel) {
  static thread_local WeightTable tables[2];
  const TableDecoder halves[2] = {{format, left, tables[0]}, {format, right, tables[1]}};
  for (Index first = 0; first < left.columns; first += STEP) {
    for (Index half = 0; half < 2; ++half) halves[half].decode_step(first, panel + half * LANES);
  }
}
#endif

// The window's part, if it lies in one piece and a `ColumnDecoder` takes it.
std::optional<Part> column_part(const Matrices& m, Window window) {
  std::optional<Part> taken;
  for_parts(m, window, [&](const Part& part, Index) {
    if (ColumnDecoder::takes(part)) taken.emplace(part);
  });
  return taken;
}

}  // namespace

bool Matrices::decode_as_columns(Window left, Window right, float* panel) const {
  if (format->codes != NIBBLE || !is_lean(*format, *pieces)) return false;
  const std::optional<Part> left_part = column_part(*this, left), right_part = column_part(*this, right);
  if (!left_part || !right_part) return false;
#if defined(WITH_TABLES)
  if (TableDecoder::takes(*format, *left_part) && TableDecoder::takes(*format, *right_part)) {
    look_up_halves(*format, *left_part, *right_part, panel);
    return true;
  }
#endif
  if (format->rounding == BF16) decode_halves<true>(*format, *left_part, *right_part, panel);
  else decode_halves<false>(*format, *left_part, *right_part, panel);
  return true;
}
