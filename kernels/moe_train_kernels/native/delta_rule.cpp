// The gated delta rule, token by token, in fp32. For each value head, with a state S [K, V]:
//
//   S~ = decay S,   residual = v - S~' k,   update = beta residual,   S = S~ + k update',   o = S' q
//
// The chunked form, which suits a GPU's matmuls, takes about as much arithmetic. Here the state's
// columns are independent, so a strip of them stays in the first-level cache for a whole document.
// Backward needs no saved states: with the residuals, it builds S and its gradient D again.
#include <atomic>
#include <numeric>

#if defined(__SSE__)
#include <xmmintrin.h>
#endif

#include "bfloat16.h"
#include "documents.h"
#include "team.h"

namespace {

constexpr Index STRIP = LANES == 16 ? 4 * LANES : 3 * LANES;  // columns, which fill the registers
constexpr Index ANCHOR = 8;  // tokens between two exact values of the decay's gradient
constexpr float NEGLIGIBLE = 1e-8f;  // a decay that lets less pass than rounding adds
constexpr float NORM_EPSILON = 1e-6f;

// A state that only decays, as over padding, would end in denormals, which are slow.
struct WithoutDenormals {
#if defined(__SSE__)
  const unsigned before = _mm_getcsr();
  WithoutDenormals() { _mm_setcsr(before | _MM_FLUSH_ZERO_ON); }
  ~WithoutDenormals() { _mm_setcsr(before); }
#endif
};

// A row for each token of a document, padded to whole vectors. Rows -1 and `length` are zeros.
class Table {
 public:
  Table(Scratch& memory, Index length, Index size)
      : width(round_up(size, LANES)), length_(length), size_(size),
        first_(memory.take((length + 2) * width) + width) {
    std::fill_n((*this)[-1], width, 0);
    std::fill_n((*this)[length], width, 0);
  }

  INLINE float* operator[](Index token) const { return first_ + token * width; }

  void clear() const { std::fill_n(first_, length_ * width, 0); }

  // Reads rows that lie `step` apart.
  void gather(const Numbers& from, Index at, Index step) const {
    const Index bytes = from.is_bf16 ? 2 : 4;
    for (Index t = 0; t < length_; ++t) {
      const Index later = at + std::min(t + 8, length_ - 1) * step;  // the processor foresees no such stride
      for (Index j = 0; j < size_; j += LANES) {
        __builtin_prefetch(static_cast<const char*>(from.first) + (later + j) * bytes);
        store((*this)[t] + j, from.load(at + t * step + j, size_ - j));
      }
    }
  }

  const Index width;

 private:
  Index length_, size_;
  float* first_;
};

struct Write {
  const float *by_row, *by_column;  // the factors of an outer product
};

struct Read {
  const float* by_row;  // the weights of a sum of the rows
  float* sum;           // as wide as the strip
};

// The columns of a state from `first` on, as [rows, width].
struct Strip {
  float* cells;
  Index rows, first, width;

  Index size() const { return rows * width; }

  // Adds the writes, decays the result, and reads it, all in one pass.
  template <Index WRITES, Index READS>
  INLINE void sweep(const Write (&writes)[WRITES], float decay, const Read (&reads)[READS]) const {
    switch (width / LANES) {
      case 1: return sweep_vectors<1>(writes, decay, reads);
      case 2: return sweep_vectors<2>(writes, decay, reads);
      case 3: return sweep_vectors<3>(writes, decay, reads);
      default: return sweep_vectors<STRIP / LANES>(writes, decay, reads);
    }
  }

  template <Index VECTORS, Index WRITES, Index READS>
  INLINE void sweep_vectors(const Write (&writes)[WRITES], float decay, const Read (&reads)[READS]) const {
    Vec written[WRITES][VECTORS], sums[READS][VECTORS] = {};
    for (Index w = 0; w < WRITES; ++w) {
      for (Index v = 0; v < VECTORS; ++v) written[w][v] = load(writes[w].by_column + first + v * LANES);
    }
    float* row = cells;
    for (Index i = 0, count = rows; i < count; ++i, row += VECTORS * LANES) {
      float factors[WRITES], weights[READS];
      for (Index w = 0; w < WRITES; ++w) factors[w] = writes[w].by_row[i];
      for (Index r = 0; r < READS; ++r) weights[r] = reads[r].by_row[i];
#pragma GCC unroll 4
      for (Index v = 0; v < VECTORS; ++v) {
        Vec cell = load(row + v * LANES);
        for (Index w = 0; w < WRITES; ++w) cell += factors[w] * written[w][v];
        cell *= decay;
        store(row + v * LANES, cell);
        for (Index r = 0; r < READS; ++r) sums[r][v] += weights[r] * cell;
      }
    }
    for (Index r = 0; r < READS; ++r) {
      for (Index v = 0; v < VECTORS; ++v) store(reads[r].sum + v * LANES, sums[r][v]);
    }
  }

