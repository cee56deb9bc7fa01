// The arithmetic of selection: means of tokens, their products, and those of small matrices.
#pragma once

static_assert(kMeanPadding % kLanes == 0 && kMaxDim % kMeanPadding == 0);

void mean(const Tensor& tensor, const Tokens& tokens, float* result) {
  constexpr int kGroup = 16;  // tokens, few enough for the first-level cache
  auto* rows = static_cast<float*>(thread_scratch(kGroup * kRowStride * sizeof(float)));
  const auto dim = static_cast<int>(tensor.shape[3]);
  std::fill_n(result, round_up(dim, kMeanPadding), 0.0F);
  for (int done = 0; done < tokens.count; done += kGroup) {
    read_rows(tensor, tokens.part(done, kGroup), rows, kGroup);
    for (int column = 0; column < dim; column += kLanes) {
      Vec sum = load(rows + column);
      for (int row = 1; row < kGroup; ++row) sum = sum + load(rows + row * kRowStride + column);
      store(result + column, load(result + column) + sum);
    }
  }
  const Vec count = broadcast(static_cast<float>(tokens.count));
  for (int column = 0; column < dim; column += kLanes) store(result + column, load(result + column) / count);
}

void products(const float* mean, const float* others, int count, int padded_dim, float* results) {
  // Transposing the lanes' sums of several products adds them all up at once.
  for (int first = 0; first < count; first += kLanes) {
    const int group = std::min(kLanes, count - first);
    Square sums{};
    for (int member = 0; member < group; ++member) {
      const float* other = others + ptrdiff_t{first + member} * padded_dim;
      Vec sum = broadcast(0);
      for (int column = 0; column < padded_dim; column += kLanes) {
        sum = multiply_add(load(mean + column), load(other + column), sum);
      }
      sums[member] = sum;
    }
    transpose(sums);
    Vec total = broadcast(0);
    for (const Vec& sum : sums) total = total + sum;
    std::array<float, kLanes> totals{};
    store(totals.data(), total);
    std::copy_n(totals.data(), group, results + first);
  }
}

template <int kRows>
void add_rows_of_product(const LeftFactor& left, int first_row, const float* right, int columns, float* sums) {
  for (int column = 0; column < columns; column += 2 * kLanes) {
    std::array<std::array<Vec, 2>, kRows> held{};
    for (int term = 0; term < left.terms; ++term) {
      const float* const terms = right + ptrdiff_t{term} * columns + column;
      const std::array pair{load(terms), load(terms + kLanes)};
      BLOCKSIEVE_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Vec factor = broadcast(left.first[(first_row + row) * left.row_stride + term * left.term_stride]);
        held[row] = {multiply_add(factor, pair[0], held[row][0]), multiply_add(factor, pair[1], held[row][1])};
      }
    }
    BLOCKSIEVE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      float* const to = sums + ptrdiff_t{first_row + row} * columns + column;
      store(to, load(to) + held[row][0]);
      store(to + kLanes, load(to + kLanes) + held[row][1]);
    }
  }
}

void add_product(const LeftFactor& left, const float* right, int columns, float* sums) {
  constexpr int kRows = 4;
  int row = 0;
  for (; row + kRows <= left.rows; row += kRows) add_rows_of_product<kRows>(left, row, right, columns, sums);
  for (; row < left.rows; ++row) add_rows_of_product<1>(left, row, right, columns, sums);
}
