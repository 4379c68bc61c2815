// An expert's elementwise step, as variants.py describes it.
#pragma once

#include "bfloat16.h"

// A function's value, and its derivative.
struct Curve {
  Vec value, slope;
};

// Near 0 by its series, since the difference of exponentials loses digits there.
INLINE Vec tanh(Vec x) {
  const Vec square = x * x;
  Vec series = splat(62.0f / 2835);
  for (float coefficient : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) {
    series = series * square + coefficient;
  }
  return square < 0.09f ? x * series : 2.0f * sigmoid(2.0f * x) - 1.0f;
}

// The normal distribution function to 1e-7, by Abramowitz and Stegun's formula 26.2.17.
INLINE Curve normal(Vec x) {
  const Vec density = 0.398942280f * exp(-0.5f * x * x);
  const Vec t = 1.0f / (1.0f + 0.2316419f * (x < 0.0f ? -x : x));
  Vec series = splat(1.330274429f);
  for (float coefficient : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f}) {
    series = series * t + coefficient;
  }
  const Vec tail = density * series * t;
  return {x < 0.0f ? tail : 1.0f - tail, density};
}

INLINE Curve logistic(Curve x) {
  const Vec open = sigmoid(x.value);
  return {open, open * (1.0f - open) * x.slope};
}

INLINE Curve clamped(Curve x, float low, float high) {
  const IntVec below = x.value < low, above = x.value > high;
  return {below ? splat(low) : above ? splat(high) : x.value, below | above ? Vec{} : x.slope};
}

INLINE Curve capped(Curve x, float cap) {
  const Vec bent = tanh(x.value / cap);
  return {cap * bent, (1.0f - bent * bent) * x.slope};
}

// The layout of `Variant.numbers()`.
struct Variant {
  enum Activation { SILU, GELU, GELU_TANH, RELU, RELU2 };

  float activation = SILU, alpha = 1, limit = 0, clamps_after = 0, gate_cap = 0, up_cap = 0;
  float up_offset = 0, gated = 1, interleaved = 0, transposed = 0, biased = 0;

  bool is_plain() const {
    constexpr Variant plain;
    return !std::memcmp(this, &plain, sizeof plain);
  }

  // Every activation is x times this.
  INLINE Curve opening(Vec x) const {
    switch (int(activation)) {
      case SILU: return logistic({alpha * x, splat(alpha)});
      case GELU: return normal(x);
      case GELU_TANH:
        return logistic({x * (1.595769122f + 0.071354816f * x * x), 1.595769122f + 0.214064449f * x * x});
      case RELU: return {x > 0.0f ? splat(1) : Vec{}, Vec{}};
      default: return {x > 0.0f ? x : Vec{}, x > 0.0f ? splat(1) : Vec{}};
    }
  }

  INLINE Curve gate(Vec h) const {
    Curve x{h, splat(1)};
    if (limit && !clamps_after) x = clamped(x, -INFINITY, limit);
    const Curve open = opening(x.value), factor = gate_cap ? capped(x, gate_cap) : x;
    x = {factor.value * open.value, factor.slope * open.value + factor.value * open.slope * x.slope};
    return limit && clamps_after ? clamped(x, -INFINITY, limit) : x;
  }

  INLINE Curve up(Vec h) const {
    if (!gated) return {splat(1), Vec{}};
    Curve x{h, splat(1)};
    if (limit) x = clamped(x, -limit, limit);
    if (up_cap) x = capped(x, up_cap);
    return {up_offset ? x.value + up_offset : x.value, x.slope};
  }

  // The gate and up values from the j-th on, in a row of H that has n of each.
  template <class T>
  INLINE void read(const T* h, Index n, Index j, Vec& gate, Vec& up) const {
    if (!interleaved) {
      gate = load(h + j, n - j), up = gated ? load(h + n + j, n - j) : Vec{};
      return;
    }
    float pairs[2 * LANES];
    for (Index at : {Index(0), LANES}) store(pairs + at, load(h + 2 * j + at, 2 * (n - j) - at));
    for (Index lane = 0; lane < LANES; ++lane) gate[lane] = pairs[2 * lane], up[lane] = pairs[2 * lane + 1];
  }

  template <class T>
  INLINE void write(T* h, Index n, Index j, Vec gate, Vec up) const {
    if (!interleaved) {
      store(h + j, gate, n - j);
      if (gated) store(h + n + j, up, n - j);
      return;
    }
    float pairs[2 * LANES];
    for (Index lane = 0; lane < LANES; ++lane) pairs[2 * lane] = gate[lane], pairs[2 * lane + 1] = up[lane];
    for (Index at : {Index(0), LANES}) store(h + 2 * j + at, load(pairs + at), 2 * (n - j) - at);
  }
};

// For one slot.
template <class T>
void activate(const Variant v, Index n, float scale, const T* h, T* activation) {
  for (Index j = 0; j < n; j += LANES) {
    Vec gate{}, up{};
    v.read(h, n, j, gate, up);
    store(activation + j, scale * v.gate(gate).value * v.up(up).value, n - j);
  }
}

// Where G must stand in the row that gets dH, so that it is read before it is overwritten.
INLINE Index place_of_g(const Variant& v, Index n) { return v.interleaved ? n : 0; }

// For one slot. `grad` holds G, and gets dH. Returns the gradient of the routing weight.
template <class T>
INLINE float activate_backward(const Variant v, Index n, float scale, const T* h, T* grad,
                               T* activation) {
  Vec dot{};
  for (Index j = 0; j < n; j += LANES) {
    Vec first{}, second{};
    v.read(h, n, j, first, second);
    const Vec g = load(grad + place_of_g(v, n) + j, n - j);
    const Curve gate = v.gate(first), up = v.up(second);
    dot += g * gate.value * up.value;
    store(activation + j, scale * gate.value * up.value, n - j);
    v.write(grad, n, j, scale * g * up.value * gate.slope, scale * g * gate.value * up.slope);
  }
  return sum_lanes(dot);
}
