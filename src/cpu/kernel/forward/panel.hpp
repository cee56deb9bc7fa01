// The online softmax of one panel of queries. Its result depends on no other panel, so neither on the schedule.
#pragma once

// With this as the weight of a row's best key, kMaxTokens values of any size cannot overflow.
constexpr float kSafeUnit = 0.5F / kMaxTokens;

template <typename Products>
class alignas(kCacheLine) Panel {
 public:
  void begin(const Problem& problem, const Tokens& queries, const Scale& scale, float unit, Products& products) {
    tokens_ = queries;
    dim_ = problem.dim;
    gain_ = scale.gain_in_base_two;
    unit_ = unit;
    chunks_ = 0;
    has_settled_ = false;
    has_pooled_ = false;
    best_ = same_in_all_lanes(kNoBestScore);
    std::fill_n(recent_.data(), sum_lines(), Line{});
    products.read_queries(problem, queries, scale.factor, queries_);
  }

  // Comes before each pooled chunk. From the first on, the weights so far only fade.
  void begin_pooled() {
    if (has_pooled_) return;
    has_pooled_ = true;
    kept_best_ = best_;
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      kept_sum_[vector] = recent_[kExactSum][vector];
      if (!has_settled_) continue;
      const Vec fade = weight(settled_best_[vector], best_[vector], gain_, broadcast(1));
      kept_sum_[vector] = multiply_add(settled_[kExactSum][vector], fade, kept_sum_[vector]);
    }
  }

  // Takes in the chunk that `products` has read.
  void visit(const Problem& problem, const Sight& sight, const Modifier& modifier, const Products& products,
             ChunkLines& scores, Lookahead& lookahead) {
    if (sight.is_empty()) return;
    products.score(problem, sight, chunks_, queries_, scores, lookahead);
    modifier.add_bias(sight, scores);
    sight.hide(scores, kHiddenScore);
    const Line fade = weigh(sight.of(scores));
    modifier.drop(sight, scores);
    products.add_weighted(problem, sight, chunks_, scores, fade, recent_.data(), lookahead);
    if (++chunks_ % kRecentChunks == 0) settle();
  }

  // Writes out and lse, and tells whether all of out is finite.
  bool finish(const Problem& problem, const Scale& scale, Stage& stage) {
    if (has_settled_) settle();
    const Sums& sums = has_settled_ ? settled_ : recent_;
    if (is_given(problem.lse)) write_lse(problem.lse, scale, sums[kExactSum]);
    if (is_given(problem.chunks.shares)) write_pooled_shares(problem.chunks.shares, sums[kExactSum]);
    return write_lines(problem.out, tokens_, stage, [&](int column, int vector) {
      // A query that sees any key has at least one unit; the others divide zero by it.
      return sums[kFirstNumerator + column][vector] / max(broadcast(unit_), sums[kDenominator][vector]);
    });
  }

  [[nodiscard]] const Tokens& rows() const { return tokens_; }

 private:
  // The sums of the weights, then the weighted sum of each column of v.
  static constexpr int kExactSum = 0;
  static constexpr int kFirstNumerator = Products::kWeightSums;
  static constexpr int kDenominator = kFirstNumerator - 1;
  using Sums = std::array<Line, kFirstNumerator + kMaxDim>;

  [[nodiscard]] int sum_lines() const { return kFirstNumerator + round_up(dim_, Products::kColumnStep); }

  // Turns scores into weights, and returns what the earlier sums shrink by.
  Line weigh(std::span<Line> scores) {
    const float gain = gain_;
    const Line best = best_of(scores, best_);
    const Line total = Products::weigh(scores, best, gain, unit_);
    Line fade{};
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      fade[vector] = weight(best_[vector], best[vector], gain, broadcast(1));
      recent_[kExactSum][vector] = multiply_add(recent_[kExactSum][vector], fade[vector], total[vector]);
    }
    best_ = best;
    return fade;
  }

  // Adds the recent sums to the settled ones.
  void settle() {
    if (!has_settled_) {
      std::fill_n(settled_.data(), sum_lines(), Line{});
      settled_best_ = best_;
      has_settled_ = true;
    }
    Line fade{};
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      fade[vector] = weight(settled_best_[vector], best_[vector], gain_, broadcast(1));
    }
    for (int line = 0; line < sum_lines(); ++line) {
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        settled_[line][vector] = absorb(settled_[line][vector] * fade[vector], recent_[line][vector]);
      }
    }
    settled_best_ = best_;
  }

  void write_lse(const Tensor& lse, const Scale& scale, const Line& denominators) const {
    const Lanes best = lanes_of(best_);
    const Lanes sums = lanes_of(denominators);
    for (int query = 0; query < tokens_.count; ++query) {
      const double logarithm = double{best[query]} * scale.gain + std::log(double{sums[query]} / unit_);
      *element_at<float>(lse, tokens_.slab, tokens_.head, tokens_.first + query) = static_cast<float>(logarithm);
    }
  }

  void write_pooled_shares(const Tensor& shares, const Line& denominators) const {
    Line kept{};
    for (int vector = 0; has_pooled_ && vector < kPanelVectors; ++vector) {
      kept[vector] = weight(kept_best_[vector], best_[vector], gain_, kept_sum_[vector]) / denominators[vector];
    }
    const Lanes of_kept = lanes_of(kept);
    for (int query = 0; query < tokens_.count; ++query) {
      *element_at<float>(shares, tokens_.slab, tokens_.head, tokens_.first + query) =
          has_pooled_ ? std::fmax(1 - of_kept[query], 0.0F) : 0;
    }
  }

  typename Products::Queries queries_;
  Line best_;  // the largest score so far, which the recent sums are relative to
  Sums recent_;
  Line settled_best_;
  Sums settled_;
  Line kept_best_;  // these two as they were before the first pooled chunk
  Line kept_sum_;
  Tokens tokens_;
  int dim_;
  float gain_;
  float unit_;
  int chunks_;
  bool has_settled_;
  bool has_pooled_;
};
