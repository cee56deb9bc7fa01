// Means of tokens without their strays: see select/strays.hpp.
#pragma once

#include <algorithm>
#include <bitset>
#include <span>

#include "cpu/common/token.hpp"
#include "select/strays.hpp"

namespace blocksieve::cpu {

// Of a group of at most kChunk tokens.
inline std::bitset<kChunk> find_strays(std::span<const Token> group, int dim) {
  std::array<uint32_t, kChunk> sizes{};
  for (size_t index = 0; index < group.size(); ++index) {
    for (int channel = 0; channel < dim; ++channel)
      sizes[index] = std::max(sizes[index], size_of(group[index][channel]));
  }
  const auto peers_of = [&](uint32_t size) {
    return static_cast<int>(std::ranges::count_if(sizes, [size](uint32_t other) { return is_peer(other, size); }));
  };
  const int all = peers_of(0);
  std::bitset<kChunk> strays;
  for (size_t index = 0; index < group.size(); ++index)
    strays[index] = is_stray(sizes[index], peers_of(sizes[index]), all);
  return strays;
}

class MeanWithoutStrays {
 public:
  // There will be at most `tokens`.
  MeanWithoutStrays(int dim, int tokens) : dim_(dim), share_(1.0F / static_cast<float>(tokens)) {}

  // Gives the group's strays.
  std::bitset<kChunk> add(std::span<const Token> group) {
    const std::bitset<kChunk> strays = find_strays(group, dim_);
    for (size_t index = 0; index < group.size(); ++index) {
      if (!strays[index]) add_multiple(sum_, group[index], share_, dim_);
    }
    count_ += static_cast<int>(group.size() - strays.count());
    return strays;
  }

  [[nodiscard]] Token mean() const {
    Token mean{};
    add_multiple(mean, sum_, 1 / (share_ * static_cast<float>(std::max(count_, 1))), dim_);
    return mean;
  }

 private:
  int dim_;
  float share_;
  int count_ = 0;
  Token sum_{};
};

}  // namespace blocksieve::cpu
