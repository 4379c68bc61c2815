// The dense op and the expert op for a few tokens and no gradients, each whole in one call.
//
// Each thread takes the same outputs of every busy expert. So all have equal work, even with one
// token, and a token's experts are added up in the order of their numbers.
#include <numeric>

#include "streaming.h"
#include "team.h"
#include "variants.h"

// Each expert's W x + scale B A x + bias. few_tokens_native.py fills it in.
struct Affine {
  Index out, in, rank;
  const Matrices *weight, *a;
  Numbers b, bias;
  float scale;
};

namespace {

using Batches = std::vector<Batch>;

// Calls `work(range)` on each thread's share of that many outputs.
template <class Work>
void over_outputs(Index threads, Index outputs, Work work) {
  constexpr Index UNIT = Matrices::ALIGNMENT;
  const Index units = ceil_div(outputs, UNIT);
  const bool fine = over_runs(units, units > 1 ? threads : 1, [&](Index first, Index last, Index) {
    if (first < last) work(Range{first * UNIT, std::min(last * UNIT, outputs)});
  });
  if (!fine) throw std::bad_alloc();
}

std::vector<float*> rows_of(const Table& table, Index first, Index count) {
  std::vector<float*> rows(count);
  for (Index i = 0; i < count; ++i) rows[i] = table[first + i];
  return rows;
}

// An affine map of some batches, of which any thread can take any outputs.
class Layer {
 public:
  // It computes the adapter's thin products, A x, which all outputs need.
  Layer(Index threads, const Affine& affine, const Inputs& inputs, const Batches& batches, Scratch& memory)
      : m_(affine), inputs_(inputs), thin_(batches.back().first + batches.back().count, affine.rank, memory) {
    if (!m_.rank) return;
    const bool fine = over_runs(batches.size(), batches.size() > 1 ? threads : 1, [&](Index first, Index last, Index) {
      for (Index i = first; i < last; ++i) {
        const Batch& batch = batches[i];
        const std::vector<float*> sums = rows_of(thin_, batch.first, batch.count);
        for (float* row : sums) std::fill_n(row, m_.rank, 0.0f);
        const char* then = m_.a->start_of(batches[std::min(i + 1, last - 1)].expert, 0);
        add_products(*m_.a, m_.in, {0, m_.rank}, inputs, batch, sums.data(), then);
      }
    });
    if (!fine) throw std::bad_alloc();
  }

  // Where the weights of an output begin, if they lie together.
  const char* start_of(const Batch& batch, Index output) const {
    return m_.weight->start_of(batch.expert, m_.weight->is_transposed ? 0 : output);
  }

  // The arguments are as for `add_products`.
  void write(const Batch& batch, Range outputs, float* const* sums, const char* then) const {
    for (Index j = outputs.first; j < outputs.last; j += LANES) {
      const Index count = std::min(LANES, outputs.last - j);
      const Vec bias = m_.bias.first ? m_.bias.load(batch.expert * m_.out + j, count) : Vec{};
      for (Index t = 0; t < batch.count; ++t) store(sums[t] + j, bias, count);
      for (Index k = 0; k < m_.rank; k += LANES) add_adapter(batch, j, count, k, sums);
    }
    add_products(*m_.weight, m_.in, outputs, inputs_, batch, sums, then);
  }

 private:
  // Adds a square of B: `count` outputs from `j` on, and a vector of ranks from `k` on.
  void add_adapter(const Batch& batch, Index j, Index count, Index k, float* const* sums) const {
    const Index size = m_.out * m_.rank, ranks = std::min(LANES, m_.rank - k);
    Vec square[LANES];
#pragma GCC unroll 16
    for (Index i = 0; i < LANES; ++i) {
      const Index at = (j + std::min(i, count - 1)) * m_.rank + k;
      square[i] = m_.b.load(batch.expert * size + at, size - at);  // lanes beyond the rank are not used
    }
    transpose(square);
    for (Index t = 0; t < batch.count; ++t) {
      const float* thin = thin_[batch.first + t] + k;
      Vec sum{};
      for (Index i = 0; i < ranks; ++i) sum += thin[i] * square[i];
      add_to(sums[t] + j, m_.scale * sum, count);
    }
  }

  const Affine& m_;
  const Inputs& inputs_;
  const Table thin_;
};

// The slots that are not empty, sorted by expert.
struct Routes {
  std::vector<Index> slots, tokens, places;  // `places` counts from 0

  Routes(const Index* indices, Index count, Index top_k, Index experts) {
    for (Index slot = 0; slot < count; ++slot) {
      if (indices[slot] < experts) slots.push_back(slot);
    }
    std::stable_sort(slots.begin(), slots.end(), [&](Index a, Index b) { return indices[a] < indices[b]; });
    for (const Index slot : slots) {
      places.push_back(tokens.size());
      tokens.push_back(slot / top_k);
    }
  }

