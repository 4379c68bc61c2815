// Causal attention within packed documents, for fp32 and bf16. It never touches a masked block.
//
// Queries are [rows, length, heads, size], and keys and values [rows, length, kv_heads, size].
// `positions` restart at 0 with each document. A task is one document under one key head.
// With `query_bounds`, a document has queries only for its last tokens, and they start there.
// A query sees the last `window` keys. A head's sink is one more score, whose value is zero.
// Scores, the softmax and all sums are fp32.
#include <atomic>
#include <cmath>

#include "grid.h"
#include "product.h"
#include "team.h"

namespace {

constexpr Index QUERIES = 64, KEYS = 256;  // a block of scores, which stays in cache

struct Task {
  Index first, length, kv_head;  // the document's first token, counted over all rows
  Index first_query, skipped;    // its first query, and how many of its tokens come before that
};

// Some queries, and the keys of a block that they see: query i sees from `begins[i]` to `ends[i]`.
struct QueryBlock {
  Index first, count;      // among the task's queries
  Index first_key, width;  // of the keys that any of them sees, widened to start with a panel
  Index numbers[QUERIES], begins[QUERIES], ends[QUERIES];  // the last two count from `first_key`

  Index padded_width() const { return round_up(width, PANEL); }

  // Its rows of a tensor that has `size` numbers for each query.
  template <class T>
  auto rows_of(const T* tensor, Index size) const {
    return [this, tensor, size](Index i) { return tensor + numbers[i] * size; };
  }

  // Query i's vector at j of a row of the block's scores, with `fill` for the keys that it cannot see.
  INLINE Vec seen(const float* row, Index i, Index j, float fill) const {
    const Vec x = load(row + j);
    if (j >= begins[i] && j + LANES <= ends[i]) return x;
    const Vec causal = first_lanes(ends[i] - j) ? x : splat(fill);
    return first_lanes(begins[i] - j) ? splat(fill) : causal;
  }
};

template <class T>
struct Problem {
  Index tokens, heads, kv_heads, size, window;
  const T *queries, *keys, *values;
  const Index *positions, *query_bounds;
  float scale;

  Index group() const { return heads / kv_heads; }
  // A task's queries are numbered token by token, so the heads of a group share each block of keys.
  Index query(const Task& t, Index i) const {
    return (t.first_query + i / group()) * heads + t.kv_head * group() + i % group();
  }
  Index query_count(const Task& t) const { return (t.length - t.skipped) * group(); }
  Index key(const Task& t, Index j) const { return ((t.first + j) * kv_heads + t.kv_head) * size; }

  // Each task has outputs of its own, so the order in which threads take them changes nothing.
  template <class Worker, class Tensors>
  bool for_tasks(Index threads, const Tensors& tensors) const try {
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
      Worker worker(*this, tensors);
      for (std::size_t i; (i = next++) < tasks.size();) worker.run(tasks[i]);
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
      block.first = first - t.skipped * group();
      block.count = std::min(QUERIES, last - first);
      block.first_key = std::max<Index>(0, reach(0) - window) / PANEL * PANEL;
      for (Index i = 0; i < block.count; ++i) {
        block.numbers[i] = query(t, block.first + i);
        block.begins[i] = std::max<Index>(0, reach(i) - window) - block.first_key;
        block.ends[i] = std::min(KEYS, reach(i)) - block.first_key;
      }
      block.width = block.ends[block.count - 1];
      work(block);
    }
  }
};

// Up to `KEYS` keys or values, packed as the right operand of a product with a block's rows.
template <class T>
class KeyBlock {
 public:
  explicit KeyBlock(Index size)
      : size_(size), packed_(memory_.take(std::max(packed_size<T>(size, KEYS), packed_size<T>(KEYS, size)))) {}

  // `first` is the first one, and the others follow at intervals of `step`.
  void pack_as_columns(const T* first, Index step, Index count) {
    pack_columns(packed_, size_, count, [=](Index j) { return first + j * step; });
  }

  void pack_as_rows(const T* first, Index step, Index count) {
    pack_rows(packed_, count, size_, [=](Index j) { return first + j * step; });
    height_ = cells<T>(count);
  }

  // Writes each row's dot products with the columns that the block sees.
  void score(const QueryBlock& block, const Grid<T>& rows, const Grid<float>& scores) const {
    const float* seen = packed_ + block.first_key * cells<T>(size_);
    product_into(block.count, size_, block.padded_width(), rows.lines(), seen, scores.lines(), false);
  }

