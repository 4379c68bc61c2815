// Packed documents, as their bounds give them: where each starts among all tokens, and their end.
#pragma once

#include "vectors.h"

struct Documents {
  Index tokens, count;
  const std::int32_t* bounds;  // [count + 1]

  Index first(Index document) const { return bounds[document]; }
  Index length(Index document) const { return bounds[document + 1] - bounds[document]; }

  bool cover_all_tokens() const {
    return bounds[0] == 0 && bounds[count] == tokens && std::is_sorted(bounds, bounds + count + 1);
  }

  Index holding(Index token) const {
    return std::upper_bound(bounds, bounds + count + 1, token) - bounds - 1;
  }
};
