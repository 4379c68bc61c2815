// The loss, the norms and the sums of squares, each working on a row while it is in cache.
#include <cmath>
#include <utility>

#include "bfloat16.h"
#include "team.h"

// Replaces the logits by the loss's gradient, if `differentiate`, and meanwhile fetches the `next`
// row. `wide` may be the row itself.
template <class T>
static float row_loss(T* row, Index classes, Index target, bool differentiate, float* wide, const T* next) {
  if (target < 0) {
    std::fill(row, row + classes, T{});
    return 0;
  }
  const float top = highest(row, classes), shortfall = top - load(row + target, 1)[0];
  Vec sums{};
  double total = 0;
  for (Index j = 0; j < classes; j += LANES) {
    __builtin_prefetch(next + j, 0, 2);
    const Vec x = exp(load(row + j, classes - j, -INFINITY) - top);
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
        losses[i] = row_loss(row, classes, targets[i], differentiate, memory.take(classes), row + stride);
      } else {
        float* row = static_cast<float*>(logits) + i * stride;
        losses[i] = row_loss(row, classes, targets[i], differentiate, row, row + stride);
      }
    }
  });
}

constexpr Index AHEAD = 1024;  // numbers, by which a pass over rows prefetches

// Rotary positions: x cos + (-x2, x1) sin, for the halves x1 and x2 of a head.
struct Rotation {
  const float *cos, *sin;  // with a row for each `heads` rows of x; or null, for no rotation
  Index width, heads;

  // Calls `write(j, vector, count)` on row i, which `read(j, count)` gives. `sign` -1 undoes it.
  template <class Read, class Write>
  INLINE void apply(Index i, float sign, Read read, Write write) const {
    if (!cos) {
      for (Index j = 0; j < width; j += LANES) write(j, read(j, width - j), width - j);
      return;
    }
    const Index half = width / 2, first = i / heads * width;
    for (Index j = 0; j < half; j += LANES) {
      const Index count = half - j;
      const Vec x1 = read(j, count), x2 = read(half + j, count);
      const Vec c = load(cos + first + j, count), s = sign * load(sin + first + j, count);
      write(j, x1 * c - x2 * s, count);
      write(half + j, x2 * c + x1 * s, count);
    }
  }
};

// With `cos` and `sin` it also rotates the result. `scales` may be null.
extern "C" bool rms_norm(Index threads, Index rows, Index width, Index heads, void* x, Index is_x_bf16,
                         void* weight, Index is_weight_bf16, const float* cos, const float* sin,
                         float epsilon, void* y, Index is_y_bf16, float* scales) {
  return over_runs(rows, threads_for(rows * width, threads), [=](Index first, Index last, Index) {
    const Numbers inputs{x, is_x_bf16}, weights{weight, is_weight_bf16}, outputs{y, is_y_bf16};
    const Rotation rotation{cos, sin, width, heads};
    const bool rounds = is_x_bf16 && is_weight_bf16;  // before the weight, as transformers does
    for (Index i = first; i < last; ++i) {
      inputs.prefetch(i * width + AHEAD, width);
      outputs.prefetch(i * width + AHEAD, width);
      Vec squares{};
      for (Index j = 0; j < width; j += LANES) {
        const Vec input = inputs.load(i * width + j, width - j);
        squares += input * input;
      }
      const float scale = 1 / std::sqrt(sum_lanes(squares) / width + epsilon);
      if (scales) scales[i] = scale;
      rotation.apply(i, 1, [&](Index j, Index count) __attribute__((always_inline)) {
        const Vec normed = inputs.load(i * width + j, count) * scale;
        return (rounds ? as_bf16(normed) : normed) * weights.load(j, count);
      }, [&](Index j, Vec v, Index count) __attribute__((always_inline)) { outputs.store(i * width + j, v, count); });
    }
  });
}

// The rotation of `rms_norm` alone.
extern "C" bool rotate_heads(Index threads, Index rows, Index width, Index heads, const float* x,
                             const float* cos, const float* sin, float* y) {
  const Rotation rotation{cos, sin, width, heads};
  return over_runs(rows, threads_for(rows * width, threads), [&](Index first, Index last, Index) {
    for (Index i = first; i < last; ++i) {
      rotation.apply(i, 1, [&](Index j, Index count) { return load(x + i * width + j, count); },
                     [&](Index j, Vec v, Index count) { store(y + i * width + j, v, count); });
    }
  });
}

// `grad_x` is of the type of x. `grad_weight` is zeroed, with a row for each `block` rows of x, which
// the caller adds up.
extern "C" bool rms_norm_backward(Index threads, Index rows, Index width, Index heads, void* x, Index is_x_bf16,
                                  void* weight, Index is_weight_bf16, const float* cos, const float* sin,
                                  const float* scales, void* grad_y, Index is_y_bf16, Index block,
                                  void* grad_x, float* grad_weight) {
  return over_runs(ceil_div(rows, block), threads, [=](Index first, Index last, Index) {
    const Numbers inputs{x, is_x_bf16}, weights{weight, is_weight_bf16};
    const Numbers upstream{grad_y, is_y_bf16}, outputs{grad_x, is_x_bf16};
    const Rotation rotation{cos, sin, width, heads};
    static thread_local Scratch memory;
    float* const grad_normed = memory.take(width);
    for (Index i = first * block; i < std::min(rows, last * block); ++i) {
      float* const sums = grad_weight + i / block * width;
      const float scale = scales[i];
      inputs.prefetch(i * width + AHEAD, width);
      upstream.prefetch(i * width + AHEAD, width);
      outputs.prefetch(i * width + AHEAD, width);
      Vec along{};
      const auto read = [&](Index j, Index count) __attribute__((always_inline)) {
        return upstream.load(i * width + j, count);
      };
      rotation.apply(i, -1, read, [&](Index j, Vec grad, Index count) __attribute__((always_inline)) {
        const Vec normed = inputs.load(i * width + j, count) * scale, weighted = grad * weights.load(j, count);
        add_to(sums + j, grad * normed, count);
        along += weighted * normed;
        store(grad_normed + j, weighted, count);
      });
      const float pull = sum_lanes(along) / width * scale;
      for (Index j = 0; j < width; j += LANES) {
        const Index count = width - j;
        const Vec input = inputs.load(i * width + j, count);
        outputs.store(i * width + j, (load(grad_normed + j, count) - input * pull) * scale, count);
      }
    }
  });
}

struct Span {
  Numbers numbers;
  Index rows, width;
};

template <class T>
static double square_sum(const T* numbers, Index count) {
  double sum = 0;
  for (Index j = 0; j < count; j += 256) {
    prefetch(numbers + j + AHEAD, 256);
    sum += dot(numbers + j, numbers + j, std::min<Index>(256, count - j));
  }
  return sum;
}

// The sum of squares of each row of each span, in double precision between blocks. `sums` is
// [all rows, threads].
extern "C" bool square_sums(Index threads, Index count, const Span* spans, double* sums) {
  return in_parallel(threads, [&](Index part) {
    double* next = sums + part;
    for (const Span* span = spans; span < spans + count; ++span) {
      const Index first = span->width * part / threads, last = span->width * (part + 1) / threads;
      for (Index i = 0; i < span->rows; ++i, next += threads) {
        const Index at = i * span->width + first;
        *next = span->numbers.is_bf16 ? square_sum(static_cast<Bf16*>(span->numbers.first) + at, last - first)
                                      : square_sum(static_cast<float*>(span->numbers.first) + at, last - first);
      }
    }
  });
}