  void clear() const { std::fill_n(cells, size(), 0); }

  // The sum of the cells times those of another strip.
  float dot(const float* other) const {
    Vec sums[STRIP / LANES] = {};
    for (Index at = 0; at < size(); at += width) {
      for (Index v = 0; v < STRIP / LANES; ++v) {
        if (v * LANES < width) sums[v] += load(cells + at + v * LANES) * load(other + at + v * LANES);
      }
    }
    return sum_lanes(std::accumulate(std::begin(sums), std::end(sums), Vec{}));
  }
};

template <class Work>
void for_strips(Index rows, Index columns, Work work) {
  static thread_local Scratch memory;
  float* cells = memory.take(rows * STRIP);
  for (Index first = 0; first < columns; first += STRIP) {
    work(Strip{cells, rows, first, std::min(STRIP, round_up(columns - first, LANES))});
  }
}

INLINE Quad sum_both(Vec first, Vec second) { return sum_lanes(first, second, Vec{}, Vec{}); }

// One document under one key head, with all of that head's value heads.
struct Task {
  Index document, first, length, key_head;
};

struct Problem {
  Documents documents;
  Index key_heads, value_heads, key_size, value_size;
  Numbers mixed;                    // for each token, all its queries, then its keys and its values
  const float *log_decays, *betas;  // [tokens, value_heads]

  Index group() const { return value_heads / key_heads; }
  Index step() const { return 2 * key_heads * key_size + value_heads * value_size; }
  Index query(const Task& t) const { return t.first * step() + t.key_head * key_size; }
  Index key(const Task& t) const { return query(t) + key_heads * key_size; }
  Index value(const Task& t, Index head) const {
    return t.first * step() + 2 * key_heads * key_size + head * value_size;
  }
  Index gate(const Task& t, Index token, Index head) const { return (t.first + token) * value_heads + head; }
  float decay(const Task& t, Index token, Index head) const { return std::exp(log_decays[gate(t, token, head)]); }

  // Each task has outputs of its own, so the order in which threads take them changes nothing.
  template <class Work>
  Status for_tasks(Index threads, Work work) const try {
    if (!documents.cover_all_tokens()) return BAD_INDEX;
    std::vector<Index> order(documents.count);
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(),
              [&](Index a, Index b) { return documents.length(a) > documents.length(b); });
    std::atomic<Index> next = 0;
    return Status(in_parallel(threads, [&](Index) {
      [[maybe_unused]] const WithoutDenormals mode;
      for (Index i; (i = next++) < documents.count * key_heads;) {
        const Index document = order[i / key_heads];
        work(Task{document, documents.first(document), documents.length(document), i % key_heads});
      }
    }));
  } catch (const std::bad_alloc&) {
    return NO_MEMORY;
  }
};

// A task's keys at unit length, and its queries at the length `query_length`.
struct Directions {
  Table queries, keys;
  float *query_factors, *key_factors;  // by which each was multiplied
  float* overlaps;                     // of each token's query and key
  float query_length;

  static Directions of(const Problem& p, const Task& t) {
    static thread_local Scratch memory[5];
    const Directions d{Table(memory[0], t.length, p.key_size), Table(memory[1], t.length, p.key_size),
                       memory[2].take(t.length), memory[3].take(t.length), memory[4].take(t.length),
                       1 / std::sqrt(float(p.key_size))};
    d.queries.gather(p.mixed, p.query(t), p.step());
    d.keys.gather(p.mixed, p.key(t), p.step());
    for (Index i = 0; i < t.length; ++i) d.normalise(i);
    return d;
  }

