// Carries a thread's sums from one segment of a long row to the next, through global memory: see longest_segment.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/sm90/forward/pipeline.cuh"

namespace blocksieve::sm90 {

// A `reference` is the softmax's, at the time.
template <typename Config>
class Carry {
  static constexpr int kDim = Config::kDim;

 public:
  BLOCKSIEVE_DEVICE explicit Carry(const Arguments& args)
      : own_(reinterpret_cast<float4*>(args.carried) +
             (blockIdx.x * (carried_floats(kDim) / 4) + gpu::fresh_thread_index() - kWarpgroup)),
        args_(args) {}

  // Whether the stages before this one, which is not the first, fill a segment.
  static BLOCKSIEVE_DEVICE bool ends_segment(int stage) { return (stage & (Config::kSegmentStages - 1)) == 0; }
  static BLOCKSIEVE_DEVICE bool is_needed(int stages) { return stages > Config::kSegmentStages; }

  // At the end of a segment. It leaves zeros.
  template <int kColumns>
  BLOCKSIEVE_DEVICE void pass_on(int stage, gpu::Accumulator<kColumns>& out, float2 reference, float scale) const {
    static_assert(std::has_single_bit(uint32_t{Config::kSegmentStages}));
    if (is_needed(stage)) add_to(out, reference, scale);
    static_assert((4 + gpu::Accumulator<kColumns>::kSize) * kStride <= carried_floats(kDim));
    own_[0] = {reference.x, reference.y, 0, 0};
#pragma unroll
    for (int i = 0; i < out.kSize; i += 4) {
      own_[(1 + i / 4) * kStride] = {out.at[i], out.at[i + 1], out.at[i + 2], out.at[i + 3]};
    }
    out.clear();
  }

  // `scale` turns references into exponents.
  template <int kColumns>
  BLOCKSIEVE_DEVICE void add_to(gpu::Accumulator<kColumns>& out, float2 reference, float scale) const {
    const float4 before = own_[0];
    const float factors[2] = {gpu::fast_exp2((before.x - reference.x) * scale),
                              gpu::fast_exp2((before.y - reference.y) * scale)};
#pragma unroll
    for (int i = 0; i < out.kSize; i += 4) {
      if (is_padding<kDim>(args_, i)) break;
      const float4 sums = own_[(1 + i / 4) * kStride];
#pragma unroll
      for (int j = 0; j < 4; ++j) out.at[i + j] = fmaf((&sums.x)[j], factors[out.side(j)], out.at[i + j]);
    }
  }

 private:
  static constexpr int kStride = kConsumers * kWarpgroup;

  float4* own_;
  const Arguments& args_;
};

}  // namespace blocksieve::sm90
