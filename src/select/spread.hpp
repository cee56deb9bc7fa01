// Spreads a row's density where its attention is diffuse.
//
// Keys that score alike tend to have like values. So if the best blocks miss much of the attention, they are a biased
// sample of it, and on real input worse than a random one. Each score therefore gets a bonus, which grows with what
// was missed: all of it for blocks that stand out and for the queries' own, none for faint ones, and for the others a
// share that a low-discrepancy sequence gives. Where attention is sharp the bonus vanishes.
#pragma once

#include "select/rules.hpp"

namespace blocksieve {

// Some of a row's blocks, and the sum of their `attention_of`.
struct BlockTotals {
  uint64_t attention;
  int blocks;

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float mean() const {
    return static_cast<float>(attention) / static_cast<float>(blocks);
  }
};

class Spread {
 public:
  // Tuned on real input: see docs/error.md. The last two are ratios to the mean skipped block.
  static constexpr float kBonus = 64;
  static constexpr float kStandsOut = 64;
  static constexpr float kFaint = 0.15F;

  // `skipped` is what the best blocks leave out.
  BLOCKSIEVE_HOST_DEVICE Spread(const Selection& selection, int q_block, float best_score, const BlockTotals& all,
                                const BlockTotals& skipped)
      : row_phase_(static_cast<uint32_t>(q_block) * kRowStep) {
    const float background = skipped.mean();
    bonus_ = kBonus * background / all.mean() * static_cast<float>(all.blocks) / static_cast<float>(skipped.blocks);
    // Without the second bound, a short row could lose a block that holds much of its attention.
    const float large_share = 4 / fmaxf(static_cast<float>(all.blocks - skipped.blocks), 64);
    const float standing_out = fminf(kStandsOut * background, large_share * static_cast<float>(all.attention));
    standing_out_ = best_score + logf(standing_out / kAttentionOfBest);
    faint_ = best_score + logf(kFaint * background / kAttentionOfBest);
    if (selection.visibility.q_tokens == selection.visibility.kv_tokens) {
      const auto queries = static_cast<int>(selection.result.block[0]);
      const auto keys = static_cast<int>(selection.result.block[1]);
      first_own_ = q_block * queries / keys;
      own_end_ = ceil_div((q_block + 1) * queries, keys);
    }
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float score(int kv_block, float plain_score) const {
    if (plain_score > standing_out_ || (kv_block >= first_own_ && kv_block < own_end_)) return plain_score + bonus_;
    if (plain_score < faint_) return plain_score;
    const uint32_t phase = row_phase_ + static_cast<uint32_t>(kv_block) * kColumnStep;
    return plain_score + bonus_ * static_cast<float>(phase) * 0x1p-32F;
  }

 private:
  // 2^32 over the golden ratio, and over the plastic ratio.
  static constexpr uint32_t kColumnStep = 0x9E3779B9;
  static constexpr uint32_t kRowStep = 0xC13FA9A9;

  uint32_t row_phase_;
  float bonus_;
  float standing_out_;
  float faint_;
  int first_own_ = 0;
  int own_end_ = 0;
};

}  // namespace blocksieve
