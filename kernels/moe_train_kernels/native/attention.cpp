// Causal attention within packed documents, for fp32. It never touches a masked block.
//
// Queries are [rows, length, heads, size], and keys and values [rows, length, kv_heads, size].
// `positions` restart at 0 with each document. A task is one document under one key head.
// With `query_bounds`, a document has queries only for its last tokens, and they start there.
// A query sees the last `window` keys. A head's sink is one more score, whose value is zero.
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

// Some queries, and the keys of a block that they see: query i sees from `begins[i]` to `ends[i]`.
struct QueryBlock {
  Index count;
  Index first_key, width;  // of the keys that any of them sees, widened to start with a panel
  Index numbers[QUERIES], begins[QUERIES], ends[QUERIES];  // the last two count from `first_key`

  // Query i's vector at j of a row of the block's scores, with `fill` for the keys that it cannot see.
  INLINE Vec seen(const float* row, Index i, Index j, float fill) const {
    const Vec x = load(row + j);
    if (j >= begins[i] && j + LANES <= ends[i]) return x;
    IntVec keys;
    for (Index lane = 0; lane < LANES; ++lane) keys[lane] = lane;
    keys += std::int32_t(j);
    return (keys >= std::int32_t(begins[i])) & (keys < std::int32_t(ends[i])) ? x : splat(fill);
  }
};

struct Problem {
  Index tokens, heads, kv_heads, size, window;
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

