// The expert op for fp32 and bf16 on a CPU. Shapes are those of experts.py.
#include <array>
#include <numeric>

#include "projection.h"
#include "runs.h"
#include "variants.h"

namespace {

template <class T>
struct Problem : Routing {
  const T* hidden;
  Stack<T> gate_up, down;
  Variant variant;
};

thread_local Scratch memory[8];

// H, and the scaled activation. Plain SwiGLU is applied before a tile leaves the registers.
template <class T>
void project_paired(const Problem<T>& p, Projection<T>& w1, Index count, const Rows<T>& inputs,
                    const float* scales, T* h, const Rows<T>& activation, const Lookahead& then) {
  const Index n = p.down.in;
  const auto kept = [&](Index i, Index j) { return h + i * 2 * n + j / 2; };
  w1.multiply(count, inputs, kept, [&](Index i, Index j, Vec gate, Vec up) __attribute__((always_inline)) {
    store(kept(i, j), gate, n - j / 2);
    store(kept(i, j) + n, up, n - j / 2);
    store(activation.own(i) + j / 2, gate * sigmoid(gate) * up * scales[i], n - j / 2);
  }, then);
}

// The same for any variant, a row at a time once the chunk is multiplied.
template <class T>
void project(const Problem<T>& p, Projection<T>& w1, Index expert, Index count, const Rows<T>& inputs,
             const float* scales, T* h, const Rows<T>& activation, const Lookahead& then) {
  const Stack<T> m = p.gate_up[expert];
  const auto kept = [&](Index i) { return h + i * m.out; };
  for (Index i = 0; m.bias && i < count; ++i) std::copy_n(m.bias, m.out, kept(i));
  w1.multiply_into(count, inputs, kept, m.bias != nullptr, then);
  for (Index i = 0; i < count; ++i) activate(p.variant, p.down.in, scales[i], kept(i), activation.own(i));
}

// One type for all callers, so that the matmul is compiled once.
auto rows_at(float* const* rows) {
  return [=](Index i) { return rows[i]; };
}

template <class T>
void forward_run(const Problem<T>& p, Index thread, float* const* sums, T* projected) {
  const Index d = p.width, n = p.down.in;
  Rows<T> inputs(d, p.gate_up.rank, memory[0]), activation(n, p.down.rank, memory[1]);
  const bool is_paired = p.variant.is_plain() && !p.gate_up.weights.is_transposed;
  Projection<T> w1(p.gate_up, is_paired ? PAIRED : FORWARD, memory[2]), w2(p.down, FORWARD, memory[3]);
  // If H is not wanted, each chunk's takes the place of the last.
  const Index passing_rows = projected ? 0 : std::min(CHUNK, p.cut(thread + 1) - p.cut(thread));
  T* passing = reinterpret_cast<T*>(memory[4].take(ceil_div(passing_rows * p.gate_up.out, PER_CELL<T>)));

  p.for_experts(thread, [&](Index expert, Index first, Index last) {
    w1.begin(expert, last - first);
    w2.begin(expert, last - first);
    for_chunks<T>(first, last, [&](Index start, Index count) {
      float *outputs[CHUNK], scales[CHUNK];
      for (Index i = 0; i < count; ++i) {
        outputs[i] = sums[p.token(start + i)];
        scales[i] = p.weights[p.order[start + i]];
      }
      inputs.gather(count, [&](Index i) { return p.hidden + p.token(start + i) * d; });
      T* h = projected ? projected + start * p.gate_up.out : passing;
      if (is_paired) project_paired(p, w1, count, inputs, scales, h, activation, w2.source(expert));
      else project(p, w1, expert, count, inputs, scales, h, activation, w2.source(expert));
      w2.multiply_into(count, activation, rows_at(outputs), true, w1.source(p.next_expert(thread, last)));
    });
  });
}

enum Mode : Index { SKIP, WRITE, ADD };  // as in destinations.py

struct Gradients {
  float *weights, *gate_up, *down;
  const Index* modes;
  float *gate_up_adapters, *down_adapters;  // each [E, adapter_size]: A's, that of B', the bias's

