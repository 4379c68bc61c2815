// Turns a stored row's codes into its weights, a step at a time, in registers.
#pragma once

#include "groups.h"

// What a step does besides multiplying by the scales.
enum Extras { NONE, BF16_ROUNDING, ANY };

template <Number KIND>
class RowDecoder {
 public:
  static constexpr Index BITS = bits_of(KIND);
  static constexpr bool IS_SCALED = KIND < FP16;

  // With `is_for_bf16`, the caller rounds the weights to bf16 itself.
  RowDecoder(const Format& format, const Part& part, const Groups& groups, bool is_for_bf16)
      : levels_at_(format),
        groups_(groups),
        columns_(part.columns),
        shift_(group_shift(format)),
        offset_(format.group ? part.column % format.group : 0),
        is_regular_(has_regular_groups(format)),
        has_zeros_(part.piece.zeros.first),
        reciprocal_(format.reciprocal),
        rounding_(format.rounding == BF16 && is_for_bf16 ? FP32 : format.rounding),
        extras_(!IS_SCALED ? NONE : !is_lean(format, part.piece) ? ANY : rounding_ == BF16 ? BF16_ROUNDING : NONE) {}

  Extras extras() const { return extras_; }

  // Runs a loop of steps. If they would branch on the levels' precision, each way gets a loop of its own.
  template <class Loop>
  INLINE void specialised(Loop loop) const {
#if defined(WITH_WIDENING) && !defined(__AVX512F__)
    if constexpr (KIND == NIBBLE) {
      if (levels_at_.are_bf16()) return loop();
    }
#endif
    loop();
  }

  // The step from the part's column `j` on, of a row that has that lane of the groups.
  template <Extras EXTRAS>
  INLINE void decode(const char* codes, Index lane, Index j, Step& weights) const {
    levels_at_(codes, weights);
    if (!IS_SCALED) return;
    if (EXTRAS == ANY && !is_regular_) scale_one_by_one(weights, lane, j);
#pragma GCC unroll 8
    for (Index at = 0; at < STEP; at += LANES) {
      Vec& w = weights[at / LANES];
      if (EXTRAS != ANY || is_regular_) {
        const Index g = (offset_ + j + at / NARROWEST_GROUP * NARROWEST_GROUP) >> shift_;
        if (EXTRAS == ANY && has_zeros_) w -= groups_.zeros[g][lane];
        w *= groups_.scales[g][lane];
      }
      if (EXTRAS == ANY) {
        w *= reciprocal_;
        w = rounding_ == BF16 ? as_bf16(w) : rounding_ == FP16 ? as_fp16(w) : w;
      }
      if (EXTRAS == BF16_ROUNDING) w = as_bf16(w);
    }
  }

 private:
  INLINE void scale_one_by_one(Step& weights, Index lane, Index j) const {
    float values[STEP];
    for (Index at = 0; at < STEP; at += LANES) store(values + at, weights[at / LANES]);
    groups_.apply(values, lane, offset_ + j, std::min(STEP, columns_ - j));
    for (Index at = 0; at < STEP; at += LANES) weights[at / LANES] = load(values + at);
  }

  const Codes<KIND> levels_at_;
  const Groups& groups_;
  const Index columns_, shift_, offset_;
  const bool is_regular_, has_zeros_;
  const float reciprocal_;
  const Number rounding_;
  const Extras extras_;
};
