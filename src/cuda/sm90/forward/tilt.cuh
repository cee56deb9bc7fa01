// A consumer's warp adds the slope's term of a video's tail to its rows: see core/slope.hpp.
#pragma once

#include <numbers>

#include "cuda/sm90/forward/pipeline.cuh"

namespace blocksieve::sm90 {

template <typename Element, int kDim>
class Tilt {
 public:
  // `sign` is the scale's, or 1 if the queries have taken that.
  BLOCKSIEVE_DEVICE Tilt(const Arguments& args, const Task& task, int sign)
      : scale_(args.scale.magnitude * std::numbers::ln2_v<float> * static_cast<float>(sign)), args_(args) {
    const int kv_head = task.queries.head / args.plan.sweep.group;
    of_probe_ = reinterpret_cast<const float2*>(element_at<float>(args.slope.of_probe, task.queries.slab, kv_head));
    reach_ = __ldg(element_at<float>(args.slope.reach, task.queries.slab, kv_head));
  }

  // Turns the products of the queries and the slope into u. The term is in the units of the rows' pooled weights.
  template <int kColumns>
  BLOCKSIEVE_DEVICE void aim(gpu::Accumulator<kColumns>& products, float2 pooled) {
    float squares[2] = {};
#pragma unroll
    for (int i = 0; i < kSize; i += 4) {
      if (is_padding<kDim>(args_, i)) break;
      const float2 of_probe = __ldg(of_probe_ + i + gpu::lane_index() % gpu::kQuad);
#pragma unroll
      for (int j = i; j < i + 4; ++j) {
        const float u = products.at[j] = fmaf(products.at[j], scale_, j % 2 == 0 ? -of_probe.x : -of_probe.y);
        squares[products.side(j)] = fmaf(u, u, squares[products.side(j)]);
      }
    }
    // `tilt_factor`, with no branch.
#pragma unroll
    for (int side = 0; side < 2; ++side)
      factors_[side] =
          fmaxf((side == 0 ? pooled.x : pooled.y) * reach_ * rsqrtf(1 + gpu::sum_over(gpu::kQuad, squares[side])), 0);
  }

  // What goes out of range here is done again in the careful pass.
  template <int kOutColumns, int kColumns>
  BLOCKSIEVE_DEVICE void add(gpu::Accumulator<kOutColumns>& out, const gpu::Accumulator<kColumns>& u) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i) out.at[i] = fmaf(u.at[i], factors_[u.side(i)], out.at[i]);
  }

  // `out` is still to be divided by `sums`.
  template <int kOutColumns, int kColumns>
  BLOCKSIEVE_DEVICE void add_within_range(gpu::Accumulator<kOutColumns>& out, const gpu::Accumulator<kColumns>& u,
                                          const float (&sums)[2]) const {
#pragma unroll
    for (int i = 0; i < kSize; ++i)
      out.at[i] = tilted(out.at[i], u.at[i] * factors_[u.side(i)], kLargest * sums[u.side(i)]);
  }

  // To finished rows, whose pooled weights were given as shares.
  BLOCKSIEVE_DEVICE void add_within_range(gpu::Operand<Element, kDim>& rows, const gpu::Accumulator<kDim>& u) const {
#pragma unroll
    for (int i = 0; i < kSize; i += 2) {
      if (is_padding<kDim>(args_, i)) break;
      const float2 pair = gpu::widen<Element>(rows.at[i / 2]);
      const float factor = factors_[u.side(i)];
      rows.at[i / 2] = gpu::narrow<Element>(tilted(pair.x, u.at[i] * factor, kLargest),
                                            tilted(pair.y, u.at[i + 1] * factor, kLargest));
    }
  }

 private:
  static constexpr float kLargest = gpu::kIsHalf<Element> ? kLargestFloat16 : kLargestBfloat16;
  static constexpr int kSize = gpu::Accumulator<kDim>::kSize;

  float scale_;
  const Arguments& args_;
  const float2* of_probe_;
  float reach_;
  float factors_[2] = {};
};

}  // namespace blocksieve::sm90
