// A narrow output layer and its cross-entropy, with both gradients. No logit is ever stored.
//
// Each thread takes a run of the classes, and all take a chunk of the scored tokens at a time.
// A token's odds are exp(logit - reference). Its reference is its target's logit, which is known
// beforehand, so a tile of logits turns into odds while it is in registers. The softmax's division
// comes last, and is applied to the narrow operands.
#include <deque>

#include "grid.h"
#include "product.h"
#include "team.h"

namespace {

template <class T>
constexpr Index TOKENS = 128 * PER_CELL<T>;  // of a chunk
template <class T>
constexpr Index CLASSES = 96 * PER_CELL<T>;  // of a block, which stays in cache
constexpr double HIGHEST_ODDS = 1e20;        // beyond which the highest logit becomes the reference

template <class T>
struct Problem {
  Index width, classes;
  const T *hidden, *weight;
  float *losses, *grad_hidden, *grad_weight;  // the gradients may be null
};

// Its arrays are padded to whole panels, with tokens whose odds are all zero.
template <class T>
struct Chunk {
  Index count;
  const Index* tokens;
  std::int32_t targets[TOKENS<T>];
  float target_logits[TOKENS<T>], references[TOKENS<T>];
  float against[TOKENS<T>];  // the summed odds of the classes other than the target
  float scales[TOKENS<T>];   // which turn odds into probabilities

  Index padded_count() const { return round_up(count, PANEL); }
};

// One thread's classes. Its matrices have a column for each token.
template <class T>
class Share {
 public:
  double against[TOKENS<T>];  // as the chunk's, for these classes
  float highest[TOKENS<T>];   // of the logits
  Grid<float> mixed{0, TOKENS<T>};  // the classes' rows, summed by their odds: [width][tokens]

  Share(const Problem<T>& p, Index first, Index last) : p_(p), first_(first), last_(last) {}

  // Finds the odds of all but the targets, and the three results above.
  void score(const Chunk<T>& chunk) {
    if (!packed_hidden_) allocate();
    const Index width = p_.width, columns = chunk.padded_count();
    pack_columns(packed_hidden_, width, chunk.count, [&](Index j) { return p_.hidden + chunk.tokens[j] * width; });
    std::fill_n(against, columns, 0);
    std::fill_n(highest, columns, -INFINITY);
    if (p_.grad_hidden) mixed.reset(width);
    for (Index top = first_; top < last_; top += CLASSES<T>) {
      const Index count = std::min(CLASSES<T>, last_ - top);
      weights_.gather(count, width, [&](Index i) { return p_.weight + (top + i) * width; });
      const auto odds = odds_.lines(p_.grad_weight ? top - first_ : 0);
      score_block(chunk, top, count, odds);
      if (!p_.grad_hidden) continue;
      pack_rows(packed_odds_, count, columns, odds);
      transposed_product(width, count, columns, weights_.lines(), packed_odds_, mixed.lines(), true);
    }
  }

  void add_weight_gradient(const Chunk<T>& chunk) {
    const Index width = p_.width;
    for (Index j = 0; j < chunk.count; ++j) {
      const T* row = p_.hidden + chunk.tokens[j] * width;
      for (Index k = 0; k < width; k += LANES) store(scaled_[j] + k, load(row + k, width - k) * chunk.scales[j]);
      const Index target = chunk.targets[j];
      if (target >= first_ && target < last_) store(odds_[target - first_] + j, splat(-chunk.against[j]), 1);
    }
    pack_rows(packed_hidden_, chunk.count, width, scaled_.lines());
    for (Index top = first_; top < last_; top += CLASSES<T>) {
      const Index count = std::min(CLASSES<T>, last_ - top), next = top + count - first_;
      const Index ahead = odds_[std::min(next + count, last_ - first_)] - odds_[next];
      product_into(count, chunk.count, width, odds_.lines(top - first_), packed_hidden_,
                   [&](Index i) { return p_.grad_weight + (top + i) * width; }, true,
                   Lookahead{}.with(odds_[next], ahead));
    }
  }

 private:
  // On the thread that uses it. Only the weight's gradient needs the odds of more than one block.
  void allocate() {
    odds_.reset(round_up(p_.grad_weight ? last_ - first_ : CLASSES<T>, CLASSES<T>));
    weights_.reset(CLASSES<T>);
    scaled_.reset(TOKENS<T>);
    const Index size = std::max(packed_size<T>(p_.width, TOKENS<T>), packed_size<T>(TOKENS<T>, p_.width));
    packed_hidden_ = memory_.take(size + packed_size<T>(CLASSES<T>, TOKENS<T>));
    packed_odds_ = packed_hidden_ + size;
  }

  template <class Odds>
  void score_block(const Chunk<T>& chunk, Index top, Index count, Odds odds) {
    alignas(64) float sums[TOKENS<T>] = {};
    const auto take = [&](Index i, Index j, Vec logits) __attribute__((always_inline)) {
      const IntVec is_target = read_as<IntVec>(chunk.targets + j) == std::int32_t(top + i);
      const Vec own = is_target ? Vec{} : exp(logits - load(chunk.references + j)), best = load(highest + j);
      store(odds(i) + j, own);
      add_to(sums + j, own);
      store(highest + j, logits > best ? logits : best);
    };
    const Index ahead = std::min(CLASSES<T>, last_ - top - count) * p_.width;
    product(count, p_.width, chunk.padded_count(), weights_.lines(), packed_hidden_,
            [&](Index i, Index j) { return odds(i) + j; },
            [&](Index i, Index j, Vec left, Vec right) __attribute__((always_inline)) {
      take(i, j, left);
      take(i, j + LANES, right);
    }, Lookahead{}.with(p_.weight + (top + count) * p_.width, ahead));
    for (Index j = 0; j < chunk.count; ++j) against[j] += sums[j];
  }