  INLINE void normalise(Index i) const {
    Vec query_squares{}, key_squares{}, products{};
    for (Index j = 0; j < keys.width; j += LANES) {
      const Vec query = load(queries[i] + j), key = load(keys[i] + j);
      query_squares += query * query;
      key_squares += key * key;
      products += query * key;
    }
    const Quad sums = sum_lanes(query_squares, key_squares, products, Vec{});
    query_factors[i] = query_length / std::sqrt(sums[0] + NORM_EPSILON);
    key_factors[i] = 1 / std::sqrt(sums[1] + NORM_EPSILON);
    overlaps[i] = sums[2] * query_factors[i] * key_factors[i];
    for (Index j = 0; j < keys.width; j += LANES) {
      store(queries[i] + j, load(queries[i] + j) * query_factors[i]);
      store(keys[i] + j, load(keys[i] + j) * key_factors[i]);
    }
  }
};

struct Results {
  Numbers output, residuals;  // [tokens, value_heads, V]. The residuals are only for backward
  const float* first_states;  // [documents, value_heads, K, V], or null for zeros
  float* last_states;         // the same, or null
};

void forward_head(const Problem& p, const Task& t, Index head, const Directions& d, const Results& out) {
  static thread_local Scratch memory;
  const Index size = p.value_size, state = (t.document * p.value_heads + head) * p.key_size * size;
  const Table updates(memory, t.length, size);  // a row has the token's value until it is reached
  updates.gather(p.mixed, p.value(t, head), p.step());

  for_strips(p.key_size, size, [&](const Strip& strip) {
    const auto for_cells = [&](auto work) {
      for (Index i = 0; i < strip.rows; ++i) {
        for (Index j = 0; j < strip.width; j += LANES) work(strip.cells + i * strip.width + j, i, strip.first + j);
      }
    };
    if (!out.first_states) strip.clear();
    else for_cells([&](float* cell, Index i, Index j) { store(cell, load(out.first_states + state + i * size + j, size - j)); });

    // A token's write waits for the next sweep, so its share of the output is added apart.
    for (Index i = 0; i < t.length; ++i) {
      alignas(64) float recalled[STRIP], answer[STRIP];
      strip.sweep({{d.keys[i - 1], updates[i - 1]}}, p.decay(t, i, head),
                  {{d.keys[i], recalled}, {d.queries[i], answer}});
      const Index gate = p.gate(t, i, head);
      for (Index j = 0; j < strip.width; j += LANES) {
        const Index column = strip.first + j;
        const Vec residual = load(updates[i] + column) - load(recalled + j), update = p.betas[gate] * residual;
        store(updates[i] + column, update);
        out.output.store(gate * size + column, load(answer + j) + d.overlaps[i] * update, size - column);
        if (out.residuals.first) out.residuals.store(gate * size + column, residual, size - column);
      }
    }

    if (!out.last_states) return;
    const float *key = d.keys[t.length - 1], *update = updates[t.length - 1];
    for_cells([&](float* cell, Index i, Index j) {
      store(out.last_states + state + i * size + j, load(cell) + key[i] * load(update + j), size - j);
    });
  });
}

struct Gradients {
  Numbers residuals, output, mixed;
  float *log_decays, *betas;
};

// The backward pass of one value head. D~ is the gradient of S~, and D' is the next token's D~ after
// that token's decay, so that D = D' + q do'.
class HeadBackward {
 public:
  HeadBackward(const Problem& p, const Task& t, Index head, const Directions& d, const Gradients& g)
      : p(p), t(t), head(head), d(d), g(g), upstream(memory[0], t.length, p.value_size),
        updates(memory[1], t.length, p.value_size), grad_recalled(memory[2], t.length, p.value_size),
        decays(zeros(memory[3])), own_shares(zeros(memory[4])), from_earlier(zeros(memory[5])),
        to_later(zeros(memory[6])), passing(zeros(memory[7])) {
    const Index first = p.gate(t, 0, head) * p.value_size, step = p.value_heads * p.value_size;
    upstream.gather(g.output, first, step);
    updates.gather(g.residuals, first, step);
    for (Index i = 0; i < t.length; ++i) {
      decays[i] = p.decay(t, i, head);
      g.betas[p.gate(t, i, head)] = 0;
    }
  }

