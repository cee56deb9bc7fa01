// The online softmax of one panel of queries. Its result depends on no other panel, so neither on the schedule.
#pragma once

// With this as the weight of a row's best key, kMaxTokens values of any size cannot overflow.
constexpr float kSafeUnit = 0.5F / kMaxTokens;

class alignas(kCacheLine) Panel {
 public:
  void begin(const Problem& problem, const Tokens& queries, const Scale& scale, float unit, Stage& stage) {
    tokens_ = queries;
    dim_ = problem.dim;
    dtype_ = problem.q.dtype;
    gain_ = scale.gain_in_base_two;
    unit_ = unit;
    chunks_ = 0;
    has_settled_ = false;
    best_ = same_in_all_lanes(kNoBestScore);
    std::fill_n(recent_.data(), sum_lines(), Line{});
    read_lines(problem.q, queries, scale.factor, stage, queries_.data());
  }

  // Takes in the chunk whose keys and values the stage holds.
  void visit(const Sight& sight, const Modifier& modifier, const Stage& stage, ChunkLines& scores,
             Lookahead& lookahead) {
    if (sight.is_empty()) return;
    const int terms = terms_in_run(dtype_, chunks_);
    sight.pair_up(queries_.data(), stage.first, dim_, terms, scores, lookahead);
    modifier.add_bias(sight, scores);
    sight.hide(scores, kHiddenScore);
    const Line fade = weigh(sight.of(scores));
    modifier.drop(sight, scores);
    sight.add_weighted(scores, stage.second, dim_, terms, fade, &recent_[kFirstNumerator], lookahead);
    if (++chunks_ % kRecentChunks == 0) settle();
  }

  // Writes out and lse, and tells whether all of out is finite.
  bool finish(const Problem& problem, const Scale& scale, Stage& stage) {
    if (has_settled_) settle();
    const Sums& sums = has_settled_ ? settled_ : recent_;
    if (is_given(problem.lse)) write_lse(problem.lse, scale, sums[kDenominator]);
    return write_lines(problem.out, tokens_, stage, [&](int column, int vector) {
      // A query that sees any key has at least one unit; the others divide zero by it.
      return sums[kFirstNumerator + column][vector] / max(broadcast(unit_), sums[kDenominator][vector]);
    });
  }

  [[nodiscard]] const Tokens& rows() const { return tokens_; }

 private:
  // The sum of the weights, then the weighted sum of each column of v.
  static constexpr int kDenominator = 0;
  static constexpr int kFirstNumerator = 1;
  using Sums = std::array<Line, kFirstNumerator + kMaxDim>;

  [[nodiscard]] int sum_lines() const { return kFirstNumerator + round_up(dim_, kLanes); }

  // Turns scores into weights, and returns what the earlier sums shrink by.
  Line weigh(std::span<Line> scores) {
    const float gain = gain_;
    const Vec unit = broadcast(unit_);
    const Line best = best_of(scores, best_);
    Line total{};
    for (size_t first = 0; first < scores.size(); first += kWeightsInRun) {
      Line run{};
      for (Line& line : scores.subspan(first, std::min(kWeightsInRun, scores.size() - first))) {
        BLOCKSIEVE_UNROLL
        for (int vector = 0; vector < kPanelVectors; ++vector) {
          line[vector] = weight(line[vector], best[vector], gain, unit);
          run[vector] = run[vector] + line[vector];
        }
      }
      for (int vector = 0; vector < kPanelVectors; ++vector) total[vector] = total[vector] + run[vector];
    }
    Line fade{};
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      fade[vector] = weight(best_[vector], best[vector], gain, broadcast(1));
      recent_[kDenominator][vector] = multiply_add(recent_[kDenominator][vector], fade[vector], total[vector]);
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

  std::array<Line, kMaxDim> queries_;
  Line best_;  // the largest score so far, which the recent sums are relative to
  Sums recent_;
  Line settled_best_;
  Sums settled_;
  Tokens tokens_;
  int dim_;
  int32_t dtype_;
  float gain_;
  float unit_;
  int chunks_;
  bool has_settled_;
};
