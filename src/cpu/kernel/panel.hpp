// The online softmax of one panel of queries. Its result depends on no other panel, so neither on the schedule.
#pragma once

constexpr float kHiddenScore = -std::numeric_limits<float>::infinity();

// The weight of a row's best key. The usual one keeps small weights times values clear of subnormals, which are slow
// and inexact. Values beyond about 1e19 may then overflow; with the safe one, kMaxTokens values of any size cannot.
constexpr float kUsualUnit = 0x1p40F;
constexpr float kSafeUnit = 0.5F / kMaxTokens;

// Rounding errors grow with the length of a sum. So products are summed in runs of this many terms; and a result then
// over this many chunks, and then with compensation.
constexpr int kTerms = 64;
constexpr int kRecentChunks = 16;
// On a short row the unfused formula's sums are as short as ours, and by chance it could be twice as exact in float32.
// So there a row's first chunks are summed in shorter runs.
constexpr int kCarefulChunks = 2;
constexpr int kCarefulTerms = 16;

// scale = query_factor * gain. The first is zero or a signed power of two up to 1, so q takes it without rounding or
// overflow. The second is at least 1, and applies only after the largest score is subtracted.
struct Scale {
  float query_factor = 0;
  float gain = 1;
  float gain_in_base_two = 1;

  explicit Scale(float scale) {
    if (scale == 0) return;
    query_factor = std::copysign(std::ldexp(1.0F, std::min(std::ilogb(scale), 0)), scale);
    gain = scale / query_factor;
    gain_in_base_two = static_cast<float>(gain * std::numbers::log2e);
  }
};

// A chunk of keys and values as floats, and one panel's scores against them.
struct alignas(kCacheLine) Stage {
  std::array<float, kChunk * kRowStride> keys;  // also carries queries in and results out
  std::array<float, kChunk * kRowStride> values;
  std::array<Line, kChunk> scores;
};
static_assert(kPanel <= kChunk);

inline Line same_in_all_lanes(float value) {
  Line line;
  for (Vec& vector : line) vector = broadcast(value);
  return line;
}

inline std::array<float, kPanel> lanes_of(const Line& line) {
  std::array<float, kPanel> lanes{};
  std::memcpy(lanes.data(), &line, sizeof(line));
  return lanes;
}

