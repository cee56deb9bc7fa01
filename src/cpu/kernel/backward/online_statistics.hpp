// The statistics of a panel of queries: its online softmax, with d_weights in the place of values.
#pragma once

class Survey {
 public:
  void clear() {
    best_ = same_in_all_lanes(kNoBestScore);
    weights_ = {};
    products_ = {};
  }

  void add(std::span<const Line> scores, std::span<const Line> d_weights, float gain) {
    const Line best = best_of(scores, best_);
    Line weights{};
    Line products{};
    for (size_t first = 0; first < scores.size(); first += kWeightsInRun) {
      Line run_weights{};
      Line run_products{};
      for (size_t key = first; key < std::min(first + kWeightsInRun, scores.size()); ++key) {
        BLOCKSIEVE_UNROLL
        for (int vector = 0; vector < kPanelVectors; ++vector) {
          const Vec own = weight(scores[key][vector], best[vector], gain, broadcast(1));
          run_weights[vector] = run_weights[vector] + own;
          run_products[vector] = multiply_add(own, d_weights[key][vector], run_products[vector]);
        }
      }
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        weights[vector] = weights[vector] + run_weights[vector];
        products[vector] = products[vector] + run_products[vector];
      }
    }
    fade_to(best, gain);
    add_lanes(weights, weights_);
    add_lanes(products, products_);
  }

  [[nodiscard]] RowStatistics statistics(int query, float d_lse) const {
    if (weights_[query] == 0) return {};
    const double mean = products_[query] / weights_[query];
    const auto rounded_mean = static_cast<float>(mean);
    return {.best = lanes_of(best_)[query],
            .best_weight = static_cast<float>(1 / weights_[query]),
            .mean = rounded_mean,
            .offset = static_cast<float>(d_lse - (mean - rounded_mean))};
  }

 private:
  using Sums = std::array<double, kPanel>;

  static void add_lanes(const Line& line, Sums& sums) {
    const Lanes lanes = lanes_of(line);
    for (int query = 0; query < kPanel; ++query) sums[query] += lanes[query];
  }

  void fade_to(const Line& best, float gain) {
    const Lanes before = lanes_of(best_);
    const Lanes after = lanes_of(best);
    best_ = best;
    for (int query = 0; query < kPanel; ++query) {
      if (after[query] == before[query] || weights_[query] == 0) continue;
      const double fade = std::exp2((double{before[query]} - after[query]) * gain);
      weights_[query] *= fade;
      products_[query] *= fade;
    }
  }

  Line best_;
  Sums weights_;
  Sums products_;  // of weights and d_weights
};