  Index mode(Index expert) const { return modes ? modes[expert] : SKIP; }
};

template <class T>
Index adapter_size(const Stack<T>& m) {
  return m.rank * (m.in + m.out) + (m.bias ? m.out : 0);
}

// Writes or adds to the gradient of W, which is [in, out] if `transposed`.
template <class T>
void weight_gradient(float* to, bool transposed, Index count, const Rows<T>& inputs,
                     const Rows<T>& grads, bool add) {
  const Rows<T>&left = transposed ? inputs : grads, &right = transposed ? grads : inputs;
  outer_products(to, left.depth, right.depth, count, left.reader(), right.reader(), add);
}

// Adds to the gradients of A, B' and the bias. `grads` has its tails already, and `inputs` gets them.
template <class T>
void add_adapter_gradients(float* to, const Stack<T>& m, Index count, const Rows<T>& inputs,
                           const Rows<T>& grads) {
  for (Index i = 0; m.bias && i < count; ++i) {
    float* sums = to + m.rank * (m.in + m.out);
    for (Index j = 0; j < m.out; j += LANES) add_to(sums + j, load(grads.own(i) + j, m.out - j), m.out - j);
  }
  if (!m.rank) return;
  float* a = memory[6].take(packed_size<T>(m.in, m.rank));
  pack_columns(a, m.in, m.rank, lines_of(m.a, m.in));
  inputs.extend(count, a);
  outer_products(to, m.rank, m.in, count, grads.tails(), inputs.reader(), true);
  outer_products(to + m.rank * m.in, m.rank, m.out, count, inputs.tails(), grads.reader(), true);
}

// The gradients of the expert inside which a thread starts, which it keeps apart.
template <class T>
class Partials {
 public:
  Partials(const Problem<T>& p, const Gradients& grad) : p_(p), grad_(grad) {
    const Index d = grad.modes ? p.width : 0;
    sizes_ = {p.gate_up.out * d, p.down.in * d, adapter_size(p.gate_up), adapter_size(p.down)};
    for (const Index size : sizes_) stride_ += size;
    memory_ = memory[7].take((p.threads - 1) * stride_);
  }

  // Where that thread puts the gradients of the two matrices and of their adapters.
  std::array<float*, 4> begin(Index thread, Index expert, Index first) const {
    if (first == p_.bounds[expert]) return totals(expert);
    const auto places = own(thread);
    std::fill_n(places[2], sizes_[2] + sizes_[3], 0.0f);
    return places;
  }

  // Zeroes the idle experts' weight gradients, and adds in the split experts' other parts.
  bool finish() const {
    return in_parallel(p_.threads, [&](Index share) {
      for (Index part = 0; part < 4; ++part) {
        const Index size = sizes_[part], shares = p_.threads;
        finish_part(part, size * share / shares, size * (share + 1) / shares);
      }
    });
  }

 private:
  std::array<float*, 4> totals(Index expert) const {
    return {grad_.gate_up + expert * sizes_[0], grad_.down + expert * sizes_[1],
            grad_.gate_up_adapters + expert * sizes_[2], grad_.down_adapters + expert * sizes_[3]};
  }

  std::array<float*, 4> own(Index thread) const {
    std::array<float*, 4> places{memory_ + (thread - 1) * stride_};
    for (Index part = 1; part < 4; ++part) places[part] = places[part - 1] + sizes_[part - 1];
    return places;
  }

  void finish_part(Index part, Index first, Index last) const {
    const bool is_matrix = part < 2;
    for (Index expert = 0; is_matrix && expert < p_.experts; ++expert) {
      if (p_.bounds[expert] < p_.bounds[expert + 1] || grad_.mode(expert) != WRITE) continue;
      std::fill(totals(expert)[part] + first, totals(expert)[part] + last, 0.0f);
    }
    for (Index thread = 1; thread < p_.threads; ++thread) {
      p_.for_experts(thread, [&](Index expert, Index start, Index) {
        if (start == p_.bounds[expert] || (is_matrix && grad_.mode(expert) == SKIP)) return;
        float *to = totals(expert)[part], *from = own(thread)[part];
        for (Index j = first; j < last; ++j) to[j] += from[j];
      });
    }
  }

