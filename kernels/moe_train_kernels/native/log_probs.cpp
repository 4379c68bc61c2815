// Each row's log-probability of its target, with the metrics that trainers log beside it.
#include <cmath>
#include <utility>

#include "bfloat16.h"
#include "team.h"

namespace {

struct Scores {
  float log_prob, entropy, mean_logit, is_top1;
};

// If `differentiate`, the row becomes the gradient of the log-probability by the scaled logits.
template <class T>
Scores score_row(T* row, Index classes, Index target, float scale, bool differentiate, float* wide) {
  for (Index j = 0; j < classes; j += LANES) store(wide + j, load(row + j, classes - j) * scale, classes - j);
  const float top = highest(wide, classes), margin = wide[target] - top;
  const bool is_top1 = margin == 0 && highest(wide, target) < top;  // a tie goes to the first, as in argmax

  double total = 0, weighted = 0, plain = 0;  // of the exponentials, of those times the logits, of the logits
  for (Index start = 0; start < classes; start += 1024) {
    Vec totals{}, weighteds{}, plains{};
    for (Index j = start; j < std::min(classes, start + 1024); j += LANES) {
      const Vec below = load(wide + j, classes - j, top) - top;
      const Vec share = exp(load(wide + j, classes - j, -INFINITY) - top);
      store(wide + j, share, classes - j);
      totals += share;
      weighteds += share * below;
      plains += below;
    }
    total += sum_lanes(totals);
    weighted += sum_lanes(weighteds);
    plain += sum_lanes(plains);
  }
  if (differentiate) {
    const float factor = -1 / total, at_target = 1 - wide[target] / total;
    for (Index j = 0; j < classes; j += LANES) store(row + j, load(wide + j, classes - j) * factor, classes - j);
    store(row + target, splat(at_target), 1);
  }
  const double log_total = std::log(total);
  return {float(margin - log_total), float(log_total - weighted / total), float(top + plain / classes),
          float(is_top1)};
}

}  // namespace

extern "C" bool log_probs(Index threads, Index is_bf16, Index rows, Index classes, void* logits,
                          const Index* targets, float scale, Index differentiate, Scores* scores) {
  return over_runs(rows, threads, [&](Index first, Index last, Index) {
    static thread_local Scratch memory;
    float* wide = memory.take(classes);
    for (Index i = first; i < last; ++i) {
      const auto score = [&](auto* all) {
        return score_row(all + i * classes, classes, targets[i], scale, differentiate, wide);
      };
      scores[i] = is_bf16 ? score(static_cast<Bf16*>(logits)) : score(static_cast<float*>(logits));
    }
  });
}
