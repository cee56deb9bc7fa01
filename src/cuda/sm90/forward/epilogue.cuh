// The epilogue: a consumer's warp stores its finished rows, or records that they must be done again.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/common/tokens/tokens.cuh"
#include "cuda/sm90/forward/forward.hpp"
#include "cuda/sm90/forward/pipeline.cuh"

namespace blocksieve::sm90 {

// Writes a warp's rows to their tokens, whole, through its own part of `buffer`.
template <typename Element, int kDim>
BLOCKSIEVE_DEVICE void scatter_rows(const gpu::QueryTokens& to, const gpu::Operand<Element, kDim>& rows,
                                    const Matrix& buffer, int first_row) {
  constexpr int kPieceChannels = gpu::kVectorBytes / sizeof(uint16_t);
  constexpr int kPieces = kDim / kPieceChannels;
  const int own_token = to.token(gpu::lane_index() % gpu::kWarpRows);
  buffer.write(first_row, rows);
  __syncwarp();
  // All are read first, and stored with no branch: this is on the way to the next task's first product.
  constexpr int kAtOnce = gpu::kWarp / kPieces;
  const int piece = gpu::lane_index() % kPieces;
  const int own_row = gpu::lane_index() / kPieces;
  uint4 pieces[gpu::kWarpRows / kAtOnce];
#pragma unroll
  for (int done = 0; done < gpu::kWarpRows; done += kAtOnce)
    pieces[done / kAtOnce] =
        *reinterpret_cast<const uint4*>(buffer.piece_at(done + own_row, piece) + first_row * kPanelRowBytes);
  const int rows_left = piece * kPieceChannels < to.dim ? to.count - own_row : 0;
  const int64_t own_offset = own_token * to.stride;
#pragma unroll
  for (int done = 0; done < gpu::kWarpRows; done += kAtOnce) {
    uint16_t* const place = to.head + piece * kPieceChannels + __shfl_sync(gpu::kAllLanes, own_offset, done + own_row);
    const uint4& own = pieces[done / kAtOnce];
    asm volatile("{ .reg .pred p; setp.lt.s32 p, %5, %6; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }"
                 :
                 : "l"(__cvta_generic_to_global(place)), "r"(own.x), "r"(own.y), "r"(own.z), "r"(own.w), "r"(done),
                   "r"(rows_left)
                 : "memory");
  }
}

// `warp` counts within the tile. The rows go through the warp's own part of `buffer`.
template <typename Config, typename Element, int kDim>
BLOCKSIEVE_DEVICE void store_rows(const Arguments& args, const gpu::Run& tile, int warp,
                                  const gpu::Operand<Element, kDim>& rows, const gpu::RowTotals& totals,
                                  const Matrix& buffer) {
  const int first_row = warp * gpu::kWarpRows;
  const gpu::Run queries = tile.from(first_row);
  if constexpr (Config::kIsVideo) {
    totals.store(args.lse, args.chunks.shares, queries);
    scatter_rows({args.out_rows, queries, args.chunks}, rows, buffer, first_row);
    return;
  }
  totals.store(args.lse, {}, queries);
  // TMA would write whole boxes, and so into the next sequence.
  if (gpu::any_lane(queries.count < gpu::kWarpRows)) [[unlikely]] {
    gpu::Tokens::of(args.out_rows, queries).store(rows);
    return;
  }
  buffer.write(first_row, rows);
  ptx::fence_proxy_async(ptx::space_shared);
  __syncwarp();
  if (gpu::lane_index() == 0) {
#pragma unroll
    for (int panel = 0; panel < kDim / kPanelChannels; ++panel) {
      const int32_t at[] = {panel * kPanelChannels, queries.start, queries.head, queries.slab};
      ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &args.out, at, buffer.at(panel, first_row));
    }
    ptx::cp_async_bulk_commit_group();
  }
}

// Waits until `store_rows` has no more use for its buffer.
BLOCKSIEVE_DEVICE void wait_stored_rows() {
  ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
  __syncwarp();
}

// Puts a job on its pipeline's list for the second pass, unless another warp has.
BLOCKSIEVE_DEVICE void record_failure(const Plan& plan, int job, int warp, int& first_failed) {
  Failure& failure = plan.failures[job];
  if (gpu::lane_index() == 0 && atomicOr(&failure.warps, 1U << warp) == 0) {
    failure.next_job = atomicExch(&first_failed, job);
  }
}

}  // namespace blocksieve::sm90
