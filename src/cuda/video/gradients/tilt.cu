// The gradients of the slope's term, by the formulas at TiltGradients. A warp takes 16 places.
#include "cuda/runtime/kernel.cuh"
#include "cuda/video/gradients/gradients.hpp"
#include "cuda/video/tail/slope.cuh"

namespace blocksieve::gpu {
namespace {

// A CTA takes a tile.
template <typename Element>
BLOCKSIEVE_DEVICE void pack_both_slopes(const Tilting& job, const BothSlopes& slopes) {
  const RowIndex at = RowIndex::of(blockIdx.x, job.probe.shape[1], slopes.plain.tiles);
  const int64_t head = blockIdx.x / slopes.plain.tiles;
  write_tile<Element>(slopes.plain, head, at.row,
                      [&](int term, int column) { return slope_entry<Element>(job, at, term, column); });
  write_tile<Element>(slopes.transposed, head, at.row,
                      [&](int channel, int row) { return slope_entry<Element>(job, at, row, channel); });
  // A quad takes a column.
  static_assert(kCoveringThreads == kPackedSide * kQuad);
  const int column = at.row * kPackedSide + static_cast<int>(threadIdx.x / kQuad);
  float sum = 0;
#pragma unroll 8
  for (int term = lane_index() % kQuad; term < job.dim(); term += kQuad) {
    sum =
        fmaf(*element_at<float>(job.probe, at.batch, at.head, term), slope_entry<Element>(job, at, term, column), sum);
  }
  sum = sum_over(kQuad, sum);
  if (lane_index() % kQuad == 0) slopes.of_probe[head * kMaxDim + column] = sum;
}

// It finds u twice, tile by tile, since a wide head's would not fit in the registers.
template <typename Format, int kSlabs>
class TiltedBand {
  using Element = Format::Element;
  using Rows = Format::Rows;

 public:
  BLOCKSIEVE_DEVICE TiltedBand(const TiltGradients& job, const BothSlopes& slopes, const RowIndex& at)
      : job_(job),
        slopes_(slopes),
        at_(at),
        kv_head_(at.batch * job.tilting.probe.shape[1] + job.tilting.kv_head(at.head)),
        queries_(read(job.tilting.q)),
        d_out_(read(job.tilting.out)) {
    for_each_tile([&](int side, int /*tile*/, const float (&u)[Piece::kChannels], float (&d_out)[Piece::kChannels]) {
#pragma unroll
      for (int i = 0; i < Piece::kChannels; ++i) {
        squares_[side] = fmaf(u[i], u[i], squares_[side]);
        along_u_[side] = fmaf(u[i], d_out[i], along_u_[side]);
      }
    });
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      squares_[side] = sum_over(kQuad, squares_[side]);
      along_u_[side] = sum_over(kQuad, along_u_[side]);
    }
  }

  BLOCKSIEVE_DEVICE void write_d_shares() const {
    const float reach = *element_at<float>(job_.tilting.slope.reach, at_.batch, job_.tilting.kv_head(at_.head));
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (!exists(side) || lane_index() % kQuad != 0) continue;
      // A term that is not finite was left out of the result.
      *element_at<float>(job_.d_shares, at_.batch, at_.head, place(side)) =
          tilted(0, tilt_factor(reach, squares_[side]) * along_u_[side], FLT_MAX);
    }
  }

