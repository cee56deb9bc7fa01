// Applies the slope of video/stages/moments.hpp while it copies a video's result back. A warp takes 16 slots at a time.
#include "cuda/video/packed.cuh"
#include "cuda/video/tail/moments.hpp"

namespace blocksieve::gpu {
namespace {

constexpr int kRunBands = 4;

// u = scale * query slope - probe slope, so that the query goes to the tensor cores as it is.
struct Slopes {
  Packed packed;
  float* of_probe;  // [heads, tiles, kPackedSide]

  Slopes(const Tilting& job, Workspace& workspace)
      : packed(heads(job), with_slabs(job.dim(), [](auto slabs) { return slabs * kPackedSide; }), job.dim(), workspace),
        of_probe(workspace.take<float>(heads(job) * packed.tiles * kPackedSide)) {}

  static BLOCKSIEVE_HOST_DEVICE int64_t heads(const Tilting& job) { return job.probe.shape[0] * job.probe.shape[1]; }
};

// A warp takes a tile.
template <typename Element>
__global__ void video_pack_slopes(const __grid_constant__ Tilting job, const Slopes slopes) {
  for_each_warp(Slopes::heads(job) * slopes.packed.tiles, [&](int64_t flat) {
    const RowIndex at = RowIndex::of(flat, job.probe.shape[1], slopes.packed.tiles);
    const auto entry = [&](int term, int column) {
      const bool exists = term < job.dim() && column < job.dim();
      return exists ? static_cast<float>(*element_at<Element>(job.slope, at.batch, at.head, term, column)) : 0.0F;
    };
    slopes.packed.write_tile<Element>(flat / slopes.packed.tiles, at.row, entry);
    float sum = 0;
#pragma unroll 16
    for (int term = 0; term < job.dim(); ++term) {
      sum = fmaf(*element_at<float>(job.probe, at.batch, at.head, term),
                 entry(term, at.row * kPackedSide + lane_index()), sum);
    }
    slopes.of_probe[flat * kPackedSide + lane_index()] = sum;
  });
}

// The lane's two of a band.
struct Slots {
  int slots[2];
  int tokens[2];

  BLOCKSIEVE_DEVICE Slots(const Tilting& job, const RowIndex& run, int band) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int slot = (run.row * kRunBands + band) * kWarpRows + row_in_warp(side);
      slots[side] = std::min(slot, static_cast<int>(job.slots.shape[2]) - 1);
      tokens[side] = job.token_in(run.batch, run.head, slot);
    }
  }
};

template <typename Format, int kSlabs>
BLOCKSIEVE_DEVICE void tilt_band(const Tilting& job, const Slopes& slopes, const RowIndex& at, const Slots& band) {
  using Element = Format::Element;
  using Rows = Format::Rows;
  const int64_t kv_head = at.batch * job.probe.shape[1] + job.kv_head(at.head);
  Band<kSlabs> queries;
  Band<kSlabs> results;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    queries.read(side, Rows(job.q, at.batch, at.head), std::max(band.tokens[side], 0));
    results.read(side, Rows(job.slots, at.batch, at.head), band.slots[side]);
  }
  const float lengths[2] = {job.length({at.batch, at.head, band.slots[0]}),
                            job.length({at.batch, at.head, band.slots[1]})};

  const BandOperand<kSlabs> left(queries);
  float u[2][kSlabs][Piece::kChannels];
  float squares[2] = {};
#pragma unroll
  for (int tile = 0; tile < kSlabs; ++tile) {
    const TileAccumulator sums = left.template times<Element>(slopes.packed.tile_at(kv_head, tile));
    const Channels of_probe =
        *reinterpret_cast<const Channels*>(slopes.of_probe + (kv_head * kSlabs + tile) * kPackedSide + own_eight());
#pragma unroll
    for (int i = 0; i < 2 * Piece::kChannels; ++i) {
      const int side = i / Piece::kChannels;
      const int column = i % Piece::kChannels;
      const float value = u[side][tile][column] = fmaf(job.scale, sums.at(side, column), -of_probe.at[column]);
      squares[side] = fmaf(value, value, squares[side]);
    }
  }

#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const float factor = tilt_factor(lengths[side], sum_over(kQuad, squares[side]));
#pragma unroll
    for (int tile = 0; tile < kSlabs; ++tile) {
      float values[Piece::kChannels];
      results.at[side][tile].template widen_to<Element>(values);
#pragma unroll
      for (int i = 0; i < Piece::kChannels; ++i)
        values[i] = tilted(values[i], factor * u[side][tile][i], job.largest());
      if (band.tokens[side] == kNoToken) continue;
      Rows(job.tokens, at.batch, at.head)
          .write(band.tokens[side], tile * kPackedSide + own_eight(), Piece::of<Element>(values));
    }
  }
}

BLOCKSIEVE_HOST_DEVICE int64_t runs_per_head(const Tensor& slots) {
  return ceil_div<int64_t>(slots.shape[2], kRunBands * kWarpRows);
}
BLOCKSIEVE_HOST_DEVICE int64_t all_runs(const Tensor& slots) {
  return slots.shape[0] * slots.shape[1] * runs_per_head(slots);
}

// A warp takes a run of bands. Its registers hold one, so the next waits in the cache.
template <typename Format, int kSlabs>
__global__ void __launch_bounds__(Grid::kCoveringThreads, kSlabs > 4 ? 2 : 3)
    video_scatter_with_slope(const __grid_constant__ Tilting job, const __grid_constant__ Slopes slopes) {
  for_each_warp(all_runs(job.slots), [&](int64_t flat) {
    const RowIndex at = RowIndex::of(flat, job.slots.shape[1], runs_per_head(job.slots));
    Slots next(job, at, 0);
    Slots later(job, at, 1);
#pragma unroll 1
    for (int band = 1; band <= kRunBands; ++band) {
      const Slots current = next;
      if (band < kRunBands) {
        next = later;
        later = Slots(job, at, band + 1);
#pragma unroll
        for (int side = 0; side < 2; ++side) {
          typename Format::Rows(job.slots, at.batch, at.head).prefetch(next.slots[side]);
          typename Format::Rows(job.q, at.batch, at.head).prefetch(std::max(next.tokens[side], 0));
        }
      }
      tilt_band<Format, kSlabs>(job, slopes, at, current);
    }
  });
}

}  // namespace

size_t tilt_workspace_bytes(const Tilting& tilting) {
  Workspace workspace;
  [[maybe_unused]] const Slopes slopes(tilting, workspace);
  return workspace.bytes();
}

void tilt(const Tilting& tilting, const Context& context) {
  const DeviceScope scope(tilting.q.device);
  Workspace workspace(context.workspace);
  const Slopes slopes(tilting, workspace);
  with_format({tilting.q, tilting.tokens, tilting.slots}, [&]<typename Format>(Format /*unused*/) {
    launch(video_pack_slopes<typename Format::Element>,
           Grid::covering(Slopes::heads(tilting) * slopes.packed.tiles * kWarp), context, tilting, slopes);
    launch(with_slabs(tilting.dim(), [](auto slabs) { return &video_scatter_with_slope<Format, slabs()>; }),
           Grid::covering(all_runs(tilting.slots) * kWarp), context, tilting, slopes);
  });
}

}  // namespace blocksieve::gpu