  const Problem<T>& p_;
  const Index first_, last_;
  Grid<T> odds_{0, TOKENS<T>}, weights_{0, p_.width}, scaled_{0, p_.width};
  Scratch memory_;
  float *packed_hidden_ = nullptr, *packed_odds_ = nullptr;
};

template <class T>
class Loss {
 public:
  Loss(const Problem<T>& p, Index threads) : p_(p), parts_(std::min(threads, ceil_div(p.classes, CLASSES<T>))) {
    for (Index part = 0; part < parts_; ++part) {
      shares_.emplace_back(p, p.classes * part / parts_, p.classes * (part + 1) / parts_);
    }
  }

  // Returns false if memory ran out.
  bool run(const Index* tokens, Index count, const Index* targets) {
    begin(tokens, count, targets);
    if (!score() || (raise_references() && !score())) return false;
    normalise();
    return over_runs(ceil_div(count, LANES), parts_, [&](Index first, Index last, Index part) {
      if (p_.grad_hidden) write_hidden_gradient(first * LANES, std::min(count, last * LANES));
      if (p_.grad_weight) shares_[part].add_weight_gradient(chunk_);
    });
  }

 private:
  void begin(const Index* tokens, Index count, const Index* targets) {
    chunk_.count = count;
    chunk_.tokens = tokens;
    std::fill_n(chunk_.targets, TOKENS<T>, -1);
    std::fill_n(chunk_.references, TOKENS<T>, INFINITY);
    for (Index j = 0; j < count; ++j) {
      chunk_.targets[j] = targets[tokens[j]];
      const float logit = dot(p_.hidden + tokens[j] * p_.width, target_row(j), p_.width);
      chunk_.references[j] = chunk_.target_logits[j] = logit;
    }
  }

  const T* target_row(Index j) const { return p_.weight + chunk_.targets[j] * p_.width; }

  bool score() {
    return in_parallel(parts_, [&](Index part) { shares_[part].score(chunk_); });
  }

  double against(Index j) const {
    double sum = 0;
    for (const Share<T>& share : shares_) sum += share.against[j];
    return sum;
  }

  // Returns whether any token's odds are too high, so that the chunk must be scored again.
  bool raise_references() {
    bool has_raised = false;
    for (Index j = 0; j < chunk_.count; ++j) {
      if (!(against(j) > HIGHEST_ODDS)) continue;
      for (const Share<T>& share : shares_) chunk_.references[j] = std::max(chunk_.references[j], share.highest[j]);
      has_raised = true;
    }
    return has_raised;
  }

  void normalise() {
    for (Index j = 0; j < chunk_.count; ++j) {
      const double shortfall = double(chunk_.references[j]) - chunk_.target_logits[j];
      const double total = against(j) + std::exp(-shortfall);
      p_.losses[chunk_.tokens[j]] = shortfall + std::log(total);
      chunk_.against[j] = against(j);
      chunk_.scales[j] = 1 / total;
    }
  }

  void write_hidden_gradient(Index first, Index last) const {
    const Index width = p_.width;
    const auto mixed = [&](Index k, Index j) {
      Vec sum{};
      for (const Share<T>& share : shares_) sum += load(share.mixed[k] + j);
      return sum;
    };
    for_columns(width, first, last, mixed, [&](Index j, Index k, Vec others) {
      const Vec grad = (others - chunk_.against[j] * load(target_row(j) + k, width - k)) * chunk_.scales[j];
      store(p_.grad_hidden + chunk_.tokens[j] * width + k, grad, width - k);
    });
  }

  const Problem<T>& p_;
  const Index parts_;
  std::deque<Share<T>> shares_;  // which never moves them
  Chunk<T> chunk_;
};

}  // namespace

// A negative target means that the token is not scored. The three results start as zeros.
extern "C" bool output_loss(Index threads, Index is_bf16, Index tokens, Index width, Index classes,
                            Index chunk_size, void* hidden, void* weight, const Index* targets, float* losses,
                            float* grad_hidden, float* grad_weight) try {
  std::vector<Index> scored;
  for (Index token = 0; token < tokens; ++token) {
    if (targets[token] >= 0) scored.push_back(token);
  }
  const auto run = [&](auto element) {
    using T = decltype(element);
    const Problem<T> p{width, classes, (T*)hidden, (T*)weight, losses, grad_hidden, grad_weight};
    Loss<T> loss(p, threads);
    const Index count = scored.size(), size = std::min(chunk_size, TOKENS<T>);
    for (Index first = 0; first < count; first += size) {
      if (!loss.run(scored.data() + first, std::min(size, count - first), targets)) return false;
    }
    return true;
  };
  return is_bf16 ? run(Bf16()) : run(float());
} catch (const std::bad_alloc&) {
  return false;
}