  // Adds each query's weighted sum of the rows that the block sees to its row among the task's.
  void mix(const QueryBlock& block, const Grid<T>& weights, const Grid<float>& sums) const {
    const float* seen = packed_ + block.first_key / PER_CELL<T> * PANEL;
    for (Index j = 0; j < size_; j += PANEL) {
      product_into(block.count, block.width, PANEL, weights.lines(), seen + j * height_,
                   sums.lines(block.first, j), true);
    }
  }

 private:
  const Index size_;
  Scratch memory_;
  float* const packed_;
  Index height_ = 0;
};

template <class T>
void store_scaled(T* to, const float* from, Index size, float factor) {
  for (Index j = 0; j < size; j += LANES) store(to + j, load(from + j) * factor, size - j);
}

template <class T>
struct Outputs {
  const float* sinks;
  T* output;
  float* log_sums;
};

template <class T>
class Forward {
 public:
  Forward(const Problem<T>& p, const Outputs<T>& out) : p_(p), out_(out) {}

  void run(const Task& t) {
    const Index count = p_.query_count(t), step = p_.kv_heads * p_.size;
    sums_.reset(count);
    softmaxes_.assign(count, {-INFINITY, 0});
    for (Index i = 0; out_.sinks && i < count; ++i) softmaxes_[i] = {out_.sinks[p_.query(t, i) % p_.heads], 1};

    for (Index start = 0; start < t.length; start += KEYS) {
      const Index depth = std::min(KEYS, t.length - start);
      keys_.pack_as_columns(p_.keys + p_.key(t, start), step, depth);
      values_.pack_as_rows(p_.values + p_.key(t, start), step, depth);
      p_.for_query_blocks(t, start, [&](const QueryBlock& block) {
        queries_.gather(block.count, p_.size, block.rows_of(p_.queries, p_.size));
        keys_.score(block, queries_, scores_);
        for (Index i = 0; i < block.count; ++i) weigh(block, i);
        values_.mix(block, weights_, sums_);
      });
    }

    for (Index i = 0; i < count; ++i) {
      const auto [top, total] = softmaxes_[i];
      const Index number = p_.query(t, i);
      out_.log_sums[number] = top + std::log(total);
      store_scaled(out_.output + number * p_.size, sums_[i], p_.size, 1 / total);
    }
  }

 private:
  // Of a query's scores so far: the highest, and the sum of each one's exp(score - top).
  struct Softmax {
    float top, total;
  };

  // Turns a query's scores into weights, and rescales what it has summed so far to their top.
  void weigh(const QueryBlock& block, Index i) {
    const Index width = block.padded_width();
    const float scale = p_.scale;
    float *row = scores_[i], *sum = sums_[block.first + i];
    T* weights = weights_[i];
    Softmax& softmax = softmaxes_[block.first + i];
    for (Index j = 0; j < width; j += LANES) store(row + j, block.seen(row, i, j, -INFINITY));
    const float top = std::max(softmax.top, scale * highest(row, width));
    Vec totals{};
    for (Index j = 0; j < width; j += LANES) {
      const Vec weight = exp(load(row + j) * scale - top);
      store(weights + j, weight);
      totals += weight;
    }
    if (softmax.total != 0 && top != softmax.top) {
      const float kept = std::exp(softmax.top - top);
      store_scaled(sum, sum, p_.size, kept);
      softmax.total *= kept;
    }
    softmax = {top, softmax.total + sum_lanes(totals)};
  }

  const Problem<T>& p_;
  const Outputs<T>& out_;
  KeyBlock<T> keys_{p_.size}, values_{p_.size};
  Grid<T> queries_{QUERIES, p_.size}, weights_{QUERIES, KEYS};
  Grid<float> scores_{QUERIES, KEYS}, sums_{0, p_.size};
  std::vector<Softmax> softmaxes_;
};

template <class T>
struct Gradients {
  const T* output;
  const float* log_sums;
  const T* grad;
  T *queries, *keys, *values;
};

template <class T>
class Backward {
 public:
  Backward(const Problem<T>& p, const Gradients<T>& g) : p_(p), g_(g) {}

