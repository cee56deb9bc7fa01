// Moves a panel's tokens between a caller's tensor and lines, in which each token has a lane.
#pragma once

// Two tensors' tokens of one chunk, as floats.
struct alignas(kCacheLine) ChunkBuffer {
  using Rows = std::array<float, kChunk * kRowStride>;
  Rows first;  // also carries a panel's tokens in and its results out
  Rows second;

  void read(const Tensor& for_first, const Tensor& for_second, const Tokens& tokens) {
    read_rows(for_first, tokens, first.data(), kRowStep);
    read_rows(for_second, tokens, second.data(), kRowStep);
  }
};
static_assert(kPanel <= kChunk);

using Lanes = std::array<float, kPanel>;

inline Line same_in_all_lanes(float value) {
  Line line;
  for (Vec& vector : line) vector = broadcast(value);
  return line;
}

inline Lanes lanes_of(const Line& line) {
  Lanes lanes{};
  std::memcpy(lanes.data(), &line, sizeof(line));
  return lanes;
}

// Gives one line for each column, times `factor`. Spare lanes get zeros.
void read_lines(const Tensor& tensor, const Tokens& tokens, float factor, ChunkBuffer& buffer, Line* lines) {
  read_rows(tensor, tokens, buffer.first.data(), kPanel);
  for (int vector = 0; vector < kPanelVectors; ++vector) {
    const float* rows = buffer.first.data() + kRowStride * kLanes * vector;
    for (int column = 0; column < tensor.shape[3]; column += kLanes) {
      Square square{};
      for (int lane = 0; lane < kLanes; ++lane) {
        square[lane] = load(rows + lane * kRowStride + column) * broadcast(factor);
      }
      transpose(square);
      for (int lane = 0; lane < kLanes; ++lane) lines[column + lane][vector] = square[lane];
    }
  }
}

// Writes `result(column, vector)`, and tells whether all of it is finite as a float.
template <typename Result>
bool write_lines(const Tensor& tensor, const Tokens& tokens, ChunkBuffer& buffer, const Result& result) {
  Line poison{};  // NaN once any of a token's results is not finite
  for (int vector = 0; vector < kPanelVectors; ++vector) {
    float* rows = buffer.first.data() + kRowStride * kLanes * vector;
    for (int column = 0; column < tensor.shape[3]; column += kLanes) {
      Square square{};
      for (int lane = 0; lane < kLanes; ++lane) {
        square[lane] = result(column + lane, vector);
        poison[vector] = multiply_add(square[lane], broadcast(0), poison[vector]);
      }
      transpose(square);
      for (int lane = 0; lane < kLanes; ++lane) store(rows + lane * kRowStride + column, square[lane]);
    }
  }
  write_rows(tensor, tokens, buffer.first.data());
  const Lanes lanes = lanes_of(poison);
  return std::count(lanes.begin(), lanes.begin() + tokens.count, 0.0F) == tokens.count;
}