  // Calls `work(block)` on each block of the queries that see some of the keys from `start` on.
  template <class Work>
  void for_query_blocks(const Task& t, Index start, Work work) const {
    const Index earliest = std::max(start, t.skipped);
    const Index last = std::min(t.length, start + KEYS + window - 1) * group();
    for (Index first = earliest * group(); first < last; first += QUERIES) {
      const auto reach = [&](Index i) { return (first + i) / group() + 1 - start; };
      QueryBlock block;
      block.count = std::min(QUERIES, last - first);
      block.first_key = std::max<Index>(0, reach(0) - window) / PANEL * PANEL;
      for (Index i = 0; i < block.count; ++i) {
        block.numbers[i] = query(t, first + i);
        block.begins[i] = std::max<Index>(0, reach(i) - window) - block.first_key;
        block.ends[i] = std::min(KEYS, reach(i)) - block.first_key;
      }
      block.width = block.ends[block.count - 1];
      work(block);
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

void forward_task(const Problem& p, const Task& t, const float* sinks, float* output, float* log_sums) {
  static thread_local Scratch key_memory, value_memory, score_memory;
  float* keys = key_memory.take(packed_size(p.size, KEYS));
  float* values = value_memory.take(packed_size(KEYS, p.size));
  float* scores = score_memory.take(QUERIES * STRIDE);
  const auto score_row = [&](Index i) { return scores + i * STRIDE; };

  for (Index i = t.skipped * p.group(); i < t.length * p.group(); ++i) {
    const Index number = p.query(t, i);
    log_sums[number] = sinks ? sinks[number % p.heads] : -INFINITY;
    std::fill_n(output + number * p.size, p.size, 0);
  }

  for (Index start = 0; start < t.length; start += KEYS) {
    const Index depth = std::min(KEYS, t.length - start);
    pack_columns(keys, p.size, depth, [&](Index j) { return p.keys + p.key(t, start + j); });
    pack_rows(values, depth, p.size, [&](Index j) { return p.values + p.key(t, start + j); });
    p.for_query_blocks(t, start, [&](const QueryBlock& block) {
      const Index count = block.count, widest = block.width, *numbers = block.numbers;
      const auto output_row = [&](Index i) { return output + numbers[i] * p.size; };
      product_into(count, p.size, widest, [&](Index i) { return p.queries + numbers[i] * p.size; },
                   keys + block.first_key * p.size, score_row, false);
      // The output so far is normalised by the keys so far, whose log-sum-exp is `before`.
      for (Index i = 0; i < count; ++i) {
        float *row = score_row(i), *out = output_row(i);
        for (Index j = 0; j < widest; j += LANES) store(row + j, block.seen(row, i, j, -INFINITY));
        const float before = log_sums[numbers[i]];
        const float top = std::max(before, p.scale * highest(row, round_up(widest, LANES)));
        Vec sums{};
        for (Index j = 0; j < widest; j += LANES) {
          const Vec x = exp(load(row + j) * p.scale - top);
          store(row + j, x);
          sums += x;
        }
        const float kept = std::exp(before - top), total = kept + sum_lanes(sums);
        log_sums[numbers[i]] = top + std::log(total);
        for (Index j = 0; j < widest; j += LANES) store(row + j, load(row + j) * (1 / total));
        for (Index j = 0; j < p.size; j += LANES) {
          store(out + j, load(out + j, p.size - j) * (kept / total), p.size - j);
        }
      }
      add_shallow_product(count, widest, depth, p.size, score_row, values + block.first_key * PANEL, output_row);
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
  float* packed = memory[3].take(packed_size(QUERIES, p.size));
  float *weights = memory[4].take(QUERIES * STRIDE), *grads = memory[5].take(QUERIES * STRIDE);
  const auto weight_row = [&](Index i) { return weights + i * STRIDE; };
  const auto grad_row = [&](Index i) { return grads + i * STRIDE; };

  for (Index start = 0; start < t.length; start += KEYS) {
    const Index depth = std::min(KEYS, t.length - start);
    const auto key = [&](Index j) { return p.key(t, start + j); };
    pack_columns(key_columns, p.size, depth, [&](Index j) { return p.keys + key(j); });
    pack_columns(value_columns, p.size, depth, [&](Index j) { return p.values + key(j); });
    pack_rows(key_rows, depth, p.size, [&](Index j) { return p.keys + key(j); });
    p.for_query_blocks(t, start, [&](const QueryBlock& block) {
      const Index count = block.count, widest = block.width, *numbers = block.numbers;
      const auto seen_key = [&](Index j) { return key(block.first_key + j); };
      const auto query = [&](Index i) { return p.queries + numbers[i] * p.size; };
      const auto upstream = [&](Index i) { return g.grad + numbers[i] * p.size; };
      product_into(count, p.size, widest, query, key_columns + block.first_key * p.size, weight_row, false);
      product_into(count, p.size, widest, upstream, value_columns + block.first_key * p.size, grad_row, false);
      for (Index i = 0; i < count; ++i) {
        const float mean = dot(upstream(i), g.output + numbers[i] * p.size, p.size);
        for (Index j = 0; j < widest; j += LANES) {
          const Vec score = block.seen(weight_row(i), i, j, -INFINITY);
          const Vec weight = exp(score * p.scale - g.log_sums[numbers[i]]);
          store(weight_row(i) + j, weight);
          store(grad_row(i) + j, weight * (block.seen(grad_row(i), i, j, 0) - mean) * p.scale);
        }
      }
      add_shallow_product(count, widest, depth, p.size, grad_row, key_rows + block.first_key * PANEL,
                          [&](Index i) { return g.queries + numbers[i] * p.size; });
      pack_rows(packed, count, p.size, upstream);
      transposed_product(widest, count, p.size, weight_row, packed,
                         [&](Index j) { return g.values + seen_key(j); }, true);
      pack_rows(packed, count, p.size, query);
      transposed_product(widest, count, p.size, grad_row, packed,
                         [&](Index j) { return g.keys + seen_key(j); }, true);
    });
  }
}

}  // namespace

extern "C" bool attention(Index threads, Index tokens, Index heads, Index kv_heads, Index size,
                          Index window, const float* queries, const float* keys, const float* values,
                          const Index* positions, const Index* query_bounds, float scale,
                          const float* sinks, float* output, float* log_sums) {
  const Problem p{tokens, heads,  kv_heads,  size,         window, queries,
                  keys,   values, positions, query_bounds, scale};
  return p.for_tasks(threads, [&](const Task& task) { forward_task(p, task, sinks, output, log_sums); });
}

extern "C" bool attention_backward(Index threads, Index tokens, Index heads, Index kv_heads,
                                   Index size, Index window, const float* queries, const float* keys,
                                   const float* values, const Index* positions,
                                   const Index* query_bounds, float scale, const float* output,
                                   const float* log_sums, const float* grad, float* grad_queries,
                                   float* grad_keys, float* grad_values) {
  const Problem p{tokens, heads,  kv_heads,  size,         window, queries,
                  keys,   values, positions, query_bounds, scale};
  const Gradients g{output, log_sums, grad, grad_queries, grad_keys, grad_values};
  return p.for_tasks(threads, [&](const Task& task) { backward_task(p, task, g); });
}
