// A causal convolution of each channel with a few taps, within documents, and then SiLU.
#include "bfloat16.h"
#include "documents.h"
#include "team.h"

namespace {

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

  INLINE Vec input(Index token, Index j) const { return load(x + token * channels + j, channels - j); }
  INLINE Vec tap(Index n, Index j) const { return load(weight + n * channels + j, channels - j); }

  INLINE Vec sum(Index token, Index reach, Index j) const {
    Vec total{};
    for (Index n = 0; n < reach; ++n) total += tap(n, j) * input(token - n, j);
    return total;
  }

  void forward(Index first, Index last, T* y) const {
    for (Index token = first; token < last; ++token) {
      const Index reach = taps_back(token);
      for (Index j = 0; j < channels; j += LANES) {
        const Vec total = sum(token, reach, j);
        store(y + token * channels + j, total * sigmoid(total), channels - j);
      }
    }
  }

  // It goes backwards, from a little after `last`, with the gradients of the latest sums in a ring.
  void backward(Index first, Index last, const T* grad_y, T* grad_x, float* grad_weight) const {
    static thread_local Scratch memory;
    const Index width = round_up(channels, LANES);
    float* ring = memory.take(taps * width);
    std::vector<float*> grad_sums(taps);  // of this token and the next ones
    for (Index n = 0; n < taps; ++n) grad_sums[n] = ring + n * width;

    for (Index token = std::min(last + taps - 1, documents.tokens) - 1; token >= first; --token) {
      std::rotate(grad_sums.begin(), grad_sums.end() - 1, grad_sums.end());
      const Index back = taps_back(token), ahead = taps_ahead(token);
      for (Index j = 0; j < channels; j += LANES) {
        const Vec grad = load(grad_y + token * channels + j, channels - j);
        store(grad_sums[0] + j, grad * silu_slope(sum(token, back, j)));
      }
      if (token >= last) continue;
      for (Index j = 0; j < channels; j += LANES) {
        const Vec own = input(token, j);
        Vec total{};
        for (Index n = 0; n < ahead; ++n) {
          const Vec grad = load(grad_sums[n] + j);
          total += tap(n, j) * grad;
          add_to(grad_weight + n * channels + j, own * grad, channels - j);
        }
        store(grad_x + token * channels + j, total, channels - j);
      }
    }
  }
};

template <class T>
Status forward(Index threads, const Convolution<T>& c, void* y) {
  if (!c.documents.cover_all_tokens()) return BAD_INDEX;
  const Index tokens = c.documents.tokens;
  return Status(over_runs(tokens, threads_for(tokens * c.channels, threads), [&](Index first, Index last, Index) {
    c.forward(first, last, static_cast<T*>(y));
  }));
}

template <class T>
Status backward(Index threads, const Convolution<T>& c, Index block, void* grad_y, void* grad_x, float* grad_weight) {
  if (!c.documents.cover_all_tokens()) return BAD_INDEX;
  const Index tokens = c.documents.tokens;
  return Status(over_runs(ceil_div(tokens, block), threads, [&](Index first, Index last, Index) {
    for (Index i = first; i < last; ++i) {
      c.backward(i * block, std::min(tokens, (i + 1) * block), static_cast<T*>(grad_y), static_cast<T*>(grad_x),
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