  void add_to(const Table& grad_queries, const Table& grad_keys) const {
    for_strips(p.key_size, p.value_size, [&](const Strip& strip) { find_values(strip); });
    // The other sums are over V, so the states are held transposed for them.
    for_strips(p.value_size, p.key_size, [&](const Strip& strip) {
      float* anchors = memory[8].take(ceil_div(t.length, ANCHOR) * strip.size());
      add_for_writes(strip, anchors, grad_keys);
      add_for_reads(strip, anchors, grad_queries, grad_keys);
    });
    find_decays();
  }

 private:
  float* zeros(Scratch& scratch) const {
    float* numbers = scratch.take(t.length + 1);
    std::fill_n(numbers, t.length + 1, 0);
    return numbers;
  }

  // Builds D' from the last token back. It also turns the residuals in `updates` into the updates.
  void find_values(const Strip& strip) const {
    strip.clear();
    for (Index i = t.length - 1; i >= 0; --i) {
      alignas(64) float read[STRIP];
      strip.sweep({{d.queries[i + 1], upstream[i + 1]}, {d.keys[i + 1], grad_recalled[i + 1]}},
                  decays[i + 1], {{d.keys[i], read}});
      const float beta = p.betas[p.gate(t, i, head)];
      Vec for_beta{}, own{};
      for (Index j = 0; j < strip.width; j += LANES) {
        const Index column = strip.first + j;
        const Vec grad = load(upstream[i] + column), residual = load(updates[i] + column);
        const Vec grad_update = load(read + j) + d.overlaps[i] * grad;
        store(updates[i] + column, beta * residual);
        store(grad_recalled[i] + column, -beta * grad_update);
        g.mixed.store(p.value(t, head) + i * p.step() + column, beta * grad_update, p.value_size - column);
        for_beta += grad_update * residual;
        own += grad * residual;
      }
      const Quad sums = sum_both(for_beta, own);
      g.betas[p.gate(t, i, head)] += sums[0];
      own_shares[i] += beta * sums[1];
    }
  }

  // Builds D' again, for what each key gains by its write. It keeps D' at the anchors.
  void add_for_writes(const Strip& strip, float* anchors, const Table& grad_keys) const {
    strip.clear();
    for (Index i = t.length - 1; i >= 0; --i) {
      alignas(64) float read[STRIP];
      strip.sweep({{upstream[i + 1], d.queries[i + 1]}, {grad_recalled[i + 1], d.keys[i + 1]}},
                  decays[i + 1], {{updates[i], read}});
      Vec along{};
      for (Index j = 0; j < strip.width; j += LANES) {
        const Index column = strip.first + j;
        ::add_to(grad_keys[i] + column, load(read + j) + own_shares[i] * load(d.queries[i] + column));
        along += load(read + j) * load(d.keys[i] + column);
      }
      to_later[i] += sum_both(along, Vec{})[0];
      if (i % ANCHOR == 0) std::copy_n(strip.cells, strip.size(), anchors + i / ANCHOR * strip.size());
    }
  }

  // Builds S~ from the first token on, for what each query and key gains by reading it.
  void add_for_reads(const Strip& strip, const float* anchors, const Table& grad_queries,
                     const Table& grad_keys) const {
    strip.clear();
    for (Index i = 0; i < t.length; ++i) {
      alignas(64) float for_query[STRIP], for_key[STRIP];
      strip.sweep({{updates[i - 1], d.keys[i - 1]}}, decays[i],
                  {{upstream[i], for_query}, {grad_recalled[i], for_key}});
      Vec along{};
      for (Index j = 0; j < strip.width; j += LANES) {
        const Index column = strip.first + j;
        const Vec key = load(d.keys[i] + column);
        ::add_to(grad_queries[i] + column, load(for_query + j) + own_shares[i] * key);
        ::add_to(grad_keys[i] + column, load(for_key + j));
        along += load(for_query + j) * load(d.queries[i] + column) + load(for_key + j) * key;
      }
      from_earlier[i] += sum_both(along, Vec{})[0];
      if (i % ANCHOR == 0) passing[i] += strip.dot(anchors + i / ANCHOR * strip.size());
    }
  }