  const Problem<T>& p_;
  const Gradients& grad_;
  std::array<Index, 4> sizes_;
  Index stride_ = 0;
  float* memory_;
};

template <class T>
void backward_run(const Problem<T>& p, Index thread, float* const* sums, const T* projected,
                  const T* grad_output, const Gradients& grad, const Partials<T>& partials) {
  const Index d = p.width, n = p.down.in, r1 = p.gate_up.rank, r2 = p.down.rank;
  Rows<T> inputs(d, r1, memory[0]), activation(n, r2, memory[1]);
  Projection<T> w1(p.gate_up, BACKWARD, memory[2]), w2(p.down, BACKWARD, memory[3]);
  Rows<T> upstream(d, r2, memory[4]), grad_h(p.gate_up.out, r1, memory[5]);
  const Index g = place_of_g(p.variant, n);
  const bool is_plain = p.variant.is_plain();

  p.for_experts(thread, [&](Index expert, Index first, Index last) {
    const std::array<float*, 4> to = partials.begin(thread, expert, first);
    w1.begin(expert, last - first);
    w2.begin(expert, last - first);
    for_chunks<T>(first, last, [&](Index start, Index count) {
      Index tokens[CHUNK];
      for (Index i = 0; i < count; ++i) tokens[i] = p.token(start + i);
      upstream.gather(count, [&](Index i) { return grad_output + tokens[i] * d; });
      w2.multiply_into(count, upstream, [&](Index i) { return grad_h.own(i) + g; }, false,
                       w1.source(expert).with(projected + start * grad_h.depth, count * grad_h.depth));
      for (Index i = 0; i < count; ++i) {
        const Index slot = p.order[start + i];
        const T* h = projected + (start + i) * grad_h.depth;
        const auto step = [&](const Variant v) __attribute__((always_inline)) {
          return activate_backward(v, n, p.weights[slot], h, grad_h.own(i), activation.own(i));
        };
        grad.weights[slot] = is_plain ? step({}) : step(p.variant);  // a constant has no branches
      }
      w1.multiply_into(count, grad_h, [&](Index i) { return sums[tokens[i]]; }, true,
                       w2.source(p.next_expert(thread, last)));

      const bool learns = grad.mode(expert) != SKIP;
      if (learns || r1) inputs.gather(count, [&](Index i) { return p.hidden + tokens[i] * d; });
      if (learns) {
        const bool add = start > first || (first == p.bounds[expert] && grad.mode(expert) == ADD);
        weight_gradient(to[1], p.variant.transposed, count, activation, upstream, add);
        weight_gradient(to[0], p.variant.transposed, count, inputs, grad_h, add);
      }
      add_adapter_gradients(to[2], p.gate_up[expert], count, inputs, grad_h);
      add_adapter_gradients(to[3], p.down[expert], count, activation, upstream);
    });
  });
}

template <class T>
bool forward(const Problem<T>& p, float* output, void* projected) {
  TokenSums sums(p, output);
  const auto run = [&](Index thread) {
    forward_run(p, thread, sums.begin(thread), static_cast<T*>(projected));
  };
  return in_parallel(p.threads, run) && sums.finish();
}

template <class T>
bool backward(const Problem<T>& p, const void* projected, const void* grad_output,
              float* grad_hidden, const Gradients& grad) {
  const Partials<T> partials(p, grad);
  TokenSums sums(p, grad_hidden);
  const auto run = [&](Index thread) {
    backward_run(p, thread, sums.begin(thread), static_cast<const T*>(projected),
                 static_cast<const T*>(grad_output), grad, partials);
  };
  return in_parallel(p.threads, run) && sums.finish() && partials.finish();
}

}  // namespace

#define PROBLEM_ARGUMENTS                                                               \
  Index threads, Index is_bf16, Index tokens, Index slots, Index width, Index inner,    \
      Index experts, Index rank1, Index rank2, void *hidden, const float *weights,      \
      const Index *order, const Index *bounds, const Matrices *w1, const Matrices *w2,  \
      void *a1, void *b1, void *a2, void *b2, void *bias, const Variant *v
#define PROBLEM(T)                                                                      \
  Problem<T>{{threads, tokens, slots, width, experts, weights, order, bounds},          \
             (T*)hidden,                                                                \
             {v->gated ? 2 * inner : inner, width, rank1, *w1, (T*)a1, (T*)b1, (T*)bias}, \
             {width, inner, rank2, *w2, (T*)a2, (T*)b2, nullptr},                       \
             *v}

// It adds to `output`. `projected` may be null.
extern "C" bool experts_forward(PROBLEM_ARGUMENTS, float* output, void* projected) try {
  return is_bf16 ? forward(PROBLEM(Bf16), output, projected)
                 : forward(PROBLEM(float), output, projected);
} catch (const std::bad_alloc&) {
  return false;
}

// It adds to `grad_hidden`, and to the gradients of the adapters and the bias.
extern "C" bool experts_backward(PROBLEM_ARGUMENTS, void* projected, void* grad_output,
                                 float* grad_hidden, float* grad_weights, float* grad_gate_up,
                                 float* grad_down, const Index* modes, float* grad_adapters1,
                                 float* grad_adapters2) try {
  const Gradients grad{grad_weights, grad_gate_up, grad_down, modes, grad_adapters1, grad_adapters2};
  return is_bf16 ? backward(PROBLEM(Bf16), projected, grad_output, grad_hidden, grad)
                 : backward(PROBLEM(float), projected, grad_output, grad_hidden, grad);
} catch (const std::bad_alloc&) {
  return false;
}

// A stable counting sort of the slots by expert, with the results of `sort_slots`. Negative indices
// come first, and empty slots last.
extern "C" bool sort_slots(Index, Index count, Index experts, const Index* indices, Index* order,
                           Index* bounds) try {
  const auto bucket = [&](Index slot) { return std::clamp<Index>(indices[slot], -1, experts) + 1; };
  std::vector<Index> next(experts + 3);
  for (Index slot = 0; slot < count; ++slot) ++next[bucket(slot) + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::copy_n(next.begin() + 1, experts + 1, bounds);
  for (Index slot = 0; slot < count; ++slot) order[next[bucket(slot)]++] = slot;
  return true;
} catch (const std::bad_alloc&) {
  return false;
}