  // The busy experts' batches, whose inputs are those rows.
  Batches batches(const Index* indices, const std::vector<Index>& rows) const {
    Batches batches;
    for (const Index place : places) {
      const Index expert = indices[slots[place]];
      if (batches.empty() || batches.back().expert != expert) batches.push_back({expert, 0, &rows[place], place});
      ++batches.back().count;
    }
    return batches;
  }
};

// Of the calling thread, and then of each thread in the team.
thread_local Scratch input_memory, activation_memory, thin_memory, total_memory, sum_memory;

Inputs read_inputs(Numbers from, Index tokens, Index width) {
  const Inputs inputs(tokens, width, from.is_bf16, input_memory);
  for (Index t = 0; t < tokens; ++t) {
    for (Index j = 0; j < inputs.width; j += LANES) inputs.put(t, j, from.load(t * width + j, width - j));
  }
  return inputs;
}

void write_outputs(const Table& totals, Index tokens, Index width, Range outputs, Numbers to) {
  for (Index t = 0; t < tokens; ++t) {
    for (Index j = outputs.first; j < outputs.last; j += LANES) {
      to.store(t * width + j, load(totals[t] + j), outputs.last - j);
    }
  }
}

// Rows of this thread's own, enough for any of the batches.
std::vector<float*> own_sums(const Batches& batches, Index width) {
  Index most = 0;
  for (const Batch& batch : batches) most = std::max(most, batch.count);
  return rows_of(Table(most, width, sum_memory), 0, most);
}

// Writes those columns of each slot's activation, of which there are n.
void activate(const Layer& gate_up, const Variant& v, Index n, const Batches& batches, Range columns,
              const Inputs& activations) {
  const std::vector<float*> sums = own_sums(batches, 2 * n);
  const Range gates = v.interleaved ? Range{2 * columns.first, 2 * columns.last} : columns;
  const Range ups{n + columns.first, n + columns.last};
  for (const Batch& batch : batches) {
    const char* then = gate_up.start_of(*std::min(&batch + 1, &batches.back()), gates.first);
    if (v.gated && !v.interleaved) {
      gate_up.write(batch, gates, sums.data(), gate_up.start_of(batch, ups.first));
      gate_up.write(batch, ups, sums.data(), then);
    } else {
      gate_up.write(batch, gates, sums.data(), then);
    }
    for (Index t = 0; t < batch.count; ++t) {
      // Beyond n the gate reads as 0, and so every activation is 0.
      for (Index j = columns.first; j < round_up(columns.last, Matrices::ALIGNMENT); j += LANES) {
        Vec gate{}, up{};
        v.read(sums[t], n, j, gate, up);
        activations.put(batch.first + t, j, v.gate(gate).value * v.up(up).value);
      }
    }
  }
}

// Adds those outputs of each slot, times its routing weight, to its token's total.
void combine(const Layer& down, Index width, const Batches& batches, const Routes& routes, Numbers weights,
             Range outputs, const Table& totals) {
  const std::vector<float*> sums = own_sums(batches, width);
  for (const Batch& batch : batches) {
    down.write(batch, outputs, sums.data(), down.start_of(*std::min(&batch + 1, &batches.back()), outputs.first));
    for (Index t = 0; t < batch.count; ++t) {
      const float weight = weights.load(routes.slots[batch.first + t], 1)[0];
      float* total = totals[routes.tokens[batch.first + t]];
      for (Index j = outputs.first; j < outputs.last; j += LANES) add_to(total + j, weight * load(sums[t] + j));
    }
  }
}

}  // namespace

// No size is 0. The output has the dtype of the input.
extern "C" Status linear_of_few(Index threads, Index is_bf16, Index tokens, const Affine* affine, void* input,
                                void* output) try {
  const Inputs inputs = read_inputs({input, is_bf16}, tokens, affine->in);
  std::vector<Index> rows(tokens);
  std::iota(rows.begin(), rows.end(), 0);
  const Batch batch{0, tokens, rows.data(), 0};
  const Layer layer(threads, *affine, inputs, {batch}, thin_memory);
  const Table totals(tokens, affine->out, total_memory);
  const std::vector<float*> sums = rows_of(totals, 0, tokens);
  over_outputs(threads, affine->out, [&](Range outputs) {
    layer.write(batch, outputs, sums.data(), layer.start_of(batch, outputs.first));
    write_outputs(totals, tokens, affine->out, outputs, {output, is_bf16});
  });
  return DONE;
} catch (const std::bad_alloc&) {
  return NO_MEMORY;
}

// Likewise. Shapes are those of experts.py.
extern "C" Status experts_of_few(Index threads, Index is_bf16, Index are_weights_bf16, Index tokens, Index top_k,
                                 Index experts, const Affine* first, const Affine* second, const Variant* variant,
                                 void* hidden, const Index* indices, void* weights, void* output) try {
  const Index width = first->in, inner = second->in;
  if (*std::min_element(indices, indices + tokens * top_k) < 0) return BAD_INDEX;
  const Routes routes(indices, tokens * top_k, top_k, experts);
  if (routes.slots.empty()) {
    std::memset(output, 0, tokens * width * (is_bf16 ? sizeof(Bf16) : sizeof(float)));
    return DONE;
  }

  const Inputs inputs = read_inputs({hidden, is_bf16}, tokens, width);
  const Inputs activations(routes.slots.size(), inner, is_bf16, activation_memory);
  const Batches by_token = routes.batches(indices, routes.tokens);
  const Layer gate_up(threads, *first, inputs, by_token, thin_memory);
  over_outputs(threads, inner, [&](Range columns) { activate(gate_up, *variant, inner, by_token, columns, activations); });

  const Batches by_slot = routes.batches(indices, routes.places);
  const Layer down(threads, *second, activations, by_slot, thin_memory);
  const Table totals(tokens, width, total_memory);
  over_outputs(threads, width, [&](Range outputs) {
    for (Index t = 0; t < tokens; ++t) std::fill(totals[t] + outputs.first, totals[t] + outputs.last, 0.0f);
    combine(down, width, by_slot, routes, {weights, are_weights_bf16}, outputs, totals);
    write_outputs(totals, tokens, width, outputs, {output, is_bf16});
  });
  return DONE;
} catch (const std::bad_alloc&) {
  return NO_MEMORY;
}
