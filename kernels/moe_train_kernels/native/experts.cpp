// The expert op for fp32 on a CPU. Shapes are those of experts.py.
//
// Each thread takes an equal run of the sorted slots, so it has whole experts but for the one at
// each end of its run. It sums its outputs by token in rows of its own, and the threads' rows are
// added at the end in a fixed order. So no two threads write to one place, and results repeat.
#include <array>
#include <utility>

#include "product.h"
#include "team.h"

namespace {

constexpr Index CHUNK = 384;  // slots of one expert whose intermediate values stay in cache

struct Problem {
  Index tokens, slots, width, inner, experts, threads;
  const float *hidden, *weights, *gate_up, *down;
  const Index *order, *bounds;

  Index token(Index slot) const { return order[slot] / slots; }

  // The next expert's matrix in a stack of matrices of this size.
  Lookahead after(Index expert, const float* stack, Index size) const {
    return {stack + (expert + 1) * size, stack + std::min(experts, expert + 2) * size};
  }

  // Where a thread's run starts. A cut that is close to an expert's edge moves to it.
  Index cut(Index thread) const {
    const Index total = bounds[experts], even = total * thread / threads;
    const Index* above = std::lower_bound(bounds, bounds + experts, even);
    const Index below = above == bounds ? 0 : above[-1];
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

// Calls `work(first, count)` on chunks of nearly equal size.
template <class Work>
void for_chunks(Index first, Index last, Work work) {
  const Index size = ceil_div(ceil_div(last - first, ceil_div(last - first, CHUNK)), TILE_ROWS);
  for (; first < last; first += size * TILE_ROWS) {
    work(first, std::min(size * TILE_ROWS, last - first));
  }
}

// Each thread's sums by token. The first thread's are the result itself.
class TokenSums {
 public:
  TokenSums(const Problem& p, float* result) : p_(p), result_(result) {
    static thread_local Scratch memory;
    rows_.assign(p.threads * p.tokens, nullptr);
    Index most = 0;
    for (Index thread = 1; thread < p.threads; ++thread) {
      most = std::max(most, std::min(p.tokens, p.cut(thread + 1) - p.cut(thread)));
    }
    stride_ = most * p.width;
    memory_ = memory.take((p.threads - 1) * stride_);
  }

  // Zeroes a row for each token that the thread will meet, and returns them by token.
  float* const* begin(Index thread) {
    float** rows = rows_.data() + thread * p_.tokens;
    if (thread == 0) {
      std::memset(result_, 0, 4 * p_.tokens * p_.width);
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
      for (Index token = first; token < last; ++token) {
        for (Index thread = 1; thread < p_.threads; ++thread) {
          const float* row = rows_[thread * p_.tokens + token];
          for (Index j = 0; row && j < p_.width; ++j) result_[token * p_.width + j] += row[j];
        }
      }
    });
  }

 private:
  const Problem& p_;
  float *result_, *memory_;
  Index stride_;
  std::vector<float*> rows_;
};

void forward_run(const Problem& p, Index thread, float* const* sums, float* projected) {
  static thread_local Scratch first_memory, second_memory, activation_memory;
  const Index d = p.width, n = p.inner, paired = ceil_div(n, LANES) * PANEL, stride = paired / 2 + 16;
  float* w1 = first_memory.take(packed_size(d, paired));
  float* w2 = second_memory.take(packed_size(n, d));
  float* activation = activation_memory.take((CHUNK + TILE_ROWS) * stride);

  p.for_experts(thread, [&](Index expert, Index first, Index last) {
    // A panel holds a vector of gate columns and the same up columns, so a tile has both.
    pack_columns(w1, d, paired, [&](Index j) -> const float* {
      const Index column = j / PANEL * LANES + j % LANES, half = j % PANEL / LANES;
      return column < n ? p.gate_up + ((2 * expert + half) * n + column) * d : nullptr;
    });
    pack_columns(w2, n, d, [&](Index j) { return p.down + (expert * d + j) * n; });
    Lookahead next_w1 = p.after(expert, p.gate_up, 2 * n * d);
    Lookahead next_w2 = p.after(expert, p.down, n * d);

    for_chunks(first, last, [&](Index start, Index count) {
      const float* inputs[CHUNK + TILE_ROWS];
      float *outputs[CHUNK + TILE_ROWS], scales[CHUNK + TILE_ROWS];
      for (Index i = 0; i < count; ++i) {
        inputs[i] = p.hidden + p.token(start + i) * d;
        outputs[i] = sums[p.token(start + i)];
        scales[i] = p.weights[p.order[start + i]];
      }
      const auto kept = [&](Index i, Index j) { return projected + (start + i) * 2 * n + j / 2; };
      product(count, d, paired, [&](Index i) { return inputs[i]; }, w1, kept,
              [&](Index i, Index j, Vec gate, Vec up) __attribute__((always_inline)) {
        store(kept(i, j), gate, n - j / 2);
        store(kept(i, j) + n, up, n - j / 2);
        store(activation + i * stride + j / 2, gate * sigmoid(gate) * up * scales[i]);
      }, &next_w1);
      product_into(count, n, d, [&](Index i) { return activation + i * stride; }, w2,
                   [&](Index i) { return outputs[i]; }, true, &next_w2);
    });
  });
}

// For one slot. `grad` holds G, and gets dH. Returns the gradient of the routing weight.
INLINE float swiglu_backward(Index n, float scale, const float* h, float* grad, float* activation) {
  Vec dot{};
  for (Index j = 0; j < n; j += LANES) {
    const Index count = n - j;
    const Vec gate = load(h + j, count), up = load(h + n + j, count), g = load(grad + j, count);
    const Vec open = sigmoid(gate), gated = gate * open;
    dot += g * gated * up;
    store(activation + j, scale * gated * up, count);
    store(grad + j, scale * g * up * (open + gated * (1.0f - open)), count);
    store(grad + n + j, scale * g * gated, count);
  }
  return sum_lanes(dot);
}

enum Mode : Index { SKIP, WRITE, ADD };  // as in destinations.py

struct Gradients {
  const float *output, *projected;
  float *weights, *gate_up, *down;
  const Index* modes;

