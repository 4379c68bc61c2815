// How the expert op shares out its work among threads.
//
// Each thread takes an equal run of the sorted slots, so it has whole experts but for the one at
// each end of its run. It sums its outputs by token in rows of its own, and the threads' rows are
// added at the end in a fixed order. So no two threads write to one place, and results repeat.
#pragma once

#include <utility>

#include "team.h"

struct Routing {
  Index threads, tokens, slots, width, experts;
  const float* weights;
  const Index *order, *bounds;

  Index token(Index slot) const { return order[slot] / slots; }

  // The expert that a thread takes after the slots up to `last`, or -1 if its run ends there.
  Index next_expert(Index thread, Index last) const {
    if (last == cut(thread + 1)) return -1;
    return std::upper_bound(bounds, bounds + experts, last) - bounds - 1;
  }

  // Where a thread's run starts. A cut that is close to an expert's edge moves to it.
  Index cut(Index thread) const {
    const Index total = bounds[experts] - bounds[0], even = bounds[0] + total * thread / threads;
    const Index* above = std::lower_bound(bounds, bounds + experts, even);
    const Index below = above == bounds ? even : above[-1];
    const Index edge = *above - even < even - below ? *above : below;
    return std::abs(edge - even) * 50 * threads <= total ? edge : even;
  }

  // Calls `work(expert, first, last)` for each expert's slots in a thread's run.
  template <class Work>
  void for_experts(Index thread, Work work) const {
    const Index start = cut(thread), stop = cut(thread + 1);
    for (Index expert = 0; expert < experts; ++expert) {
      const Index first = std::max(start, bounds[expert]);
      const Index last = std::min(stop, bounds[expert + 1]);
      if (first < last) work(expert, first, last);
    }
  }
};

// Each thread's sums by token. The first thread adds to the result itself.
class TokenSums {
 public:
  TokenSums(const Routing& p, float* result) : p_(p), result_(result) {
    static thread_local Scratch memory;
    rows_.assign(p.threads * p.tokens, nullptr);
    Index most = 0;
    for (Index thread = 1; thread < p.threads; ++thread) {
      most = std::max(most, std::min(p.tokens, p.cut(thread + 1) - p.cut(thread)));
    }
    stride_ = most * p.width;
    memory_ = memory.take((p.threads - 1) * stride_);
  }

  // A row for each token that the thread will meet, by token.
  float* const* begin(Index thread) {
    float** rows = rows_.data() + thread * p_.tokens;
    if (thread == 0) {
      for (Index token = 0; token < p_.tokens; ++token) rows[token] = result_ + token * p_.width;
      return rows;
    }
    float *start = memory_ + (thread - 1) * stride_, *next = start;
    for (Index slot = p_.cut(thread), stop = p_.cut(thread + 1); slot < stop; ++slot) {
      if (float*& row = rows[p_.token(slot)]; !row) row = std::exchange(next, next + p_.width);
    }
    std::memset(start, 0, 4 * (next - start));
    return rows;
  }

  bool finish() const {
    return over_runs(p_.tokens, p_.threads, [&](Index first, Index last, Index) {
      const Index width = p_.width;
      for (Index token = first; token < last; ++token) {
        float* total = result_ + token * width;
        for (Index thread = 1; thread < p_.threads; ++thread) {
          const float* row = rows_[thread * p_.tokens + token];
          for (Index j = 0; row && j < width; ++j) total[j] += row[j];
        }
      }
    });
  }

 private:
  const Routing& p_;
  float *result_, *memory_;
  Index stride_;
  std::vector<float*> rows_;
};
