// Orders a video's tokens by select/ordering.hpp. A thread takes a plane.
#include "cpu/order.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "cpu/strays.hpp"
#include "cpu/thread_pool.hpp"

namespace blocksieve::cpu {
namespace {

using Features = std::array<int8_t, kFeatures>;
using Components = std::array<float, kFeatures>;

// A stray counts as the mean of the others.
struct Sample {
  std::vector<Token> centred = std::vector<Token>(kSamples);
  Token mean{};

  Sample(const Ordering& ordering, const Plane& plane, Side side) {
    const Interval moving = ordering.moving(plane.batch);
    for (int index = 0; index < kSamples && moving.size() > 0; ++index) {
      read_token(ordering.tokens(side), ordering.sample(plane, side, moving, index), centred[index]);
    }
    MeanWithoutStrays sum(ordering.dim, kSamples);
    std::array<std::bitset<kChunk>, kSamples / kChunk> strays;
    for (size_t group = 0; group < strays.size(); ++group) {
      strays[group] = sum.add(std::span(centred).subspan(group * kChunk, kChunk));
    }
    mean = sum.mean();
    for (int index = 0; index < kSamples; ++index) {
      if (strays[index / kChunk][index % kChunk]) centred[index] = mean;
      add_multiple(centred[index], mean, -1, ordering.dim);
    }
  }
};

class Basis {
 public:
  Basis(const Sample& own, const Sample& other, int dim) : channels_(dim) {
    const auto rows = orthonormal_scores(own, other, dim);
    for (int feature = 0; feature < kFeatures; ++feature) {
      Token sum{};
      for (int index = 0; index < kSamples; ++index) add_multiple(sum, other.centred[index], rows[feature][index], dim);
      for (int channel = 0; channel < dim; ++channel) channels_[channel][feature] = sum[channel];
    }
    float peak = 0;
    for (const Token& token : own.centred) {
      for (const float component : components(token)) peak = std::fmax(peak, std::abs(component));
    }
    gain_ = feature_gain(peak);
  }

  [[nodiscard]] Features features(const Token& centred) const {
    Features result{};
    std::ranges::transform(components(centred), result.begin(), [&](float value) { return as_feature(value * gain_); });
    return result;
  }

 private:
  using Scores = std::array<float, kSamples>;

  static std::vector<Scores> orthonormal_scores(const Sample& own, const Sample& other, int dim) {
    const auto norm = [](const Scores& row) { return std::sqrt(dot(row, row, kSamples)); };
    std::vector<Scores> rows(kFeatures);
    float longest = 0;
    for (size_t row = 0; row < kFeatures; ++row) {
      for (int index = 0; index < kSamples; ++index) {
        rows[row][index] = dot(own.centred[row * (kSamples / kFeatures)], other.centred[index], dim);
      }
      longest = std::fmax(longest, norm(rows[row]));
    }
    for (auto row = rows.begin(); row != rows.end(); ++row) {
      const float length = norm(*row);
      for (float& score : *row) score = length > kLeastNovelty * longest ? score / length : 0;
      for (Scores& later : std::span(row + 1, rows.end()))
        add_multiple(later, *row, -dot(later, *row, kSamples), kSamples);
    }
    return rows;
  }

  [[nodiscard]] Components components(const Token& centred) const {
    Components sums{};
    for (size_t channel = 0; channel < channels_.size(); ++channel) {
      add_multiple(sums, channels_[channel], centred[channel], kFeatures);
    }
    return sums;
  }

  std::vector<Components> channels_;
  float gain_;
};

int product(const Features& first, const Features& second) {
  return std::inner_product(first.begin(), first.end(), second.begin(), 0);
}

Features principal_direction(const Split& split, std::span<const int32_t> order, std::span<const Features> features) {
  const int samples = split.samples();
  std::array<Features, kSamples> sample{};
  std::array<int, kSamples> products{};
  for (int index = 0; index < samples; ++index) {
    sample[index] = features[order[split.sampled_place(index)]];
    products[index] = index;
  }
  Features direction{};
  for (int step = 0; step < kPowerSteps; ++step) {
    const int total = std::reduce(products.begin(), products.end());
    std::array<int64_t, kFeatures> sums{};
    for (int index = 0; index < samples; ++index) {
      const int64_t weight = centred_weight(products[index], total, samples);
      for (int feature = 0; feature < kFeatures; ++feature) sums[feature] += weight * sample[index][feature];
    }
    const auto [least, most] = std::ranges::minmax(sums);
    const auto largest = static_cast<float>(std::max(-least, most));
    std::ranges::transform(sums, direction.begin(),
                           [&](int64_t sum) { return as_direction(static_cast<float>(sum), largest); });
    for (int index = 0; index < samples; ++index) products[index] = product(sample[index], direction);
  }
  return direction;
}

// A run's tokens rise, so that among equal ranks the lower token is the earlier one.
void halve(const Split& split, std::span<int32_t> order, std::span<const Features> features) {
  const Features direction = principal_direction(split, order, features);
  const auto rank = [&](int32_t token) { return std::pair{product(features[token], direction), token}; };
  const auto run = order.subspan(split.places.begin, split.places.size());
  std::vector<std::pair<int, int32_t>> ranks(run.size());
  std::ranges::transform(run, ranks.begin(), rank);
  const auto first_right = ranks.begin() + (split.middle - split.places.begin);
  std::ranges::nth_element(ranks, first_right);
  std::ranges::stable_partition(run, [&](int32_t token) { return rank(token) < *first_right; });
}

void order_plane(const Ordering& ordering, const Plane& plane) {
  const Sample own(ordering, plane, plane.side);
  const Sample other(ordering, plane, other_side(plane.side));
  for (int channel = 0; plane.side == Side::kKeys && channel < ordering.dim; ++channel) {
    *element_at<float>(ordering.probe, plane.batch, plane.head, channel) = ordering.scale * other.mean[channel];
  }

  const Basis basis(own, other, ordering.dim);
  const Interval moving = ordering.moving(plane.batch);
  std::vector<Features> features(moving.end);
  Token values{};
  for (int token = moving.begin; token < moving.end; ++token) {
    read_token(ordering.tokens(plane.side), {plane.batch, plane.head, token}, values);
    add_multiple(values, own.mean, -1, ordering.dim);
    features[token] = basis.features(values);
  }

  const std::span order(ordering.order(plane), ordering.visibility.q_tokens);
  std::iota(order.begin(), order.end(), 0);
  for (int level = 0; level < ordering.levels(); ++level) {
    for (int index = 0; index < 1 << level; ++index) {
      if (const Split split = ordering.split(plane, level, index); split.exists()) halve(split, order, features);
    }
  }
}

}  // namespace

void order(const Ordering& ordering, const Context& context) {
  // What a token's channel costs, in vectorised multiply-adds.
  constexpr double kChannelCost = 8.0 * kFeatures;
  const int64_t channels = ordering.planes() * (ordering.grid.size() + kSamples) * ordering.dim;
  parallel_for(ordering.planes(), threads_for(context, kChannelCost * static_cast<double>(channels)),
               [&](int64_t index) { order_plane(ordering, ordering.plane(index)); });
}

}  // namespace blocksieve::cpu