  BLOCKSIEVE_DEVICE void write_dq() {
    for_each_tile([&](int side, int tile, const float (&u)[Piece::kChannels], float (&d_out)[Piece::kChannels]) {
      const float along = along_u_[side] / (1 + squares_[side]);
#pragma unroll
      for (int i = 0; i < Piece::kChannels; ++i) d_out[i] = fmaf(-along, u[i], d_out[i]);
      d_out_.at[side][tile] = Piece::of<Element>(d_out);
    });
    const BandOperand<kSlabs> directions(d_out_);
    const Tilting& tilting = job_.tilting;
    float factors[2];
    int tokens[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      factors[side] = tilting.scale * tilt_factor(tilting.length({at_.batch, at_.head, place(side)}), squares_[side]);
      tokens[side] = tilting.chunks.order_of(at_.batch, at_.head)[place(side)];
    }
    const Band<kSlabs> of_kept = read(job_.parts_of_dq[0]);
    const Band<kSlabs> of_tail = read(job_.parts_of_dq[1]);
#pragma unroll
    for (int tile = 0; tile < kSlabs; ++tile) {
      const TileAccumulator changes = directions.template times<Element>(tile_at(slopes_.transposed, kv_head_, tile));
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        float dq[Piece::kChannels];
        float more[Piece::kChannels];
        of_kept.at[side][tile].template widen_to<Element>(dq);
        of_tail.at[side][tile].template widen_to<Element>(more);
        // An overflow of float16 must show, since a loss scaler looks for it.
#pragma unroll
        for (int i = 0; i < Piece::kChannels; ++i)
          dq[i] = tilted(dq[i] + more[i], factors[side] * changes.at(side, i), FLT_MAX);
        if (!exists(side)) continue;
        Rows(job_.dq, at_.batch, at_.head)
            .write(tokens[side], tile * kPackedSide + own_eight(), Piece::of<Element>(dq));
      }
    }
  }

 private:
  [[nodiscard]] BLOCKSIEVE_DEVICE bool exists(int side) const {
    return at_.row * kWarpRows + row_in_warp(side) < job_.tilting.places();
  }
  // Past the last place, it repeats that.
  [[nodiscard]] BLOCKSIEVE_DEVICE int place(int side) const {
    return std::min(at_.row * kWarpRows + row_in_warp(side), job_.tilting.places() - 1);
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE Band<kSlabs> read(const Tensor& by_place) const {
    Band<kSlabs> band;
#pragma unroll
    for (int side = 0; side < 2; ++side) band.read(side, Rows(by_place, at_.batch, at_.head), place(side));
    return band;
  }

  template <typename Visit>
  BLOCKSIEVE_DEVICE void for_each_tile(const Visit& visit) {
#pragma unroll
    for (int tile = 0; tile < kSlabs; ++tile) {
      float u[2][Piece::kChannels];
      find_u<Element>(u, queries_, job_.tilting.scale, slopes_.plain, slopes_.of_probe, kv_head_, tile);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        float d_out[Piece::kChannels];
        d_out_.at[side][tile].template widen_to<Element>(d_out);
        visit(side, tile, u[side], d_out);
      }
    }
  }

  const TiltGradients& job_;
  const BothSlopes& slopes_;
  RowIndex at_;
  int64_t kv_head_;
  BandOperand<kSlabs> queries_;
  Band<kSlabs> d_out_;
  float squares_[2] = {};
  float along_u_[2] = {};
};

template <typename Format, int kSlabs>
BLOCKSIEVE_DEVICE void find_tilt_gradients(const TiltGradients& job, const BothSlopes& slopes, bool writes_dq) {
  const Tensor& q = job.tilting.q;
  for_each_warp(q.shape[0] * q.shape[1] * bands_per_head(job.tilting), [&](int64_t flat) {
    TiltedBand<Format, kSlabs> band(job, slopes, RowIndex::of(flat, q.shape[1], bands_per_head(job.tilting)));
    if (writes_dq) {
      band.write_dq();
    } else {
      band.write_d_shares();
    }
  });
}

}  // namespace

#define VIDEO_PACK_BOTH_SLOPES(name, dtype)                                                                         \
  extern "C" __global__ void name(const __grid_constant__ Tilting job, const __grid_constant__ BothSlopes slopes) { \
    pack_both_slopes<ElementOf<dtype>>(job, slopes);                                                                \
  }
BLOCKSIEVE_DEFINE_KERNELS(kPackBothSlopes, BLOCKSIEVE_VIDEO_PACK_BOTH_SLOPES, VIDEO_PACK_BOTH_SLOPES);

#define VIDEO_TILT_GRADIENTS(name, dtype, is_vector, width)                                                        \
  extern "C" __global__ void __launch_bounds__(kCoveringThreads, (width) > 64 ? 2 : 3)                             \
      name(const __grid_constant__ TiltGradients job, const __grid_constant__ BothSlopes slopes, bool writes_dq) { \
    find_tilt_gradients<Format<dtype, is_vector>, (width) / kPackedSide>(job, slopes, writes_dq);                  \
  }
BLOCKSIEVE_DEFINE_KERNELS(kTiltGradients, BLOCKSIEVE_VIDEO_TILT_GRADIENTS, VIDEO_TILT_GRADIENTS);

}  // namespace blocksieve::gpu
