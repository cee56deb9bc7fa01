// What the backward pass does alike for a panel of queries and for a panel of keys.
#pragma once

// For each pair of a panel and a chunk: q . k with its bias, and d_out . v after dropout, which is the gradient of the
// pair's weight.
struct Pairing {
  ChunkLines scores;
  ChunkLines d_weights;
};

// A panel's q and d_out, or its k and v. A pair gets the same bits from either side, so the statistics that come from
// one fit the other exactly.
class Operands {
 public:
  void read(const Backward& pass, const Tensor& first, const Tensor& second, const Tokens& tokens, Stage& stage) {
    dim_ = pass.dim;
    terms_ = pass.q.dtype == BLOCKSIEVE_FLOAT32 ? kFloatTerms : kTerms;
    read_lines(first, tokens, Scale(pass.scale).factor, stage, first_.data());
    read_lines(second, tokens, 1, stage, second_.data());
  }

  void pair_up(const Sight& sight, const Modifier& modifier, const Stage& stage, Pairing& pairing,
               Lookahead& lookahead) const {
    sight.pair_up(first_.data(), stage.first, dim_, terms_, pairing.scores, lookahead);
    sight.pair_up(second_.data(), stage.second, dim_, terms_, pairing.d_weights, lookahead);
    modifier.add_bias(sight, pairing.scores);
    modifier.drop(sight, pairing.d_weights);
  }

 private:
  static constexpr int kFloatTerms = 32;

  std::array<Line, kMaxDim> first_;
  std::array<Line, kMaxDim> second_;
  int dim_;
  int terms_;
};

// RowStatistics in lanes.
struct Softmax {
  Vec best;
  Vec best_weight;  // times the unit
  Vec mean;
  Vec offset;

  [[nodiscard]] Vec weight_of(Vec score, float gain) const { return weight(score, best, gain, best_weight); }
  [[nodiscard]] Vec d_score(Vec own_weight, Vec d_weight) const { return own_weight * (d_weight - mean + offset); }
};

// One gradient of a panel: a weighted sum of any number of chunks' tokens.
class GradientSum {
 public:
  void clear(const Backward& pass) {
    dim_ = pass.dim;
    dtype_ = pass.q.dtype;
    chunks_ = 0;
    std::fill_n(recent_.data(), round_up(dim_, kLanes), Line{});
    std::fill_n(settled_.data(), round_up(dim_, kLanes), Line{});
  }

  void add(const Sight& sight, const ChunkLines& weights, const Stage::Rows& tokens, Lookahead& lookahead) {
    sight.add_weighted(weights, tokens, dim_, terms_in_run(dtype_, chunks_), same_in_all_lanes(1), recent_.data(),
                       lookahead);
    if (++chunks_ % kRecentChunks != 0) return;
    for (int column = 0; column < dim_; ++column) {
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        settled_[column][vector] = absorb(settled_[column][vector], recent_[column][vector]);
      }
    }
  }

  // Writes sum / unit * scale, and tells whether all of that is finite.
  bool write(const Tensor& gradient, const Tokens& tokens, float unit, float scale, Stage& stage) const {
    return write_lines(gradient, tokens, stage, [&](int column, int vector) {
      return (settled_[column][vector] + recent_[column][vector]) * broadcast(1 / unit) * broadcast(scale);
    });
  }

 private:
  std::array<Line, kMaxDim> recent_;
  std::array<Line, kMaxDim> settled_;
  int64_t chunks_;
  int dim_;
  int32_t dtype_;
};

// Calls `sweep(panels, unit)`, which sums the panels' gradients, and writes them. A panel whose sums overflowed is
// swept again with weights of their true size.
template <typename GradientPanel, typename Sweep>
void write_gradients(const Backward& pass, std::span<GradientPanel> panels, Stage& stage, const Sweep& sweep) {
  sweep(panels, kUsualUnit);
  for (GradientPanel& panel : panels) {
    if (panel.write(pass, stage)) continue;
    sweep(std::span(&panel, 1), 1.0F);
    panel.write(pass, stage);
  }
}