  Index mode(Index expert) const { return modes ? modes[expert] : SKIP; }
};

// A thread that starts inside an expert keeps that expert's weight gradients apart, in `partial`.
void backward_run(const Problem& p, Index thread, float* const* sums, const Gradients& grad,
                  float* partial) {
  static thread_local Scratch first_memory, second_memory, grad_memory, activation_memory;
  const Index d = p.width, n = p.inner, stride = 2 * n + 16;
  float* w1 = first_memory.take(packed_size(2 * n, d));
  float* w2 = second_memory.take(packed_size(d, n));
  float* grad_h = grad_memory.take((CHUNK + TILE_ROWS) * stride);
  float* activation = activation_memory.take((CHUNK + TILE_ROWS) * n);
  const auto grad_h_row = [&](Index i) { return grad_h + i * stride; };

  p.for_experts(thread, [&](Index expert, Index first, Index last) {
    const bool own = first == p.bounds[expert];
    pack_rows(w1, 2 * n, d, [&](Index k) { return p.gate_up + (expert * 2 * n + k) * d; });
    pack_rows(w2, d, n, [&](Index k) { return p.down + (expert * d + k) * n; });
    Lookahead next_w1 = p.after(expert, p.gate_up, 2 * n * d);

    for_chunks(first, last, [&](Index start, Index count) {
      Index tokens[CHUNK + TILE_ROWS];
      for (Index i = 0; i < count; ++i) tokens[i] = p.token(start + i);
      const auto grad_output = [&](Index i) { return grad.output + tokens[i] * d; };
      const auto input = [&](Index i) { return p.hidden + tokens[i] * d; };

      Lookahead kept{grad.projected + start * 2 * n, grad.projected + (start + count) * 2 * n};
      product_into(count, d, n, grad_output, w2, grad_h_row, false, &kept);
      for (Index i = 0; i < count; ++i) {
        const Index slot = p.order[start + i];
        const float* h = grad.projected + (start + i) * 2 * n;
        grad.weights[slot] = swiglu_backward(n, p.weights[slot], h, grad_h_row(i), activation + i * n);
      }
      if (grad.mode(expert) != SKIP) {
        const bool add = start > first || (own && grad.mode(expert) == ADD);
        outer_products(own ? grad.down + expert * n * d : partial + 2 * n * d, d, n, count,
                       grad_output, [&](Index i) { return activation + i * n; }, add);
        outer_products(own ? grad.gate_up + expert * 2 * n * d : partial, 2 * n, d, count,
                       grad_h_row, input, add);
      }
      product_into(count, 2 * n, d, grad_h_row, w1, [&](Index i) { return sums[tokens[i]]; }, true,
                   &next_w1);
    });
  });
}

// Zeroes the idle experts' weight gradients, and adds in the split experts' other parts.
bool finish_weight_gradients(const Problem& p, const Gradients& grad, const float* partials) {
  const Index size = p.inner * p.width;
  return over_runs(size, p.threads, [&](Index first, Index last, Index) {
    const auto parts = [&](Index expert) {
      float* gate = grad.gate_up + 2 * expert * size;
      return std::array{gate, gate + size, grad.down + expert * size};
    };
    for (Index expert = 0; expert < p.experts; ++expert) {
      if (p.bounds[expert] < p.bounds[expert + 1] || grad.mode(expert) != WRITE) continue;
      for (float* part : parts(expert)) std::fill(part + first, part + last, 0.0f);
    }
    for (Index thread = 1; thread < p.threads; ++thread) {
      p.for_experts(thread, [&](Index expert, Index start, Index) {
        if (start == p.bounds[expert] || grad.mode(expert) == SKIP) return;
        const float* from = partials + (thread - 1) * 3 * size;
        for (float* part : parts(expert)) {
          for (Index j = first; j < last; ++j) part[j] += from[j];
          from += size;
        }
      });
    }
  });
}

}  // namespace

#define PROBLEM_ARGUMENTS                                                                  \
  Index threads, Index tokens, Index slots, Index width, Index inner, Index experts,       \
      const float *hidden, const float *weights, const float *gate_up, const float *down,  \
      const Index *order, const Index *bounds
#define PROBLEM \
  {tokens, slots, width, inner, experts, threads, hidden, weights, gate_up, down, order, bounds}

extern "C" bool experts_forward(PROBLEM_ARGUMENTS, float* output, float* projected) try {
  const Problem p PROBLEM;
  TokenSums sums(p, output);
  const auto run = [&](Index thread) { forward_run(p, thread, sums.begin(thread), projected); };
  return in_parallel(threads, run) && sums.finish();
} catch (const std::bad_alloc&) {
  return false;
}

extern "C" bool experts_backward(PROBLEM_ARGUMENTS, const float* projected, const float* grad_output,
                                 float* grad_hidden, float* grad_weights, float* grad_gate_up,
                                 float* grad_down, const Index* modes) try {
  static thread_local Scratch partial_memory;
  const Problem p PROBLEM;
  const Gradients grad{grad_output, projected, grad_weights, grad_gate_up, grad_down, modes};
  const Index expert_size = 3 * inner * width;
  float* partials = partial_memory.take((threads - 1) * expert_size);
  TokenSums sums(p, grad_hidden);
  const auto run = [&](Index thread) {
    float* partial = partials + std::max<Index>(thread - 1, 0) * expert_size;
    backward_run(p, thread, sums.begin(thread), grad, partial);
  };
  return in_parallel(threads, run) && sums.finish() && finish_weight_gradients(p, grad, partials);
} catch (const std::bad_alloc&) {
  return false;
}
