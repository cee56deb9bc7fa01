// The arithmetic of softmax weights and of their sums, which the forward and backward passes share.
#pragma once

constexpr float kHiddenScore = -std::numeric_limits<float>::infinity();
// Finite, so that a hidden key's score is always infinitely far below it.
constexpr float kNoMaximum = std::numeric_limits<float>::lowest();

// What weights are multiplied by. It keeps small weights times values clear of subnormals, which are slow and inexact.
// Values beyond about 1e19 may then overflow, and their panel is computed again with a smaller unit.
constexpr float kUsualUnit = 0x1p40F;

// Rounding errors grow with the length of a sum. So products are summed in runs of this many terms; and a result then
// over this many chunks, and then with compensation.
constexpr int kTerms = 64;
constexpr int kRecentChunks = 16;
// On a short row the unfused formula's sums are as short as ours, and by chance it could be twice as exact in float32.
// So there a row's first chunks are summed in shorter runs.
constexpr int kCarefulChunks = 2;
constexpr int kCarefulTerms = 16;
// Weights that are summed apart, so that one large weight rounds few others.
constexpr size_t kWeightsInRun = 8;

inline int terms_in_run(int32_t dtype, int64_t chunks_done) {
  return dtype == BLOCKSIEVE_FLOAT32 && chunks_done < kCarefulChunks ? kCarefulTerms : kTerms;
}

// scale = factor * gain. The first is zero or a signed power of two up to 1, so a panel's tokens take it without
// rounding or overflow. The second is at least 1, and applies only after the largest score is subtracted.
struct Scale {
  float factor = 0;
  float gain = 1;
  float gain_in_base_two = std::numbers::log2e_v<float>;

  explicit Scale(float scale) {
    if (scale == 0) return;
    factor = std::copysign(std::ldexp(1.0F, std::min(std::ilogb(scale), 0)), scale);
    gain = scale / factor;
    gain_in_base_two = static_cast<float>(gain * std::numbers::log2e);
  }
};

// unit * 2^(gain * (score - row_max))
inline Vec weight(Vec score, Vec row_max, float gain, Vec unit) {
  return scaled_exp2((score - row_max) * broadcast(gain), unit);
}

inline Line max_of(std::span<const Line> scores, Line row_max) {
  for (const Line& line : scores) {
    BLOCKSIEVE_UNROLL
    for (int vector = 0; vector < kPanelVectors; ++vector) row_max[vector] = max(line[vector], row_max[vector]);
  }
  return row_max;
}

// Gives the sum of both. What that rounds away stays in `recent`.
inline Vec absorb(Vec flushed, Vec& recent) {
  const Vec sum = flushed + recent;
  recent = recent - (sum - flushed);
  return sum;
}
