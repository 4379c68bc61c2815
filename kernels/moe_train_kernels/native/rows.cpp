// The loss, the norms and the sums of squares, each working on a row while it is in cache.
#include <cmath>
#include <utility>

#include "bfloat16.h"
#include "team.h"

// Replaces the logits by the loss's gradient, if `differentiate`. `wide` may be the row itself.
template <class T>
static float row_loss(T* row, Index classes, Index target, bool differentiate, float* wide) {
  if (target < 0) {
    std::fill(row, row + classes, T{});
    return 0;
  }
  if constexpr (PER_CELL<T> > 1) {
    for (Index j = 0; j < classes; j += LANES) store(wide + j, load(row + j, classes - j), classes - j);
  }
  const float top = highest(wide, classes), shortfall = top - wide[target];
  Vec sums{};
  double total = 0;
  for (Index j = 0; j < classes; j += LANES) {
    const Vec x = exp(load(wide + j, classes - j, -INFINITY) - top);
    store(wide + j, x, classes - j);
    sums += x;
    if (j % 1024 == 0) total += sum_lanes(std::exchange(sums, Vec{}));
  }
  total += sum_lanes(sums);
  if (differentiate) {
    const float scale = 1 / total, at_target = wide[target] * scale;
    for (Index j = 0; j < classes; j += LANES) store(row + j, load(wide + j, classes - j) * scale, classes - j);
    store(row + target, splat(at_target - 1), 1);
  }
  return shortfall + std::log(total);
}

// A negative target means that the row is not scored.
extern "C" bool cross_entropy(Index threads, Index is_bf16, Index rows, Index classes, Index stride,
                              void* logits, const Index* targets, float* losses, Index differentiate) {
  return over_runs(rows, threads, [&](Index first, Index last, Index) {
    static thread_local Scratch memory;
    for (Index i = first; i < last; ++i) {
      if (is_bf16) {
        Bf16* row = static_cast<Bf16*>(logits) + i * stride;
        losses[i] = row_loss(row, classes, targets[i], differentiate, memory.take(classes));
      } else {
        float* row = static_cast<float*>(logits) + i * stride;
        losses[i] = row_loss(row, classes, targets[i], differentiate, row);
      }
    }
  });
}

// Rotary positions: x cos + (-x2, x1) sin, for the halves x1 and x2 of a head. `sign` -1 undoes it.
static INLINE void rotate(const float* from, float* to, Index width, const float* cos,
                          const float* sin, float sign) {
  const Index half = width / 2;
  for (Index j = 0; j < half; j += LANES) {
    const Index count = half - j;
    const Vec x1 = load(from + j, count), x2 = load(from + half + j, count);
    const Vec c = load(cos + j, count), s = sign * load(sin + j, count);
    store(to + j, x1 * c - x2 * s, count);
    store(to + half + j, x2 * c + x1 * s, count);
  }
}

// With `cos` and `sin`, which have a row for each `heads` rows of x, it also rotates the result.
// y is bf16 if both x and the weight are, and is then not rotated. `scales` may be null.
extern "C" bool rms_norm(Index threads, Index rows, Index width, Index heads, void* x, Index is_x_bf16,
                         void* weight, Index is_weight_bf16, const float* cos, const float* sin,
                         float epsilon, void* y, float* scales) {
  const Numbers inputs{x, is_x_bf16}, weights{weight, is_weight_bf16}, outputs{y, is_x_bf16 && is_weight_bf16};
  return over_runs(rows, threads_for(rows * width, threads), [&](Index first, Index last, Index) {
    for (Index i = first; i < last; ++i) {
      const auto input = [&](Index j) { return inputs.load(i * width + j, width - j); };
      Vec squares{};
      for (Index j = 0; j < width; j += LANES) squares += input(j) * input(j);
      const float scale = 1 / std::sqrt(sum_lanes(squares) / width + epsilon);
      if (scales) scales[i] = scale;
      for (Index j = 0; j < width; j += LANES) {
        const Vec normed = outputs.is_bf16 ? as_bf16(input(j) * scale) : input(j) * scale;  // as transformers rounds
        outputs.store(i * width + j, normed * weights.load(j, width - j), width - j);
      }
      if (!cos) continue;
      float* out = static_cast<float*>(y) + i * width;
      rotate(out, out, width, cos + i / heads * width, sin + i / heads * width, 1);
    }
  });
}

// The rotation of `rms_norm` alone.
extern "C" bool rotate_heads(Index threads, Index rows, Index width, Index heads, const float* x,
                             const float* cos, const float* sin, float* y) {
  return over_runs(rows, threads_for(rows * width, threads), [&](Index first, Index last, Index) {
    for (Index i = first; i < last; ++i) {
      rotate(x + i * width, y + i * width, width, cos + i / heads * width, sin + i / heads * width, 1);
    }
  });
}

// `grad_weight` is zeroed, with a row for each `block` rows of x. The caller adds those up.
extern "C" bool rms_norm_backward(Index threads, Index rows, Index width, Index heads,
                                  const float* x, const float* weight, const float* cos,
                                  const float* sin, const float* scales, const float* grad_y,
                                  Index block, float* grad_x, float* grad_weight) {
  return over_runs(ceil_div(rows, block), threads, [&](Index first, Index last, Index) {
    for (Index i = first * block; i < std::min(rows, last * block); ++i) {
      const float *in = x + i * width, *grad = grad_y + i * width;
      float *out = grad_x + i * width, *sums = grad_weight + i / block * width;
      if (cos) {
        rotate(grad, out, width, cos + i / heads * width, sin + i / heads * width, -1);
        grad = out;
      }
      Vec along{};
      for (Index j = 0; j < width; j += LANES) {
        const Index count = width - j;
        const Vec g = load(grad + j, count), normed = load(in + j, count) * scales[i];
        const Vec weighted = g * load(weight + j, count);
        add_to(sums + j, g * normed, count);
        along += weighted * normed;
        store(out + j, weighted, count);
      }
      const float pull = sum_lanes(along) / width * scales[i];
      for (Index j = 0; j < width; j += LANES) {
        const Index count = width - j;
        store(out + j, (load(out + j, count) - load(in + j, count) * pull) * scales[i], count);
      }
    }
  });
}

// Each row's sum of squares, in double precision between blocks. `sums` is [rows, threads].
extern "C" bool square_sums(Index threads, Index rows, Index width, const float* x, double* sums) {
  return over_runs(width, threads, [&](Index first, Index last, Index part) {
    for (Index i = 0; i < rows; ++i) {
      double sum = 0;
      for (Index j = first; j < last; j += 256) {
        sum += dot(x + i * width + j, x + i * width + j, std::min<Index>(256, last - j));
      }
      sums[i * threads + part] = sum;
    }
  });
}
