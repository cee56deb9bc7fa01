// The arithmetic of selection: means of tokens, and their products.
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
