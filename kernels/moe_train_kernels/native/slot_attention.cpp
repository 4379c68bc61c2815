// Attention of one query a sequence over a cache's slots. Shapes are those of attention.py.
//
// A task is one slot under one key head, whose keys and values come from memory once for its group.
#include <atomic>

#include "codes.h"
#include "team.h"

namespace {

constexpr Index KEYS = 4;      // whose scores are summed together
constexpr Index VALUES = 16;   // that stay in cache while each query of the group passes over them
constexpr Index AHEAD = 4096;  // bytes by which fetching leads

struct Problem {
  Index group, kv_heads, places, size, value_size;
  Numbers queries, output;
  const void *keys, *values;
  const Index* lengths;
  float scale;
};

template <class T>
INLINE Vec load_wide(const T* from, Index count) {
  if (PER_CELL<T> == 2 && count >= LANES) return widen_bf16(reinterpret_cast<const char*>(from));
  return load(from, count);
}

template <class T>
INLINE void fetch_after(const T* first, Index count) {
  const char* start = reinterpret_cast<const char*>(first) + AHEAD;
  for (Index at = 0; at < count * Index(sizeof(T)); at += 64) __builtin_prefetch(start + at);
}

// Writes the scores of the keys from `first` on. Any beyond the length repeat the last.
template <class T>
INLINE void score(const float* query, const T* keys, Index first, Index length, Index size, float* scores) {
  const T* rows[KEYS];
  for (Index i = 0; i < KEYS; ++i) rows[i] = keys + std::min(first + i, length - 1) * size;
  Vec sums[KEYS] = {};
  const auto add = [&](Index j, Index count) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (Index i = 0; i < KEYS; ++i) sums[i] += load(query + j) * load_wide(rows[i] + j, count);
  };
  Index j = 0;
  for (; j + LANES <= size; j += LANES) add(j, LANES);
  if (j < size) add(j, size - j);
  *reinterpret_cast<Quad*>(scores + first) = sum_lanes(sums[0], sums[1], sums[2], sums[3]);
}

// Turns scores into weights that sum to 1.
void softmax(float* scores, Index length) {
  const float top = highest(scores, length);
  Vec sums{};
  for (Index j = 0; j < length; j += LANES) {
    const Vec x = exp(load(scores + j, length - j, -INFINITY) - top);
    store(scores + j, x);
    sums += x;
  }
  const float share = 1 / sum_lanes(sums);
  for (Index j = 0; j < length; j += LANES) store(scores + j, load(scores + j) * share);
}

// Adds `count` values, each times its weight, to `total`.
template <class T>
INLINE void add_values(const float* weights, const T* values, Index count, Index size, float* total) {
  for (Index j = 0; j < size; j += LANES) {
    Vec sum{};
    const auto add = [&](Index columns) __attribute__((always_inline)) {
      for (Index i = 0; i < count; ++i) sum += weights[i] * load_wide(values + i * size + j, columns);
    };
    if (j + LANES <= size) add(LANES);
    else add(size - j);
    add_to(total + j, sum);
  }
}

template <class T>
void attend(const Problem& p, Index task) {
  static thread_local Scratch memory;
  const Index length = std::min(p.lengths[task / p.kv_heads], p.places);
  const T* keys = static_cast<const T*>(p.keys) + task * p.places * p.size;
  const T* values = static_cast<const T*>(p.values) + task * p.places * p.value_size;
  // Each query of the group has a row with itself, its output and its scores.
  const Index total_at = round_up(p.size, LANES), scores_at = total_at + round_up(p.value_size, LANES);
  const Index step = scores_at + round_up(length, LANES);
  float* const rows = memory.take(p.group * step);
  const auto for_queries = [&](auto work) __attribute__((always_inline)) {
    for (Index i = 0; i < p.group; ++i) work(rows + i * step, task * p.group + i);
  };

  for_queries([&](float* row, Index number) {
    for (Index j = 0; j < p.size; j += LANES) store(row + j, p.scale * p.queries.load(number * p.size + j, p.size - j));
    std::fill(row + total_at, row + scores_at, 0.0f);
  });
  for (Index first = 0; first < length; first += KEYS) {
    fetch_after(keys + first * p.size, KEYS * p.size);
    for_queries([&](float* row, Index) { score(row, keys, first, length, p.size, row + scores_at); });
  }
  for_queries([&](float* row, Index) { softmax(row + scores_at, length); });
  for (Index first = 0; first < length; first += VALUES) {
    const T* block = values + first * p.value_size;
    const Index count = std::min(VALUES, length - first);
    fetch_after(block, count * p.value_size);
    for_queries([&](float* row, Index) { add_values(row + scores_at + first, block, count, p.value_size, row + total_at); });
  }
  for_queries([&](float* row, Index number) {
    for (Index j = 0; j < p.value_size; j += LANES) {
      p.output.store(number * p.value_size + j, load(row + total_at + j), p.value_size - j);
    }
  });
}

}  // namespace

extern "C" Status slot_attention(Index threads, Index slots, Index heads, Index kv_heads, Index places, Index size,
                                 Index value_size, Index are_queries_bf16, Index is_cache_bf16, void* queries,
                                 const void* keys, const void* values, const Index* lengths, float scale,
                                 void* output) {
  if (std::any_of(lengths, lengths + slots, [](Index length) { return length < 1; })) return BAD_INDEX;
  const Problem p{heads / kv_heads, kv_heads, places, size, value_size, {queries, are_queries_bf16},
                  {output, are_queries_bf16}, keys, values, lengths, scale};
  std::atomic<Index> next = 0;
  const bool fine = in_parallel(threads, [&](Index) {
    for (Index task; (task = next++) < slots * kv_heads;) is_cache_bf16 ? attend<Bf16>(p, task) : attend<float>(p, task);
  });
  return fine ? DONE : NO_MEMORY;
}
