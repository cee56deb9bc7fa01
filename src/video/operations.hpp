// What a device offers for the stages of a video. Each is called only with checked arguments that have work.
#pragma once

#include <cstddef>

#include "core/backend.hpp"
#include "video/stages/gathering.hpp"
#include "video/stages/gradients.hpp"
#include "video/stages/moments.hpp"
#include "video/stages/ordering.hpp"
#include "video/stages/pooling.hpp"
#include "video/stages/tail.hpp"
#include "video/stages/voting.hpp"

namespace blocksieve {

struct TokenOperations {
  size_t (*order_workspace_bytes)(const Ordering&);
  void (*order)(const Ordering&, const Context&);
  void (*gather)(const Gathering&, const Context&);
  void (*pool)(const Pooling&, const Context&);
  void (*scatter)(const Regrouping&, const Context&);
  size_t (*moments_workspace_bytes)(const Moments&);
  void (*find_moments)(const Moments&, const Context&);
  size_t (*vote_workspace_bytes)(const Voting&);
  void (*vote)(const Voting&, const Context&);
  void (*list_tail)(const Tail&, const Context&);
  size_t (*tilt_workspace_bytes)(const Tilting&);
  void (*tilt)(const Tilting&, const Context&);
  void (*restore_biases)(const Biasing&, const Context&);
  size_t (*tilt_gradients_workspace_bytes)(const TiltGradients&);
  void (*find_d_shares)(const TiltGradients&, const Context&);
  void (*add_tilt_to_dq)(const TiltGradients&, const Context&);
  void (*unpool)(const Unpooling&, const Context&);
  // Takes the statistics that `pool` needs to quantize. Null on a device with no 8-bit kernel.
  void (*measure)(const Problem&, const Quantized&, const Context&) = nullptr;
};

}  // namespace blocksieve
