// The partial dq that a tile of keys gives to each chunk of queries.
//
// Both consumers put a step's dS in shared memory, beside the tile's keys. A step later each multiplies the two for 64
// of the channels, and each of its warps has TMA add its 16 queries to the sums in global memory.
#pragma once

#include "cuda/common/backward/gradient.cuh"
#include "cuda/sm90/backward/pipeline.cuh"
#include "cuda/sm90/common/wgmma.cuh"

namespace blocksieve::sm90 {

namespace wgmma {

// One instruction, with both operands in shared memory and a row for each term.
template <typename Element, bool kAdd>
BLOCKSIEVE_DEVICE void step_transposed(gpu::Accumulator<64>& sums, uint64_t a, uint64_t b) {
  float* const d = sums.at;
#define BLOCKSIEVE_WGMMA(type)                                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" BLOCKSIEVE_FIRST_32 \
               "}, %32, %33, %34, 1, 1, 1, 1;"                                                      \
               : BLOCKSIEVE_ACC_32("+f", 0)                                                         \
               : "l"(a), "l"(b), "n"(int{kAdd}))
  if constexpr (gpu::kIsHalf<Element>) BLOCKSIEVE_WGMMA("f16");
  if constexpr (!gpu::kIsHalf<Element>) BLOCKSIEVE_WGMMA("bf16");
#undef BLOCKSIEVE_WGMMA
}

}  // namespace wgmma

template <typename Config>
class PartialDq {
  using Element = Config::Element;
  using Partial = gpu::Accumulator<kPanelChannels>;

 public:
  // `warp` counts over both consumers.
  BLOCKSIEVE_DEVICE PartialDq(const gpu::Gradient& dq, BackwardMemory<Config>& shared, uint32_t warp)
      : dq_(dq), memory_(shared.partial_dq), written_(shared.control[0].d_scores), warp_(warp) {}

  // Keys past the length may be NaN, and so may their values. Only the warp's first `rows` lie within it.
  BLOCKSIEVE_DEVICE void begin_tile(gpu::Operand<Element, Config::kDim>& keys, int rows) {
    rows_ = gpu::uniform(rows);
    keep_rows(keys);
  }

  // Once both consumers are done with the tile before. The other sees them with the first dS.
  BLOCKSIEVE_DEVICE void put_keys(const gpu::Operand<Element, Config::kDim>& keys) {
    Matrix{memory_.keys[0], sizeof(memory_.keys[0])}.write(warp_ * gpu::kWarpRows, keys);
  }

  // The buffer is free: each warp put the last step's dS only after its product with the one before.
  BLOCKSIEVE_DEVICE void put(gpu::Operand<Element, kChunk>& d_scores, int query_chunk) {
    if (rows_ < gpu::kWarpRows) [[unlikely]] {
      keep_rows(d_scores);
    }
    Matrix{memory_.d_scores[steps_ % 2], 0}.write(warp_ * gpu::kWarpRows, d_scores);
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    written_[steps_ % 2].release();
    query_chunk_ = gpu::uniform(query_chunk);
    ++steps_;
  }

  // For both consumers' last dS. It is apart from `start` so that it can hide behind a product.
  BLOCKSIEVE_DEVICE void wait_put() const {
    const uint32_t step = steps_ - 1;
    written_[step % 2].wait_empty(~step / 2 % 2);  // as a producer would in the round after
  }

  // Starts partial dQ = dS K, with the dS that was put last.
  BLOCKSIEVE_DEVICE void start(Partial& partial) {
    const Matrix d_scores{memory_.d_scores[(steps_ - 1) % 2], 0};
    const Matrix keys{memory_.keys[warp_ / kConsumerWarps], 0};
    wgmma::pin(partial);
    wgmma::fence();
    wgmma::step_transposed<Element, false>(partial, wgmma::describe(d_scores, 0), wgmma::describe(keys, 0));
#pragma unroll
    for (int key = 16; key < Config::kRows; key += 16) {
      wgmma::step_transposed<Element, true>(partial, wgmma::describe(d_scores, key * kPanelRowBytes),
                                            wgmma::describe(keys, key * kPanelRowBytes));
    }
    wgmma::commit();
  }

  BLOCKSIEVE_DEVICE void add(const Partial& partial) {
    const auto channel = static_cast<int>(warp_ / kConsumerWarps * kPanelChannels);
    const int channels = std::min(dq_.width - channel, int{kPanelChannels});
    float* const sums = gpu::band_sums(dq_, query_chunk_, warp_ % kConsumerWarps * gpu::kWarpRows, channel);
    float4* const outgoing = memory_.outgoing[warp_];
    wait_sent();
#pragma unroll
    for (int i = 0; i < Partial::kSize; i += 4) {
      outgoing[i / 4 * gpu::kWarp + gpu::lane_index()] = {partial.at[i], partial.at[i + 1], partial.at[i + 2],
                                                          partial.at[i + 3]};
    }
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    // One piece of PTX, for the reason given at `arrive`.
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, 0xffffffff;"
        " @p cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
        " cp.async.bulk.commit_group; }"
        :
        : "l"(__cvta_generic_to_global(sums)), "r"(shared_address(outgoing)),
          "r"(channels * gpu::kWarpRows * int{sizeof(float)})
        : "memory");
  }

  // Waits until TMA has read the warp's last partial dq.
  static BLOCKSIEVE_DEVICE void wait_sent() {
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    __syncwarp();
  }

 private:
  template <int kColumns>
  BLOCKSIEVE_DEVICE void keep_rows(gpu::Operand<Element, kColumns>& operand) const {
#pragma unroll
    for (int i = 0; i < operand.kSize; ++i) operand.at[i] = gpu::row_in_warp(i % 2) < rows_ ? operand.at[i] : 0;
  }

  const gpu::Gradient& dq_;
  PartialDqMemory<Config>& memory_;
  StageBarriers (&written_)[2];
  uint32_t warp_;
  uint32_t steps_ = 0;  // over all tiles
  int rows_ = 0;
  int query_chunk_ = 0;
};

}  // namespace blocksieve::sm90
