// Causal attention within packed documents, for fp32. It never touches a masked block.
//
// Queries are [rows, length, heads, size], and keys and values [rows, length, kv_heads, size].
// `positions` restart at 0 with each document. A task is one document under one key head.
// With `query_bounds`, a document has queries only for its last tokens, and they start there.
#include <atomic>
#include <cmath>

#include "product.h"
#include "team.h"

namespace {

constexpr Index QUERIES = 48, KEYS = 256;  // a block of scores, which stays in cache
constexpr Index STRIDE = KEYS + 16;

struct Task {
  Index first, length, kv_head;  // the document's first token, counted over all rows
  Index first_query, skipped;    // its first query, and how many of its tokens come before that
};

struct Problem {
  Index tokens, heads, kv_heads, size;
  const float *queries, *keys, *values;
  const Index *positions, *query_bounds;
  float scale;

  Index group() const { return heads / kv_heads; }
  // A task's queries are numbered token by token, so the heads of a group share each block of keys.
  Index query(const Task& t, Index i) const {
    return (t.first_query + i / group() - t.skipped) * heads + t.kv_head * group() + i % group();
  }
  Index key(const Task& t, Index j) const { return ((t.first + j) * kv_heads + t.kv_head) * size; }

  // Each task has outputs of its own, so the order in which threads take them changes nothing.
  template <class Work>
  bool for_tasks(Index threads, Work work) const try {
    std::vector<Task> tasks;
    for (Index first = 0, last = 1, document = 0; first < tokens; first = last++, ++document) {
      while (last < tokens && positions[last] == positions[last - 1] + 1) ++last;
      const Index first_query = query_bounds ? query_bounds[document] : first;
      const Index last_query = query_bounds ? query_bounds[document + 1] : last;
      const Index skipped = (last - first) - (last_query - first_query);
      for (Index head = 0; head < kv_heads; ++head) {
        tasks.push_back({first, last - first, head, first_query, skipped});
      }
    }
    std::sort(tasks.begin(), tasks.end(), [](Task a, Task b) { return a.length > b.length; });
    std::atomic<std::size_t> next = 0;
    return in_parallel(threads, [&](Index) {
      for (std::size_t i; (i = next++) < tasks.size();) work(tasks[i]);
    });
  } catch (const std::bad_alloc&) {
    return false;
  }

