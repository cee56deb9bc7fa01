// A checked request to move tokens into slots, or back.
#pragma once

#include <cstdint>

#include "core/sequence.hpp"

namespace blocksieve {

// Keeps the direction of a token that is all zeros finite.
inline constexpr float kLeastSquaredNorm = 1e-8F;

struct Regrouping {
  Tensor tokens{};
  Tensor order{};        // [batch, heads, slots]; a shared axis has stride 0. Slots past its end are empty.
  Tensor slots{};        // may be absent in a Gathering
  Tensor key_lengths{};  // if given, tokens from there on are not read, and leave their slots empty

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int dim() const { return static_cast<int>(tokens.shape[3]); }

  // Even one past a length.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int any_token_in(int64_t batch, int64_t head, int64_t slot) const {
    if (slot >= order.shape[2]) return kNoToken;
    const int token = *element_at<int32_t>(order, batch, head, slot);
    return token < 0 || token >= tokens.shape[2] ? kNoToken : token;
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool is_hidden(int64_t batch, int token) const {
    return is_given(key_lengths) && token >= integer_at(key_lengths, batch);
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int token_in(int64_t batch, int64_t head, int64_t slot) const {
    const int token = any_token_in(batch, head, slot);
    return is_hidden(batch, token) ? kNoToken : token;
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool has_slot(int64_t slot) const {
    return is_given(slots) && slot < slots.shape[2];
  }
};

// See blocksieve_gather_args.
struct Gathering : Regrouping {
  int block = 1;
  int blocks = 0;
  Tensor mean{};
  Tensor maximum{};
  Tensor minimum{};
  Tensor cosines{};

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int64_t all_blocks() const { return tokens.shape[0] * tokens.shape[1] * blocks; }
  [[nodiscard]] bool wants_more_than_mean() const {
    return is_given(maximum) || is_given(minimum) || is_given(cosines);
  }
  [[nodiscard]] bool wants_summary() const { return is_given(mean) || wants_more_than_mean(); }

  // Terms of a mean are multiplied by this, which is exact and keeps their sum finite.
  [[nodiscard]] float term_factor() const {
    return 1.0F / static_cast<float>(std::bit_ceil(static_cast<uint32_t>(block)));
  }
};

Regrouping make_scattering(const Tensor& slots, const Tensor& order, const Tensor& tokens);
Gathering make_gathering(const blocksieve_gather_args& args);

}  // namespace blocksieve
