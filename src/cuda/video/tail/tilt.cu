// Adds the slope's term of video/stages/moments.hpp to a video's result. A warp takes 16 places at a time.
#include "cuda/runtime/kernel.cuh"
#include "cuda/video/tail/moments.hpp"
#include "cuda/video/tail/slope.cuh"

namespace blocksieve::gpu {
namespace {

// A CTA takes a tile.
template <typename Element>
BLOCKSIEVE_DEVICE void pack_slopes(const Tilting& job, const Packed& slopes) {
  const RowIndex at = RowIndex::of(blockIdx.x, job.probe.shape[1], slopes.tiles);
  write_tile<Element>(slopes, blockIdx.x / slopes.tiles, at.row,
                      [&](int term, int column) { return slope_entry<Element>(job, at, term, column); });
}

// The lane's two of a band. Past the last place they repeat it.
struct BandPlaces {
  int places[2];
  int tokens[2];

  BLOCKSIEVE_DEVICE BandPlaces(const Tilting& job, const RowIndex& run, int band) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      places[side] = (run.row * kRunBands + band) * kWarpRows + row_in_warp(side);
      tokens[side] = job.chunks.order_of(run.batch, run.head)[std::min(places[side], job.places() - 1)];
    }
  }
};

template <typename Format, int kSlabs>
BLOCKSIEVE_DEVICE void tilt_band(const Tilting& job, const Packed& slopes, const RowIndex& at, const BandPlaces& band) {
  using Element = Format::Element;
  using Rows = Format::Rows;
  const int64_t kv_head = at.batch * job.probe.shape[1] + job.kv_head(at.head);
  Band<kSlabs> queries;
  Band<kSlabs> results;
  float lengths[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    queries.read(side, Rows(job.q, at.batch, at.head), band.tokens[side]);
    results.read(side, Rows(job.out, at.batch, at.head), band.tokens[side]);
    lengths[side] = job.length({at.batch, at.head, std::min(band.places[side], job.places() - 1)});
  }

  const BandOperand<kSlabs> left(queries);
  float u[kSlabs][2][Piece::kChannels];
  float squares[2] = {};
#pragma unroll
  for (int tile = 0; tile < kSlabs; ++tile) {
    find_u<Element>(u[tile], left, job.scale, slopes, static_cast<const float*>(job.slope.of_probe.data), kv_head,
                    tile);
#pragma unroll
    for (int i = 0; i < 2 * Piece::kChannels; ++i) {
      const float value = u[tile][i / Piece::kChannels][i % Piece::kChannels];
      squares[i / Piece::kChannels] = fmaf(value, value, squares[i / Piece::kChannels]);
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
        values[i] = tilted(values[i], factor * u[tile][side][i], job.largest());
      if (band.places[side] >= job.places()) continue;
      Rows(job.out, at.batch, at.head)
          .write(band.tokens[side], tile * kPackedSide + own_eight(), Piece::of<Element>(values));
    }
  }
}

// A warp takes a run of bands. Its registers hold one, so the next waits in the cache.
template <typename Format, int kSlabs>
BLOCKSIEVE_DEVICE void tilt_runs(const Tilting& job, const Packed& slopes) {
  for_each_warp(all_runs(job), [&](int64_t flat) {
    const RowIndex at = RowIndex::of(flat, job.q.shape[1], runs_per_head(job));
    BandPlaces next(job, at, 0);
    BandPlaces later(job, at, 1);
#pragma unroll 1
    for (int band = 1; band <= kRunBands; ++band) {
      const BandPlaces current = next;
      if (current.places[0] - row_in_warp(0) >= job.places()) break;
      if (band < kRunBands) {
        next = later;
        later = BandPlaces(job, at, band + 1);
#pragma unroll
        for (const int token : next.tokens) {
          typename Format::Rows(job.out, at.batch, at.head).prefetch(token);
          typename Format::Rows(job.q, at.batch, at.head).prefetch(token);
        }
      }
      tilt_band<Format, kSlabs>(job, slopes, at, current);
    }
  });
}

}  // namespace

#define VIDEO_PACK_SLOPES(name, dtype)                                                        \
  extern "C" __global__ void name(const __grid_constant__ Tilting job, const Packed slopes) { \
    pack_slopes<ElementOf<dtype>>(job, slopes);                                               \
  }
BLOCKSIEVE_DEFINE_KERNELS(kPackSlopes, BLOCKSIEVE_VIDEO_PACK_SLOPES, VIDEO_PACK_SLOPES);

#define VIDEO_TILT(name, dtype, is_vector, width)                                        \
  extern "C" __global__ void __launch_bounds__(kCoveringThreads, (width) > 128 ? 2 : 3)  \
      name(const __grid_constant__ Tilting job, const __grid_constant__ Packed slopes) { \
    tilt_runs<Format<dtype, is_vector>, (width) / kPackedSide>(job, slopes);             \
  }
BLOCKSIEVE_DEFINE_KERNELS(kTilt, BLOCKSIEVE_VIDEO_TILT, VIDEO_TILT);

}  // namespace blocksieve::gpu
