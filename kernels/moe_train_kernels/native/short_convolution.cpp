// A causal convolution of each channel with a few taps, within documents, and then SiLU.
#include "bfloat16.h"
#include "documents.h"
#include "team.h"

namespace {

constexpr Index USUAL_TAPS = 4;

// Calls `work(j, count, taps)` on each vector of channels. In the usual case the last two are constants.
template <class Work>
INLINE void for_vectors(Index channels, Index taps, Work work) {
  Index j = 0;
  if (taps == USUAL_TAPS) {
    for (; j + LANES <= channels; j += LANES) work(j, LANES, USUAL_TAPS);
  }
  for (; j < channels; j += LANES) work(j, channels - j, taps);
}

template <class T>
struct Convolution {
  Documents documents;
  Index channels, taps;
  const T* x;           // [tokens, channels]
  const float* weight;  // [taps, channels]. Row n is for the token n places back

  // The taps that stay within the token's document, looking back and looking ahead.
  Index taps_back(Index token) const {
    return std::min(taps, token + 1 - documents.first(documents.holding(token)));
  }
  Index taps_ahead(Index token) const {
    return std::min(taps, documents.first(documents.holding(token) + 1) - token);
  }

  INLINE Vec sum(Index token, Index j, Index count, Index reach) const {
    Vec total{};
    for (Index n = 0; n < reach; ++n) {
      total += load(weight + n * channels + j, count) * load(x + (token - n) * channels + j, count);
    }
    return total;
  }
};

// It takes a copy of `c`, as does `backward_run`, or each store would have its fields read again.
template <class T>
void forward_run(const Convolution<T> c, Index first, Index last, T* y) {
  for (Index token = first; token < last; ++token) {
    for_vectors(c.channels, c.taps_back(token), [&](Index j, Index count, Index reach) __attribute__((always_inline)) {
      const Vec total = c.sum(token, j, count, reach);
      store(y + token * c.channels + j, total * sigmoid(total), count);
    });
  }
}

// It goes backwards, from a little after `last`, with the gradients of the latest sums in a ring.
template <class T>
void backward_run(const Convolution<T> c, Index first, Index last, const T* grad_y, T* grad_x, float* grad_weight) {
  static thread_local Scratch memory;
  const Index width = round_up(c.channels, LANES);
  Index places = 1;  // a power of two, so that a mask finds a token's
  while (places < c.taps) places *= 2;
  float* ring = memory.take(places * width);
  const auto grad_sums = [=](Index token) { return ring + (token & (places - 1)) * width; };

  for (Index token = std::min(last + c.taps - 1, c.documents.tokens) - 1; token >= first; --token) {
    const Index row = token * c.channels;
    for_vectors(c.channels, c.taps_back(token), [&](Index j, Index count, Index reach) __attribute__((always_inline)) {
      store(grad_sums(token) + j, load(grad_y + row + j, count) * silu_slope(c.sum(token, j, count, reach)));
    });
    if (token >= last) continue;
    for_vectors(c.channels, c.taps_ahead(token), [&](Index j, Index count, Index reach) __attribute__((always_inline)) {
      const Vec own = load(c.x + row + j, count);
      Vec total{};
      for (Index n = 0; n < reach; ++n) {
        const Vec grad = load(grad_sums(token + n) + j);
        total += load(c.weight + n * c.channels + j, count) * grad;
        add_to(grad_weight + n * c.channels + j, own * grad, count);
      }
      store(grad_x + row + j, total, count);
    });
  }
}

template <class T>
Status forward(Index threads, const Convolution<T>& c, void* y) {
  if (!c.documents.cover_all_tokens()) return BAD_INDEX;
  const Index tokens = c.documents.tokens;
  return Status(over_runs(tokens, threads_for(tokens * c.channels, threads), [&](Index first, Index last, Index) {
    forward_run(c, first, last, static_cast<T*>(y));
  }));
}

template <class T>
Status backward(Index threads, const Convolution<T>& c, Index block, void* grad_y, void* grad_x, float* grad_weight) {
  if (!c.documents.cover_all_tokens()) return BAD_INDEX;
  const Index tokens = c.documents.tokens;
  return Status(over_runs(ceil_div(tokens, block), threads, [&](Index first, Index last, Index) {
    for (Index i = first; i < last; ++i) {
      backward_run(c, i * block, std::min(tokens, (i + 1) * block), static_cast<T*>(grad_y), static_cast<T*>(grad_x),
                   grad_weight + i * c.taps * c.channels);
    }
  }));
}

}  // namespace

extern "C" Status short_convolution(Index threads, Index tokens, Index documents, const std::int32_t* bounds,
                                    Index channels, Index taps, Index is_bf16, void* x, const float* weight,
                                    void* y) {
  const Documents packed{tokens, documents, bounds};
  if (is_bf16) return forward<Bf16>(threads, {packed, channels, taps, static_cast<Bf16*>(x), weight}, y);
  return forward<float>(threads, {packed, channels, taps, static_cast<float*>(x), weight}, y);
}

// `grad_weight` is zeroed, with a weight's worth for each `block` tokens. The caller adds those up.
extern "C" Status short_convolution_backward(Index threads, Index tokens, Index documents,
                                             const std::int32_t* bounds, Index channels, Index taps,
                                             Index is_bf16, void* x, const float* weight, Index block,
                                             void* grad_y, void* grad_x, float* grad_weight) {
  const Documents packed{tokens, documents, bounds};
  if (is_bf16) {
    return backward<Bf16>(threads, {packed, channels, taps, static_cast<Bf16*>(x), weight}, block, grad_y, grad_x, grad_weight);
  }
  return backward<float>(threads, {packed, channels, taps, static_cast<float*>(x), weight}, block, grad_y, grad_x, grad_weight);
}