  void run(const Task& t) {
    const Index count = p_.query_count(t), step = p_.kv_heads * p_.size;
    grad_queries_.reset(count);
    for (Index start = 0; start < t.length; start += KEYS) {
      const Index depth = std::min(KEYS, t.length - start), first = p_.key(t, start);
      key_columns_.pack_as_columns(p_.keys + first, step, depth);
      value_columns_.pack_as_columns(p_.values + first, step, depth);
      key_rows_.pack_as_rows(p_.keys + first, step, depth);
      grad_keys_.reset(p_.size);
      grad_values_.reset(p_.size);
      p_.for_query_blocks(t, start, [&](const QueryBlock& block) {
        queries_.gather(block.count, p_.size, block.rows_of(p_.queries, p_.size));
        upstream_.gather(block.count, p_.size, block.rows_of(g_.grad, p_.size));
        key_columns_.score(block, queries_, scores_);
        value_columns_.score(block, upstream_, grad_weights_);
        for (Index i = 0; i < block.count; ++i) differentiate(block, i);
        key_rows_.mix(block, grad_scores_, grad_queries_);
        add_to_keys(block, upstream_, weights_, grad_values_);
        add_to_keys(block, queries_, grad_scores_, grad_keys_);
      });
      store_columns(g_.keys + first, step, depth, grad_keys_);
      store_columns(g_.values + first, step, depth, grad_values_);
    }
    for (Index i = 0; i < count; ++i) {
      store_scaled(g_.queries + p_.query(t, i) * p_.size, grad_queries_[i], p_.size, 1);
    }
  }

 private:
  // Finds a query's weights again, and the gradient of its scores.
  void differentiate(const QueryBlock& block, Index i) {
    const Index number = block.numbers[i], width = block.padded_width();
    const float mean = dot(upstream_[i], g_.output + number * p_.size, p_.size);
    const float scale = p_.scale, log_sum = g_.log_sums[number];
    const float *scores = scores_[i], *grad_weights = grad_weights_[i];
    T *weights = weights_[i], *grad_scores = grad_scores_[i];
    prefetch(g_.output + block.numbers[std::min(i + 4, block.count - 1)] * p_.size, p_.size);
    for (Index j = 0; j < width; j += LANES) {
      const Vec weight = exp(block.seen(scores, i, j, -INFINITY) * scale - log_sum);
      store(grad_scores + j, weight * (block.seen(grad_weights, i, j, 0) - mean) * scale);
      store(weights + j, weight);
    }
  }

  // sums += rows' weights. With a column for each key, only the narrow operand is transposed.
  void add_to_keys(const QueryBlock& block, const Grid<T>& rows, const Grid<T>& weights, const Grid<float>& sums) {
    pack_rows(packed_, block.count, block.padded_width(), weights.lines());
    transposed_product(p_.size, block.count, block.padded_width(), rows.lines(), packed_,
                       sums.lines(0, block.first_key), true);
  }

  // Stores the first `count` columns as rows that are `step` apart.
  void store_columns(T* to, Index step, Index count, const Grid<float>& sums) const {
    for_columns(p_.size, 0, count, [&](Index k, Index j) { return load(sums[k] + j); },
                [&](Index j, Index k, Vec part) { store(to + j * step + k, part, p_.size - k); });
  }

  const Problem<T>& p_;
  const Gradients<T>& g_;
  KeyBlock<T> key_columns_{p_.size}, value_columns_{p_.size}, key_rows_{p_.size};
  Grid<T> queries_{QUERIES, p_.size}, upstream_{QUERIES, p_.size};
  Grid<T> weights_{QUERIES, KEYS}, grad_scores_{QUERIES, KEYS};
  Grid<float> scores_{QUERIES, KEYS}, grad_weights_{QUERIES, KEYS};
  Grid<float> grad_queries_{0, p_.size}, grad_keys_{0, KEYS}, grad_values_{0, KEYS};
  Scratch memory_;
  float* const packed_ = memory_.take(packed_size<T>(QUERIES, KEYS));
};

}  // namespace

#define PROBLEM_ARGUMENTS                                                                            \
  Index threads, Index is_bf16, Index tokens, Index heads, Index kv_heads, Index size, Index window, \
      void *queries, void *keys, void *values, const Index *positions, const Index *query_bounds,    \
      float scale
#define PROBLEM(T) \
  Problem<T>{tokens, heads, kv_heads, size, window, (T*)queries, (T*)keys, (T*)values, positions, query_bounds, scale}

extern "C" bool attention(PROBLEM_ARGUMENTS, const float* sinks, void* output, float* log_sums) {
  const auto run = [&](auto element) {
    using T = decltype(element);
    return PROBLEM(T).template for_tasks<Forward<T>>(threads, Outputs<T>{sinks, (T*)output, log_sums});
  };
  return is_bf16 ? run(Bf16()) : run(float());
}

extern "C" bool attention_backward(PROBLEM_ARGUMENTS, void* output, const float* log_sums, void* grad,
                                   void* grad_queries, void* grad_keys, void* grad_values) {
  const auto run = [&](auto element) {
    using T = decltype(element);
    const Gradients<T> g{(T*)output, log_sums, (T*)grad, (T*)grad_queries, (T*)grad_keys, (T*)grad_values};
    return PROBLEM(T).template for_tasks<Backward<T>>(threads, g);
  };
  return is_bf16 ? run(Bf16()) : run(float());
}
