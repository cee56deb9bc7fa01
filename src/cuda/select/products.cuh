// A CTA finds the products of the mean queries of a few rows of a mask, a group, with the mean keys.
#pragma once

#include "cuda/select/float_product.cuh"
#include "cuda/select/means.hpp"
#include "select/rules.hpp"

namespace blocksieve::gpu {

inline constexpr int kGroupRows = 8;
inline constexpr int kGroupThreads = kGroupRows * kWarp;

class GroupProducts {
 public:
  static constexpr int kSlab = kQuad * Piece::kChannels;

  // In shared memory.
  union Queries {
    float means[kMaxDim][kGroupRows];
    Piece pieces[kMaxDim / kSlab][kWarp];
  };

  // `products` is [kGroupRows, kv_blocks].
  BLOCKSIEVE_DEVICE GroupProducts(const Selection& selection, const RowIndex& first, float* products)
      : selection_(selection),
        first_(first),
        last_row_(std::min(first.row + kGroupRows, static_cast<int>(selection.result.shape[2])) - 1),
        columns_(static_cast<int>(selection.result.shape[3])),
        products_(products) {}

  BLOCKSIEVE_DEVICE void copy_given() const {
    constexpr int kAhead = 8;
    const int warp = warp_index();
    const float* const given = element_at<float>(selection_.scores, first_.batch, first_.head, row(warp));
    for (int first = lane_index(); first < columns_; first += kAhead * kWarp) {
      float scores[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i)
        scores[i] = given[std::min(first + i * kWarp, columns_ - 1) * selection_.scores.strides[3]];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (const int block = first + i * kWarp; block < columns_) products_[warp * columns_ + block] = scores[i];
      }
    }
  }

  BLOCKSIEVE_DEVICE void multiply_means(const Means& q, const Means& k, Queries& queries) const {
    const int dim = selection_.dim;
    const auto thread = static_cast<int>(threadIdx.x);
    const float* const own = means_of_head(q);
    for (int i = thread; i < dim * kGroupRows; i += kGroupThreads) {
      queries.means[i / kGroupRows][i % kGroupRows] = own[i / kGroupRows * q.blocks + row(i % kGroupRows)];
    }
    __syncthreads();
    const float* const keys =
        k.data + (first_.batch * selection_.kv_heads + selection_.kv_head(first_.head)) * dim * columns_;
    const int candidates = RowRule(selection_, {first_.batch, first_.head, last_row_}).candidates();
    for (int block = thread; block < candidates; block += kGroupThreads) {
      float sums[kGroupRows] = {};
#pragma unroll 8
      for (int channel = 0; channel < dim; ++channel) {
        const float key = keys[channel * columns_ + block];
#pragma unroll
        for (int i = 0; i < kGroupRows; ++i) sums[i] = fmaf(queries.means[channel][i], key, sums[i]);
      }
#pragma unroll
      for (int i = 0; i < kGroupRows; ++i) products_[i * columns_ + block] = sums[i];
    }
  }

  // Where k holds the means, in 16 bits and with vector rows. The order of a sum's terms is free, so a lane can
  // feed the tensor cores the neighbouring channels that it loads.
  template <typename Element>
  BLOCKSIEVE_DEVICE void multiply_tokens(const Means& q, Queries& queries) const {
    constexpr int kAhead = 4;
    static_assert(kMaxDim / kSlab == kGroupRows, "each warp reads one slab of the queries");
    const int warp = warp_index();
    const int channel = lane_index() % kQuad * Piece::kChannels;
    float mean[Piece::kChannels] = {};
#pragma unroll
    for (int i = 0; i < Piece::kChannels; ++i) {
      if (const int own = warp * kSlab + channel + i; own < selection_.dim)
        mean[i] = means_of_head(q)[own * q.blocks + row(row_in_warp(0))];
    }
    queries.pieces[warp][lane_index()] = Piece::of<Element>(mean);
    __syncthreads();
    const TokenRows<true> keys(selection_.k, first_.batch, selection_.kv_head(first_.head));
    for (int first = warp * kWarpRows; first < columns_; first += kGroupRows * kWarpRows) {
      float sums[4] = {};
      for (int slab = 0; slab * kSlab < selection_.dim; slab += kAhead) {
        Piece pieces[kAhead][2];
#pragma unroll
        for (int i = 0; i < 2 * kAhead; ++i) {
          const int block = std::min(first + row_in_warp(i % 2), columns_ - 1);
          pieces[i / 2][i % 2] = keys.read(block, (slab + i / 2) * kSlab + channel);
        }
#pragma unroll
        for (int i = 0; i < kAhead; ++i) add_slab<Element>(sums, pieces[i], queries.pieces[slab + i][lane_index()]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int block = first + row_in_warp(i / 2);
        if (block < columns_) products_[Sums<kGroupRows>::column(i) * columns_ + block] = sums[i];
      }
    }
  }

 private:
  [[nodiscard]] BLOCKSIEVE_DEVICE const float* means_of_head(const Means& q) const {
    return q.data + (first_.batch * selection_.heads + first_.head) * selection_.dim * q.blocks;
  }

  // A short group repeats its last.
  [[nodiscard]] BLOCKSIEVE_DEVICE int row(int index) const { return std::min(first_.row + index, last_row_); }

  // The tensor cores take all the bits of such floats.
  template <typename Element>
  static BLOCKSIEVE_DEVICE void add_slab(float (&sums)[4], const Piece (&keys)[2], const Piece& query) {
    float upper[Piece::kChannels];
    float lower[Piece::kChannels];
    float factors[Piece::kChannels];
    keys[0].widen_to<Element>(upper);
    keys[1].widen_to<Element>(lower);
    query.widen_to<Element>(factors);
#pragma unroll
    for (int i = 0; i < Piece::kChannels; i += 2) {
      multiply_floats(sums, {upper[i], lower[i], upper[i + 1], lower[i + 1]}, {factors[i], factors[i + 1]});
    }
  }

  const Selection& selection_;
  RowIndex first_;
  int last_row_;
  int columns_;
  float* products_;
};

}  // namespace blocksieve::gpu