  // Calls `work(numbers, count, visible)` on each block of the queries that see some of the keys
  // from `start` on. Query i of the block is `numbers[i]`, and sees `visible[i]` of those keys.
  template <class Work>
  void for_query_blocks(const Task& t, Index start, Work work) const {
    const Index earliest = std::max(start, t.skipped);
    for (Index first = earliest * group(); first < t.length * group(); first += QUERIES) {
      const Index count = std::min(QUERIES, t.length * group() - first);
      Index numbers[QUERIES], visible[QUERIES];
      for (Index i = 0; i < count; ++i) {
        numbers[i] = query(t, first + i);
        visible[i] = std::min(KEYS, (first + i) / group() + 1 - start);
      }
      work(numbers, count, visible);
    }
  }
};

// The product of `count` rows with the first `depth` rows of a B that was packed with `packed_depth`.
template <class Row, class Output>
void add_shallow_product(Index count, Index depth, Index packed_depth, Index columns, Row row,
                         const float* packed, Output output) {
  for (Index j = 0; j < columns; j += PANEL) {
    product_into(count, depth, std::min(PANEL, columns - j), row, packed + j * packed_depth,
                 [&](Index i) { return output(i) + j; }, true);
  }
}

void forward_task(const Problem& p, const Task& t, float* output, float* log_sums) {
  static thread_local Scratch key_memory, value_memory, score_memory;
  float* keys = key_memory.take(packed_size(p.size, KEYS));
  float* values = value_memory.take(packed_size(KEYS, p.size));
  float* scores = score_memory.take(QUERIES * STRIDE);
  const auto score_row = [&](Index i) { return scores + i * STRIDE; };

  for (Index start = 0; start < t.length; start += KEYS) {
    const Index depth = std::min(KEYS, t.length - start);
    pack_columns(keys, p.size, depth, [&](Index j) { return p.keys + p.key(t, start + j); });
    pack_rows(values, depth, p.size, [&](Index j) { return p.values + p.key(t, start + j); });
    p.for_query_blocks(t, start, [&](const Index* numbers, Index count, const Index* visible) {
      const Index widest = visible[count - 1];
      const auto output_row = [&](Index i) { return output + numbers[i] * p.size; };
      product_into(count, p.size, widest, [&](Index i) { return p.queries + numbers[i] * p.size; },
                   keys, score_row, false);
      // The output so far is normalised by the keys so far, whose log-sum-exp is `before`.
      for (Index i = 0; i < count; ++i) {
        float *row = score_row(i), *out = output_row(i);
        const float before = start ? log_sums[numbers[i]] : -INFINITY;
        const float top = std::max(before, p.scale * highest(row, visible[i]));
        Vec sums{};
        for (Index j = 0; j < widest; j += LANES) {
          const Vec x = exp(load(row + j, visible[i] - j, -INFINITY) * p.scale - top);
          store(row + j, x);
          sums += x;
        }
        const float kept = std::exp(before - top), total = kept + sum_lanes(sums);
        log_sums[numbers[i]] = top + std::log(total);
        for (Index j = 0; j < widest; j += LANES) store(row + j, load(row + j) * (1 / total));
        for (Index j = 0; j < p.size; j += LANES) {
          store(out + j, start ? load(out + j, p.size - j) * (kept / total) : Vec{}, p.size - j);
        }
      }
      add_shallow_product(count, widest, depth, p.size, score_row, values, output_row);
    });
  }
}

struct Gradients {
  const float *output, *log_sums, *grad;
  float *queries, *keys, *values;  // zeroed
};

void backward_task(const Problem& p, const Task& t, const Gradients& g) {
  static thread_local Scratch memory[6];
  float* key_columns = memory[0].take(packed_size(p.size, KEYS));
  float* value_columns = memory[1].take(packed_size(p.size, KEYS));
  float* key_rows = memory[2].take(packed_size(KEYS, p.size));
  float* block = memory[3].take(packed_size(QUERIES, p.size));
  float *weights = memory[4].take(QUERIES * STRIDE), *grads = memory[5].take(QUERIES * STRIDE);
  const auto weight_row = [&](Index i) { return weights + i * STRIDE; };
  const auto grad_row = [&](Index i) { return grads + i * STRIDE; };

  for (Index start = 0; start < t.length; start += KEYS) {
    const Index depth = std::min(KEYS, t.length - start);
    const auto key = [&](Index j) { return p.key(t, start + j); };
    pack_columns(key_columns, p.size, depth, [&](Index j) { return p.keys + key(j); });
    pack_columns(value_columns, p.size, depth, [&](Index j) { return p.values + key(j); });
    pack_rows(key_rows, depth, p.size, [&](Index j) { return p.keys + key(j); });
    p.for_query_blocks(t, start, [&](const Index* numbers, Index count, const Index* visible) {
      const Index widest = visible[count - 1];
      const auto query = [&](Index i) { return p.queries + numbers[i] * p.size; };
      const auto upstream = [&](Index i) { return g.grad + numbers[i] * p.size; };
      product_into(count, p.size, widest, query, key_columns, weight_row, false);
      product_into(count, p.size, widest, upstream, value_columns, grad_row, false);
      for (Index i = 0; i < count; ++i) {
        const float mean = dot(upstream(i), g.output + numbers[i] * p.size, p.size);
        for (Index j = 0; j < widest; j += LANES) {
          const Vec score = load(weight_row(i) + j, visible[i] - j, -INFINITY);
          const Vec weight = exp(score * p.scale - g.log_sums[numbers[i]]);
          store(weight_row(i) + j, weight);
          store(grad_row(i) + j, weight * (load(grad_row(i) + j, visible[i] - j) - mean) * p.scale);
        }
      }
      add_shallow_product(count, widest, depth, p.size, grad_row, key_rows,
                          [&](Index i) { return g.queries + numbers[i] * p.size; });
      pack_rows(block, count, p.size, upstream);
      transposed_product(widest, count, p.size, weight_row, block,
                         [&](Index j) { return g.values + key(j); }, true);
      pack_rows(block, count, p.size, query);
      transposed_product(widest, count, p.size, grad_row, block,
                         [&](Index j) { return g.keys + key(j); }, true);
    });
  }
}

}  // namespace

extern "C" bool attention(Index threads, Index tokens, Index heads, Index kv_heads, Index size,
                          const float* queries, const float* keys, const float* values,
                          const Index* positions, const Index* query_bounds, float scale,
                          float* output, float* log_sums) {
  const Problem p{tokens, heads,  kv_heads,  size,         queries,
                  keys,   values, positions, query_bounds, scale};
  return p.for_tasks(threads, [&](const Task& task) { forward_task(p, task, output, log_sums); });
}

extern "C" bool attention_backward(Index threads, Index tokens, Index heads, Index kv_heads,
                                   Index size, const float* queries, const float* keys,
                                   const float* values, const Index* positions,
                                   const Index* query_bounds, float scale, const float* output,
                                   const float* log_sums, const float* grad, float* grad_queries,
                                   float* grad_keys, float* grad_values) {
  const Problem p{tokens, heads,  kv_heads,  size,         queries,
                  keys,   values, positions, query_bounds, scale};
  const Gradients g{output, log_sums, grad, grad_queries, grad_keys, grad_values};
  return p.for_tasks(threads, [&](const Task& task) { backward_task(p, task, g); });
}
