// Rows of a 16-bit tensor in shared memory, and their way there and back.
#pragma once

#include "core/tensor.hpp"
#include "cuda/common/fragment.cuh"
#include "cuda/common/shared.cuh"
#include "cuda/common/staging.hpp"

namespace blocksieve::sm80 {

// Where a run of one head's tokens lies in global memory.
struct Tokens {
  uint16_t* first;
  int64_t stride;
  int count;
  int dim;  // a whole number of pieces

  static BLOCKSIEVE_DEVICE Tokens of(const Tensor& tensor, int64_t offset, int count) {
    return {static_cast<uint16_t*>(tensor.data) + offset, tensor.strides[2], count, static_cast<int>(tensor.shape[3])};
  }
};

// A row is cut in pieces of 16 bytes. Piece p lies at p ^ (row % 8), which spreads a column over all banks.
template <int kRows, int kDim>
class alignas(128) Tile {
  static constexpr int kPieceChannels = gpu::kVectorBytes / sizeof(uint16_t);
  static constexpr int kPieces = kDim / kPieceChannels;
  static constexpr int kRowBytes = kPieces * gpu::kVectorBytes;

 public:
  // Starts a copy, by all kThreads of the CTA. What the tokens do not cover becomes zeros, and is not read.
  template <int kThreads>
  BLOCKSIEVE_DEVICE void start_loading(const Tokens& tokens) {
    constexpr int kStep = kThreads / kPieces;
    const auto row = static_cast<int>(threadIdx.x / kPieces);
    const auto piece = static_cast<int>(threadIdx.x % kPieces);
    const int rows_left = piece * kPieceChannels < tokens.dim ? tokens.count - row : 0;
    const uint16_t* from = tokens.first + row * tokens.stride + piece * kPieceChannels;
#pragma unroll
    for (int down = 0; down < kRows; down += kStep, from += kStep * tokens.stride) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                   :
                   : "r"(address(row + down % 8, piece) + down / 8 * 8 * kRowBytes), "l"(from),
                     "r"(down < rows_left ? gpu::kVectorBytes : 0)
                   : "memory");
    }
  }

  // The 16 x 16 elements at a row and a channel that are multiples of 16, as the left operand of a product, or
  // transposed, as the right operands of two.
  template <bool kTransposed>
  BLOCKSIEVE_DEVICE void read_by_columns(int first_row, int first_channel, uint32_t (&words)[4]) const {
    const int lane = gpu::lane_index();
    gpu::read_matrices<kTransposed>(words, moved(address(lane % 16, lane / 16), first_row, first_channel));
  }

  // The same elements, as the right operands of two products with the transpose of the tile.
  BLOCKSIEVE_DEVICE void read_by_rows(int first_row, int first_channel, uint32_t (&words)[4]) const {
    const int lane = gpu::lane_index();
    gpu::read_matrices(words, moved(address(lane % 8 + lane / 16 * 8, lane / 8 % 2), first_row, first_channel));
  }

  // A warp's 16 rows go through the tile, so that global memory is written in whole pieces.
  template <typename Element>
  BLOCKSIEVE_DEVICE void store(int first_row, const gpu::Operand<Element, kDim>& rows, const Tokens& to) {
    const int lane = gpu::lane_index();
#pragma unroll
    for (int i = 0; i < rows.kSize; ++i) {
      reinterpret_cast<uint32_t*>(&piece_at(first_row + gpu::row_in_warp(i % 2), i / 2))[lane % gpu::kQuad] =
          rows.at[i];
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < gpu::kWarpRows * kPieces; i += gpu::kWarp) {
      const int row = first_row + (i + lane) / kPieces;
      const int piece = (i + lane) % kPieces;
      if (row < to.count && piece * kPieceChannels < to.dim) {
        reinterpret_cast<uint4*>(to.first + row * to.stride)[piece] = piece_at(row, piece);
      }
    }
  }

 private:
  BLOCKSIEVE_DEVICE uint4& piece_at(int row, int piece) { return pieces_[row][piece ^ (row & 7)]; }
  [[nodiscard]] BLOCKSIEVE_DEVICE uint32_t address(int row, int piece) const {
    return gpu::shared_address(&pieces_[row][piece ^ (row & 7)]);
  }

  // Written so that all but four of a lane's addresses differ by constants.
  static BLOCKSIEVE_DEVICE uint32_t moved(uint32_t address, int rows, int channels) {
    return (address ^ channels % 64 * 2) + channels / 64 * 128 + rows * kRowBytes;
  }

  uint4 pieces_[kRows][kPieces];
};

// Waits until every thread's copies have landed, and every warp is done with what it read before.
BLOCKSIEVE_DEVICE void await_tiles() {
  asm volatile("cp.async.wait_all;" : : : "memory");
  __syncthreads();
}

}  // namespace blocksieve::sm80
