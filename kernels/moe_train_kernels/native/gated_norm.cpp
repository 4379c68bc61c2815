// An RMS norm whose result is multiplied by the SiLU, or the sigmoid, of a gate of the same shape.
#include "bfloat16.h"
#include "team.h"

namespace {

struct GatedNorm {
  Index width, is_silu;
  Numbers x, gates;
  const float* weight;
  float epsilon;

  INLINE Vec input(Index row, Index j) const { return x.load(row * width + j, width - j); }
  INLINE Vec gate(Index row, Index j) const { return gates.load(row * width + j, width - j); }

  INLINE float scale(Index row) const {
    Vec squares{};
    for (Index j = 0; j < width; j += LANES) squares += input(row, j) * input(row, j);
    return 1 / std::sqrt(sum_lanes(squares, Vec{}, Vec{}, Vec{})[0] / width + epsilon);
  }

  INLINE void forward(Index row, const Numbers& y) const {
    const float factor = scale(row);
    for (Index j = 0; j < width; j += LANES) {
      const Vec z = gate(row, j), opened = is_silu ? z * sigmoid(z) : sigmoid(z);
      y.store(row * width + j, input(row, j) * factor * load(weight + j, width - j) * opened, width - j);
    }
  }

  // `grad_normed` is room for one row.
  INLINE void backward(Index row, const Numbers& grad_y, const Numbers& grad_x, const Numbers& grad_gates,
                       float* grad_weight, float* grad_normed) const {
    const float factor = scale(row);
    Vec along{};
    for (Index j = 0; j < width; j += LANES) {
      const Index at = row * width + j, count = width - j;
      const Vec z = gate(row, j), share = sigmoid(z), opened = is_silu ? z * share : share;
      const Vec slope = is_silu ? share + opened * (1 - share) : share * (1 - share);
      const Vec grad = grad_y.load(at, count), normed = input(row, j) * factor;
      const Vec weighted = grad * load(weight + j, count);
      grad_gates.store(at, weighted * normed * slope, count);
      add_to(grad_weight + j, grad * normed * opened, count);
      store(grad_normed + j, weighted * opened);
      along += weighted * opened * normed;
    }
    const float pull = sum_lanes(along, Vec{}, Vec{}, Vec{})[0] / width * factor;
    for (Index j = 0; j < width; j += LANES) {
      grad_x.store(row * width + j, (load(grad_normed + j) - input(row, j) * pull) * factor, width - j);
    }
  }
};

}  // namespace

extern "C" bool gated_norm(Index threads, Index rows, Index width, Index is_silu, Index is_bf16, float epsilon,
                           void* x, void* gates, const float* weight, void* y) {
  const GatedNorm norm{width, is_silu, {x, is_bf16}, {gates, is_bf16}, weight, epsilon};
  return over_runs(rows, threads_for(rows * width, threads), [&](Index first, Index last, Index) {
    for (Index i = first; i < last; ++i) norm.forward(i, {y, is_bf16});
  });
}

// `grad_weight` is zeroed, with a row for each `block` rows of x. The caller adds those up.
extern "C" bool gated_norm_backward(Index threads, Index rows, Index width, Index is_silu, Index is_bf16,
                                    float epsilon, void* x, void* gates, const float* weight, Index block,
                                    void* grad_y, void* grad_x, void* grad_gates, float* grad_weight) {
  const GatedNorm norm{width, is_silu, {x, is_bf16}, {gates, is_bf16}, weight, epsilon};
  return over_runs(ceil_div(rows, block), threads, [&](Index first, Index last, Index) {
    static thread_local Scratch memory;
    float* grad_normed = memory.take(round_up(width, LANES));
    for (Index i = first * block; i < std::min(rows, last * block); ++i) {
      norm.backward(i, {grad_y, is_bf16}, {grad_x, is_bf16}, {grad_gates, is_bf16},
                    grad_weight + i / block * width, grad_normed);
    }
  });
}
