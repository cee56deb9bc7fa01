// Rows of a 16-bit tensor in shared memory, and their way there and back.
#pragma once

#include "cuda/common/tokens/staging.hpp"
#include "cuda/common/tokens/tokens.cuh"
#include "cuda/warp/shared.cuh"

namespace blocksieve::sm80 {

using gpu::QueryTokens;
using gpu::Tokens;

using gpu::fresh_lane_index;
using gpu::fresh_thread_index;
using gpu::start_copy;
using gpu::wait_tiles;

// The tokens from `token` on, and their channels from `channel` on.
BLOCKSIEVE_DEVICE Tokens starting_at(const Tokens& tokens, int token, int channel = 0) {
  return {tokens.first + token * tokens.stride + channel, tokens.stride, tokens.count - token, tokens.dim - channel};
}

// A row is cut in pieces of 16 bytes. Piece p lies at p ^ (row % 8), which spreads a column over all banks.
template <int kRows, int kDim>
class alignas(128) Tile {
  static constexpr int kPieceChannels = gpu::kVectorBytes / sizeof(uint16_t);
  static constexpr int kPieces = kDim / kPieceChannels;
  static constexpr int kRowBytes = kPieces * gpu::kVectorBytes;

 public:
  // Starts a copy, by all kThreads of the CTA. What the tokens do not cover becomes zeros, and is not read.
  template <int kThreads>
  BLOCKSIEVE_DEVICE void start_loading(const Tokens tokens, uint32_t thread = threadIdx.x) {
    constexpr int kStep = kThreads / kPieces;
    static_assert(kRows % kStep == 0);
    const auto row = static_cast<int>(thread / kPieces);
    const auto piece = static_cast<int>(thread % kPieces);
    const int rows_left = piece * kPieceChannels < tokens.dim ? tokens.count - row : 0;
    const uint16_t* from = tokens.first + row * tokens.stride + piece * kPieceChannels;
#pragma unroll
    for (int down = 0; down < kRows; down += kStep, from += kStep * tokens.stride) {
      start_copy(address(row + down % 8, piece) + down / 8 * 8 * kRowBytes, from, down < rows_left);
    }
  }

  // The same for the first `count` rows, each of which `row_at` finds.
  template <int kThreads, typename RowAt>
  BLOCKSIEVE_DEVICE void start_gathering(int count, int dim, const RowAt& row_at) {
    const auto piece = static_cast<int>(threadIdx.x % kPieces);
    for (auto row = static_cast<int>(threadIdx.x / kPieces); row < kRows; row += kThreads / kPieces) {
      start_copy(address(row, piece), row_at(std::min(row, count - 1)) + piece * kPieceChannels,
                 row < count && piece * kPieceChannels < dim);
    }
  }

  // The same for a tile of queries.
  template <int kThreads>
  BLOCKSIEVE_DEVICE void start_gathering(const QueryTokens& queries) {
    constexpr int kStep = kThreads / kPieces;
    const auto row = static_cast<int>(threadIdx.x / kPieces);
    const auto piece = static_cast<int>(threadIdx.x % kPieces);
    int tokens[kRows / kStep];
#pragma unroll
    for (int i = 0; i < kRows / kStep; ++i) tokens[i] = queries.token(row + i * kStep);
#pragma unroll
    for (int i = 0; i < kRows / kStep; ++i) {
      start_copy(address(row + i * kStep, piece), queries.head + tokens[i] * queries.stride + piece * kPieceChannels,
                 row + i * kStep < queries.count && piece * kPieceChannels < queries.dim);
    }
  }

  // A lane's place in the tile's squares of 16 x 16 elements.
  struct Squares {
    uint32_t first;

    // The one at a row and a channel that are multiples of 16.
    template <bool kTransposed>
    BLOCKSIEVE_DEVICE void read(int first_row, int first_channel, uint32_t (&words)[4]) const {
      gpu::read_matrices<kTransposed>(words, moved(first, first_row, first_channel));
    }
    [[nodiscard]] BLOCKSIEVE_DEVICE Squares from(int row) const { return {first + row * kRowBytes}; }
  };

  // A square is the left operand of a product, or transposed, the right operands of two.
  [[nodiscard]] BLOCKSIEVE_DEVICE Squares by_columns(int lane) const { return {address(lane % 16, lane / 16)}; }

  // A square is the right operands of two products with the transpose of the tile, or transposed, the left operand of
  // one.
  [[nodiscard]] BLOCKSIEVE_DEVICE Squares by_rows(int lane) const {
    return {address(lane % 8 + lane / 16 * 8, lane / 8 % 2)};
  }

  template <bool kTransposed>
  BLOCKSIEVE_DEVICE void read_by_columns(int first_row, int first_channel, uint32_t (&words)[4]) const {
    by_columns(gpu::lane_index()).template read<kTransposed>(first_row, first_channel, words);
  }

  template <bool kTransposed>
  BLOCKSIEVE_DEVICE void read_by_rows(int first_row, int first_channel, uint32_t (&words)[4]) const {
    by_rows(gpu::lane_index()).template read<kTransposed>(first_row, first_channel, words);
  }

  // These two move a warp's 16 rows.
  template <typename Element, int kColumns>
  BLOCKSIEVE_DEVICE void read(int first_row, gpu::Operand<Element, kColumns>& rows) const {
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      read_by_columns<false>(first_row, column, reinterpret_cast<uint32_t (&)[4]>(rows.at[column / 4]));
    }
  }

  template <typename Element, int kColumns>
  BLOCKSIEVE_DEVICE void write(int first_row, const gpu::Operand<Element, kColumns>& rows) {
#if __CUDA_ARCH__ >= 900
    const int lane = gpu::lane_index();
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      gpu::write_matrices(&rows.at[column / 4], moved(address(lane % 16, lane / 16), first_row, column));
    }
#else
    const uint32_t first = address(gpu::row_in_warp(0), 0) + gpu::lane_index() % gpu::kQuad * 4;
#pragma unroll
    for (int i = 0; i < rows.kSize; ++i) {
      asm volatile("st.shared.b32 [%0], %1;"
                   :
                   : "r"(moved(first, first_row + i % 2 * 8, i / 2 * kPieceChannels)), "r"(rows.at[i])
                   : "memory");
    }
#endif
  }

  // A warp's 16 rows go through the tile, so that global memory is written in whole pieces.
  template <typename Element>
  BLOCKSIEVE_DEVICE void store(int first_row, const gpu::Operand<Element, kDim>& rows, const QueryTokens& to) {
    const int lane = gpu::lane_index();
    const int own_token = to.token(first_row + lane % gpu::kWarpRows);
    write(first_row, rows);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < gpu::kWarpRows * kPieces; i += gpu::kWarp) {
      const int row = first_row + (i + lane) / kPieces;
      const int piece = (i + lane) % kPieces;
      const int token = __shfl_sync(gpu::kAllLanes, own_token, (i + lane) / kPieces);
      if (row < to.count && piece * kPieceChannels < to.dim) {
        reinterpret_cast<uint4*>(to.head + token * to.stride)[piece] = piece_at(row, piece);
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

}  // namespace blocksieve::sm80