  // The gradient of a log decay is <D~, S~>: all that earlier tokens pass to this one and to later
  // ones. It follows from the previous token's, and starts afresh at each anchor, or errors would add up.
  void find_decays() const {
    float grad = 0;
    for (Index i = 0; i < t.length; ++i) {
      const bool is_known = i % ANCHOR == 0 || decays[i] * decays[i + 1] < NEGLIGIBLE;
      if (is_known) grad = passing[i] + from_earlier[i];
      g.log_decays[p.gate(t, i, head)] = grad;
      grad = (is_known ? passing[i] : grad - from_earlier[i]) + to_later[i];
    }
  }

  static inline thread_local Scratch memory[9];
  const Problem& p;
  const Task& t;
  const Index head;
  const Directions& d;
  const Gradients& g;
  const Table upstream, updates, grad_recalled;
  float* decays;
  float* own_shares;    // update . do, the gradient of a token's overlap
  float* from_earlier;  // <q do' + k grad_recalled', S~>
  float* to_later;      // <D', k update'>
  float* passing;       // <D', S~>, at the anchors, and elsewhere 0
};

// Takes the gradients of vectors that were brought to a `length` back to the vectors as they came.
void undo_norm(const Problem& p, const Task& t, const Table& normed, const float* factors, float length,
               const Table& grads, const Numbers& to, Index at) {
  for (Index i = 0; i < t.length; ++i) {
    Vec along{};
    for (Index j = 0; j < p.key_size; j += LANES) along += load(normed[i] + j) * load(grads[i] + j);
    const float pull = sum_both(along, Vec{})[0] / (length * length);
    for (Index j = 0; j < p.key_size; j += LANES) {
      const Vec grad = (load(grads[i] + j) - pull * load(normed[i] + j)) * factors[i];
      to.store(at + i * p.step() + j, grad, p.key_size - j);
    }
  }
}

void backward_task(const Problem& p, const Task& t, const Gradients& g) {
  static thread_local Scratch memory[2];
  const Directions d = Directions::of(p, t);
  const Table grad_queries(memory[0], t.length, p.key_size), grad_keys(memory[1], t.length, p.key_size);
  grad_queries.clear();
  grad_keys.clear();
  for (Index i = 0; i < p.group(); ++i) {
    HeadBackward(p, t, t.key_head * p.group() + i, d, g).add_to(grad_queries, grad_keys);
  }
  undo_norm(p, t, d.queries, d.query_factors, d.query_length, grad_queries, g.mixed, p.query(t));
  undo_norm(p, t, d.keys, d.key_factors, 1, grad_keys, g.mixed, p.key(t));
}

}  // namespace

extern "C" Status delta_rule(Index threads, Index tokens, Index documents, const std::int32_t* bounds,
                             Index key_heads, Index value_heads, Index key_size, Index value_size,
                             Index is_bf16, void* mixed, const float* log_decays, const float* betas,
                             const float* first_states, void* output, void* residuals, float* last_states) {
  const Problem p{{tokens, documents, bounds}, key_heads, value_heads, key_size, value_size,
                  {mixed, is_bf16}, log_decays, betas};
  const Results out{{output, is_bf16}, {residuals, is_bf16}, first_states, last_states};
  return p.for_tasks(threads, [&](const Task& t) {
    const Directions d = Directions::of(p, t);
    for (Index i = 0; i < p.group(); ++i) forward_head(p, t, t.key_head * p.group() + i, d, out);
  });
}

// For documents that start from a state of zeros.
extern "C" Status delta_rule_backward(Index threads, Index tokens, Index documents, const std::int32_t* bounds,
                                      Index key_heads, Index value_heads, Index key_size, Index value_size,
                                      Index is_bf16, void* mixed, const float* log_decays, const float* betas,
                                      void* residuals, void* grad_output, void* grad_mixed,
                                      float* grad_log_decays, float* grad_betas) {
  const Problem p{{tokens, documents, bounds}, key_heads, value_heads, key_size, value_size,
                  {mixed, is_bf16}, log_decays, betas};
  const Gradients g{{residuals, is_bf16}, {grad_output, is_bf16}, {grad_mixed, is_bf16}, grad_log_decays, grad_betas};
  return p.for_tasks(threads, [&](const Task& t) { backward_task(p, t, g); });
}
