// A small matrix of floats, for the products of a video's stages.
#pragma once

#include <span>
#include <vector>

#include "cpu/common/token.hpp"
#include "cpu/kernel/isa.hpp"

namespace blocksieve::cpu {

// Starts as zeros. Its rows are padded.
class Matrix {
 public:
  Matrix(int rows, int columns)
      : stride_(ceil_div(columns, kProductColumns) * kProductColumns), values_(static_cast<size_t>(rows) * stride_) {}

  [[nodiscard]] float* operator[](int row) { return values_.data() + ptrdiff_t{row} * stride_; }
  [[nodiscard]] const float* operator[](int row) const { return values_.data() + ptrdiff_t{row} * stride_; }
  [[nodiscard]] std::span<const float> values() const { return values_; }
  [[nodiscard]] int stride() const { return stride_; }

  // `right` has as many columns as this.
  void add_product(const LeftFactor& left, const Matrix& right) {
    chosen_kernels().add_product(left, right[0], stride_, values_.data());
  }

 private:
  int stride_;
  std::vector<float> values_;
};

// A row for each token.
inline Matrix times(std::span<const Token> tokens, int dim, const Matrix& right) {
  const auto rows = static_cast<int>(tokens.size());
  Matrix result(rows, right.stride());
  result.add_product({tokens.front().data(), rows, dim, kMaxDim, 1}, right);
  return result;
}

}  // namespace blocksieve::cpu