class alignas(kCacheLine) Panel {
 public:
  void begin(const Problem& problem, const Tokens& queries, const Scale& scale, float unit, Stage& stage) {
    tokens_ = queries;
    dim_ = problem.dim;
    gain_ = scale.gain_in_base_two;
    unit_ = unit;
    chunks_ = 0;
    careful_chunks_ = problem.q.dtype == BLOCKSIEVE_FLOAT32 ? kCarefulChunks : 0;
    has_settled_ = false;
    // Finite, so that a hidden key's score of -inf is always infinitely far below it.
    best_ = same_in_all_lanes(std::numeric_limits<float>::lowest());
    std::fill_n(recent_.data(), sum_lines(), Line{});

    read_rows(problem.q, queries, stage.keys.data(), kPanel);
    const Vec factor = broadcast(scale.query_factor);
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      const float* rows = stage.keys.data() + kRowStride * kLanes * vector;
      for (int column = 0; column < dim_; column += kLanes) {
        Square square{};
        for (int lane = 0; lane < kLanes; ++lane) square[lane] = load(rows + lane * kRowStride + column) * factor;
        transpose(square);
        for (int lane = 0; lane < kLanes; ++lane) queries_[column + lane][vector] = square[lane];
      }
    }
  }

  // Takes in the chunk that the stage holds.
  void visit(const Walk& walk, int chunk, Stage& stage, Lookahead& lookahead) {
    const int first_key = chunk * kChunk;
    const int keys = std::min(walk.range().end(tokens_.first + tokens_.count - 1) - first_key, int{kChunk});
    if (keys <= 0) return;
    const std::span scores(stage.scores.data(), keys);
    score(stage.keys.data(), scores, lookahead);
    if (walk.is_edge(chunk)) hide_unseen(walk.range(), first_key, scores);
    const Line fade = weigh(scores);
    add_values(stage.values.data(), scores, fade, lookahead);
    if (++chunks_ % kRecentChunks == 0) settle();
  }

  // Writes out and lse, and tells whether all of out is finite.
  bool finish(const Problem& problem, const Scale& scale, Stage& stage) {
    if (has_settled_) settle();
    const Sums& sums = has_settled_ ? settled_ : recent_;

    Vec poison = broadcast(0);  // NaN once any result is not finite
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      // A query that sees any key has at least one unit; the others divide zero by it.
      const Vec denominator = max(broadcast(unit_), sums[kDenominator][vector]);
      float* rows = stage.keys.data() + kRowStride * kLanes * vector;
      for (int column = 0; column < dim_; column += kLanes) {
        Square square{};
        for (int lane = 0; lane < kLanes; ++lane) {
          square[lane] = sums[kFirstNumerator + column + lane][vector] / denominator;
          poison = multiply_add(square[lane], broadcast(0), poison);
        }
        transpose(square);
        for (int lane = 0; lane < kLanes; ++lane) store(rows + lane * kRowStride + column, square[lane]);
      }
    }
    write_rows(problem.out, tokens_, stage.keys.data());
    if (is_given(problem.lse)) write_lse(problem.lse, scale, sums[kDenominator]);
    return lanes_of(Line{poison}) == std::array<float, kPanel>{};
  }

  [[nodiscard]] Tokens queries() const { return tokens_; }

 private:
  // The sum of the weights, then the weighted sum of each column of v.
  static constexpr int kDenominator = 0;
  static constexpr int kFirstNumerator = 1;
  using Sums = std::array<Line, kFirstNumerator + kMaxDim>;

  [[nodiscard]] int sum_lines() const { return kFirstNumerator + round_up(dim_, kLanes); }

  [[nodiscard]] int terms_in_run() const { return chunks_ < careful_chunks_ ? kCarefulTerms : kTerms; }

  // unit * e^(scale * (score - best))
  [[nodiscard]] static Vec weight(Vec score, Vec best, float gain, float unit) {
    return scaled_exp2((score - best) * broadcast(gain), broadcast(unit));
  }

  void score(const float* keys, std::span<Line> scores, Lookahead& lookahead) const {
    const auto rows = static_cast<int>(scores.size());
    using Keys = Factors<kRowStride, 1>;
    const int run = terms_in_run();
    multiply(Keys{keys}, rows, queries_.data(), std::min(run, dim_), scores.data(), Replace{}, lookahead);
    for (int column = run; column < dim_; column += run) {
      multiply(Keys{keys + column}, rows, &queries_[column], std::min(run, dim_ - column), scores.data(), Add{},
               lookahead);
    }
  }

  void hide_unseen(const KeyRange& range, int first_key, std::span<Line> scores) const {
    for (int query = 0; query < tokens_.count; ++query) {
      for (size_t key = std::max(range.end(tokens_.first + query) - first_key, 0); key < scores.size(); ++key) {
        std::memcpy(reinterpret_cast<std::byte*>(&scores[key]) + query * sizeof(float), &kHiddenScore, sizeof(float));
      }
    }
  }

  // Turns scores into weights, and returns what the earlier sums shrink by.
  Line weigh(std::span<Line> scores) {
    constexpr size_t kRun = 8;  // weights that are summed apart, so that one large weight rounds few others
    const float gain = gain_;
    const float unit = unit_;
    Line best = best_;
    for (const Line& line : scores) {
      BLOCKSIEVE_UNROLL
      for (int vector = 0; vector < kPanelVectors; ++vector) best[vector] = max(line[vector], best[vector]);
    }
    Line total{};
    for (size_t first = 0; first < scores.size(); first += kRun) {
      Line run{};
      for (Line& line : scores.subspan(first, std::min(kRun, scores.size() - first))) {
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
      fade[vector] = weight(best_[vector], best[vector], gain, 1);
      recent_[kDenominator][vector] = multiply_add(recent_[kDenominator][vector], fade[vector], total[vector]);
    }
    best_ = best;
    return fade;
  }

  void add_values(const float* values, std::span<const Line> weights, const Line& fade, Lookahead& lookahead) {
    const auto keys = static_cast<int>(weights.size());
    const int run = terms_in_run();
    for (int key = 0; key < keys; key += run) {
      multiply(Factors<1, kRowStride>{values + key * kRowStride}, dim_, &weights[key], std::min(run, keys - key),
               &recent_[kFirstNumerator], FadeAndAdd{key == 0 ? fade : same_in_all_lanes(1)}, lookahead);
    }
  }

  // Adds the recent sums to the settled ones. What that rounds away stays recent.
  void settle() {
    if (!has_settled_) {
      std::fill_n(settled_.data(), sum_lines(), Line{});
      settled_best_ = best_;
      has_settled_ = true;
    }
    Line fade{};
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      fade[vector] = weight(settled_best_[vector], best_[vector], gain_, 1);
    }
    for (int line = 0; line < sum_lines(); ++line) {
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        const Vec earlier = settled_[line][vector] * fade[vector];
        const Vec sum = earlier + recent_[line][vector];
        recent_[line][vector] = recent_[line][vector] - (sum - earlier);
        settled_[line][vector] = sum;
      }
    }
    settled_best_ = best_;
  }

  void write_lse(const Tensor& lse, const Scale& scale, const Line& denominators) const {
    const std::array best = lanes_of(best_);
    const std::array sums = lanes_of(denominators);
    for (int query = 0; query < tokens_.count; ++query) {
      const double logarithm = double{best[query]} * scale.gain + std::log(double{sums[query]} / unit_);
      *element_at<float>(lse, tokens_.batch, tokens_.head, tokens_.first + query) = static_cast<float>(logarithm);
    }
  }

  std::array<Line, kMaxDim> queries_;
  Line best_;  // the largest score so far, which the recent sums are relative to
  Sums recent_;
  Line settled_best_;
  Sums settled_;
  Tokens tokens_;
  int dim_;
  float gain_;
  float unit_;
  int chunks_;
  int careful_chunks_;
  bool has_settled_;
};
