// Chooses blocks and attends over them, on the CPU. CMakeLists.txt, beside this file, builds it.
#include <blocksieve.h>

#include <cstdint>
#include <iostream>
#include <stdexcept>
#include <vector>

namespace {

constexpr int64_t kBlock = 64;
constexpr int64_t kBlocks = 4;
constexpr int64_t kTokens = kBlocks * kBlock;
constexpr int64_t kDim = 8;

void check(blocksieve_status status) {
  if (status != BLOCKSIEVE_OK) throw std::runtime_error(blocksieve_last_error());
}

blocksieve_tensor one_head(std::vector<float>& values) {
  return {values.data(), BLOCKSIEVE_FLOAT32, BLOCKSIEVE_CPU, {1, 1, kTokens, kDim}, {0, 0, kDim, 1}};
}

void run() {
  std::vector<float> q(kTokens * kDim);
  std::vector<float> k(q.size());
  std::vector<float> v(q.size());
  std::vector<float> out(q.size());
  // Synthetic: each block of queries resembles the next block of keys, and a value holds its block's number.
  for (int64_t token = 0; token < kTokens; ++token) {
    const int64_t block = token / kBlock;
    q[token * kDim + (block + 1) % kBlocks] = 8;
    k[token * kDim + block] = 8;
    v[token * kDim] = static_cast<float>(block);
  }

  std::vector<uint32_t> bits(kBlocks);  // a word serves 32 blocks of keys
  blocksieve_select_args selection{};
  selection.size = sizeof selection;
  selection.q = one_head(q);
  selection.k = one_head(k);
  selection.mask = {bits.data(), BLOCKSIEVE_CPU, 0, {1, 1, kBlocks, kBlocks}, {kBlock, kBlock}};
  selection.budget = 0.25;

  blocksieve_context context{};
  context.size = sizeof context;
  check(blocksieve_select_query(&selection, &context.workspace_bytes));
  std::vector<char> workspace(context.workspace_bytes);
  context.workspace = workspace.data();
  check(blocksieve_select(&selection, &context));

  blocksieve_attention_args attention{};
  attention.size = sizeof attention;
  attention.q = selection.q;
  attention.k = selection.k;
  attention.v = one_head(v);
  attention.out = one_head(out);
  attention.mask = selection.mask;
  check(blocksieve_attention(&attention, nullptr));

  for (int64_t block = 0; block < kBlocks; ++block) {
    std::cout << "block " << block << " reads block " << out[block * kBlock * kDim] << '\n';
  }
}

}  // namespace

int main() {
  try {
    run();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
