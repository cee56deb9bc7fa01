// Holds core/range.hpp and core/walk.hpp to the rules of blocksieve.h, by brute force over seeded random problems.
// Prints each claim that fails, with its seed. test_walk.py builds and runs it, with the number of problems as
// argument.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <initializer_list>
#include <limits>
#include <random>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/walk.hpp"

using namespace blocksieve;

namespace {

constexpr int kMaxFailures = 20;
// A chunk can hold keys of the window, and others of the sink or local range, and yet none of both.
constexpr int kVisitsPerNeedless = 50;
constexpr int kPlanes = 2;  // sequences, and heads

int seed = 0;
int failures = 0;

void expect(bool holds, const char* claim, int line) {
  if (holds) return;
  std::printf("seed %d, line %d: %s\n", seed, line, claim);
  if (++failures == kMaxFailures) std::exit(EXIT_FAILURE);
}

#define EXPECT(claim) expect(claim, #claim, __LINE__)

class Dice {
 public:
  explicit Dice(int value) : engine_(value) {}

  int below(int end) { return static_cast<int>(engine_() % end); }
  bool one_in(int times) { return below(times) == 0; }
  int among(std::initializer_list<int> choices) { return choices.begin()[below(static_cast<int>(choices.size()))]; }

  // Often at the end of a chunk, or beside it.
  int tokens(int most) {
    return one_in(2) ? below(most + 1) : std::clamp(below(most / kChunk + 1) * kChunk + below(3) - 1, 0, most);
  }

 private:
  std::mt19937 engine_;
};

int64_t floor_div(int64_t value, int64_t divisor) { return value / divisor - (value % divisor < 0 ? 1 : 0); }

Tensor list_of(std::vector<int64_t>& values) {
  return {values.data(), BLOCKSIEVE_INT64, BLOCKSIEVE_CPU, {std::ssize(values)}, {1}};
}

// Random rules, and one head of one sequence under them.
class Case {
 public:
  explicit Case(Dice& dice) : batch(dice.below(kPlanes)), head(dice.below(kPlanes)) {
    draw_lengths(dice);
    const int far = std::max(queries_, keys_);
    rules.causal = dice.one_in(2);
    if (dice.one_in(3)) rules.left = dice.tokens(dice.among({130, far}));
    if (dice.one_in(3)) rules.right = dice.tokens(dice.among({130, far}));
    if (rules.causal) rules.right = 0;
    if (!dice.one_in(3)) draw_streaming(dice, far);
    if (!dice.one_in(3)) draw_masks(dice);
  }
  Case(const Case&) = delete;  // the rules point into it

  [[nodiscard]] int tokens(Side side) const { return side == Side::kQueries ? queries_ : keys_; }

  // By every rule but the mask. The letters are those of blocksieve.h.
  [[nodiscard]] bool sees(int i, int j) const {
    const int shift = (rules.aligns_to_lengths ? length_ : keys_) - queries_;
    const int p = i + shift;
    if (i >= queries_ || j >= length_ || j < p - rules.left || j > p + rules.right) return false;
    if (rules.streaming.enabled == 0) return true;
    const auto [m, n] = rules.streaming.block;
    if (m == 0) return j < sinks_[head] || p - j < locals_[head];
    const int64_t g = floor_div(rules.causal ? i / m * m + m - 1 + shift : length_ - 1, n);
    return j / n < sinks_[head] || g - j / n < locals_[head];
  }

  [[nodiscard]] bool is_on(int query, int key) const {
    const Mask& mask = rules.mask;
    if (mask.bits == nullptr) return true;
    const int64_t plane = batch % mask.shape[0] * mask.shape[1] + head % mask.shape[1];
    const int64_t block = key / mask.block[1];
    const uint32_t* row = mask.bits + (plane * mask.shape[2] + query / mask.block[0]) * mask_words(mask);
    return (row[block / kWordBits] >> block % kWordBits & 1U) != 0;
  }

  int batch;
  int head;
  Visibility rules;
  Mask transposed{};

 private:
  void draw_lengths(Dice& dice) {
    // One side may be long enough for several words of the mask.
    const bool is_long = dice.one_in(4);
    queries_ = dice.tokens(is_long ? 4300 : 600);
    keys_ = !is_long && dice.one_in(6) ? queries_ : dice.tokens(is_long ? 130 : 600);
    if (dice.one_in(2)) std::swap(queries_, keys_);
    length_ = keys_;
    rules.q_tokens = queries_;
    rules.kv_tokens = keys_;
    if (dice.one_in(2)) {
      rules.q_packing = pack(dice, q_starts_, rules.q_tokens);
      rules.kv_packing = pack(dice, kv_starts_, rules.kv_tokens);
    }
    if (dice.one_in(3)) {
      lengths_[batch] = length_ = dice.tokens(keys_);
      rules.key_lengths = list_of(lengths_);
    }
    rules.aligns_to_lengths = dice.one_in(2);
  }

  // `longest` comes in as the length of this case's sequence.
  Packing pack(Dice& dice, std::vector<int64_t>& starts, int& longest) const {
    const int own = longest;
    longest += dice.below(200);
    starts = {dice.below(100)};
    for (int index = 0; index < kPlanes; ++index) {
      starts.push_back(starts.back() + (index == batch ? own : dice.tokens(longest)));
    }
    return {list_of(starts), static_cast<int>(starts.back()) + dice.below(100)};
  }

  void draw_streaming(Dice& dice, int far) {
    blocksieve_streaming& streaming = rules.streaming;
    streaming.enabled = 1;
    const bool in_blocks = dice.one_in(2);
    for (int64_t& side : streaming.block) side = in_blocks ? dice.among({64, 128, 192, 256}) : 0;
    const auto draw = [&](std::vector<int64_t>& list, int64_t& shared, Tensor& per_head) {
      for (int64_t& units : list) {
        units = in_blocks ? dice.below(4) : dice.tokens(dice.among({0, 130, 130, far}));
        if (dice.one_in(16)) units = std::numeric_limits<int64_t>::max();
      }
      if (dice.one_in(2)) {
        shared = list[head];
      } else {
        per_head = list_of(list);
      }
    };
    draw(sinks_, streaming.sink, streaming.head_sinks);
    draw(locals_, streaming.local, streaming.head_locals);
  }

  void draw_masks(Dice& dice) {
    Mask& mask = rules.mask;
    for (int64_t& side : mask.block) side = dice.among({64, 64, 128, 192, 320});
    mask.shape[0] = dice.among({1, kPlanes});
    mask.shape[1] = dice.among({1, kPlanes});
    mask.shape[2] = ceil_div<int64_t>(rules.q_tokens, mask.block[0]);
    mask.shape[3] = ceil_div<int64_t>(rules.kv_tokens, mask.block[1]);
    transposed = transposed_shape(mask);
    // The bits past a row's last block stay on, since a caller may leave anything there.
    bits_.assign(mask_rows(mask) * mask_words(mask), ~0U);
    transposed_bits_.assign(mask_rows(transposed) * mask_words(transposed), ~0U);
    mask.bits = bits_.data();
    transposed.bits = transposed_bits_.data();
    const auto turn_off = [](const Mask& in, int64_t plane, int64_t row, int64_t block) {
      in.bits[(plane * in.shape[2] + row) * mask_words(in) + block / kWordBits] &= ~(1U << block % kWordBits);
    };
    const int percent_on = dice.among({3, 30, 60, 95});
    for (int64_t flat = 0; flat < mask_rows(mask); ++flat) {
      for (int block = 0; block < mask.shape[3]; ++block) {
        if (dice.below(100) < percent_on) continue;
        turn_off(mask, flat / mask.shape[2], flat % mask.shape[2], block);
        turn_off(transposed, flat / mask.shape[2], block, flat % mask.shape[2]);
      }
    }
  }

  int queries_ = 0;
  int keys_ = 0;
  int length_ = 0;
  std::vector<int64_t> q_starts_;
  std::vector<int64_t> kv_starts_;
  std::vector<int64_t> lengths_ = std::vector<int64_t>(kPlanes);
  std::vector<int64_t> sinks_ = std::vector<int64_t>(kPlanes);
  std::vector<int64_t> locals_ = std::vector<int64_t>(kPlanes);
  std::vector<uint32_t> bits_;
  std::vector<uint32_t> transposed_bits_;
};

// What a tile's rows make of one chunk.
struct Truth {
  bool is_on = false;     // in the mask
  bool has_pair = false;  // by the other rules
  bool is_whole = true;
};

// Chunks in all tiles, to tell how often the walk does more than it has to.
struct Tally {
  int64_t visited = 0;
  int64_t needless = 0;
};

// Also checks the range row by row.
template <Side kRows, typename Range>
std::vector<Truth> truths_of(const Case& problem, const Range& range, const Span& tile) {
  constexpr bool kByQuery = kRows == Side::kQueries;
  const int columns = problem.tokens(kByQuery ? Side::kKeys : Side::kQueries);
  std::vector<Truth> chunks(ceil_div(columns, kChunk));
  for (int row = tile.start; row < tile.start + tile.count; ++row) {
    int first_met = -1;
    for (int first = 0; first < columns; first += kChunk) {
      uint64_t met = 0;
      for (int bit = 0; bit < kChunk; ++bit) {
        if (!(kByQuery ? problem.sees(row, first + bit) : problem.sees(first + bit, row))) continue;
        met |= uint64_t{1} << bit;
        if (first_met < 0) first_met = first + bit;
      }
      EXPECT(range.meets(row, first) == met);
      Truth& truth = chunks[first / kChunk];
      truth = {.is_on = kByQuery ? problem.is_on(row, first) : problem.is_on(first, row),
               .has_pair = truth.has_pair || met != 0,
               .is_whole = truth.is_whole && met == ~uint64_t{0}};
    }
    if constexpr (kByQuery) EXPECT(first_met < 0 || range.first_key(row) == first_met);
  }
  return chunks;
}

std::vector<int> rest_of(Walk& walk) {
  std::vector<int> chunks;
  for (int chunk = walk.next(); chunk < walk.end(); chunk = walk.next()) chunks.push_back(chunk);
  for (int again = 0; again < 3; ++again) EXPECT(walk.next() == walk.end());
  return chunks;
}

void check_walk(Walk walk, const std::vector<Truth>& chunks, Tally& tally) {
  const std::vector<int> visited = rest_of(walk);
  std::vector<int> expected;
  for (int chunk = 0; chunk < std::ssize(chunks); ++chunk) {
    const Truth& truth = chunks[chunk];
    if (!truth.is_on || !(truth.has_pair || std::ranges::binary_search(visited, chunk))) continue;
    expected.push_back(chunk);
    EXPECT(walk.is_edge(chunk) != truth.is_whole);
    tally.visited += 1;
    tally.needless += truth.has_pair ? 0 : 1;
  }
  EXPECT(visited == expected);

  for (const int parts : {1, 2, 3, 32}) {
    int count = 0;
    for (int part = 0; part < parts; ++part) count += walk.count(part, parts);
    EXPECT(count == std::ssize(visited));
  }
  for (int from = 0; from < std::ssize(chunks) + 2; ++from) {
    walk.seek(from);
    EXPECT(rest_of(walk) == std::vector(std::ranges::lower_bound(visited, from), visited.end()));
  }
}

template <Side kRows>
void check_tiles(const Case& problem, Dice& dice, Tally& tally) {
  using Range = std::conditional_t<kRows == Side::kQueries, KeyRange, QueryRange>;
  const Mask& mask = kRows == Side::kQueries ? problem.rules.mask : problem.transposed;
  const Sequence sequence(problem.rules, problem.batch);
  const int block = problem.rules.block_tokens(kRows);
  const int most = dice.among({16, 64, 64, 128, 128, 192});
  for (int first = 0; first < problem.tokens(kRows);) {
    const int count = std::min({most, problem.tokens(kRows) - first, block == 0 ? most : block - first % block});
    const Range range(problem.rules, sequence, problem.head, first);
    check_walk(Walk(range.cover(first, count), mask, problem.batch, problem.head, first),
               truths_of<kRows>(problem, range, {first, count}), tally);
    first += count;
  }
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 2) return EXIT_FAILURE;
  Tally of_queries;
  Tally of_keys;
  for (const int problems = std::stoi(arguments[1]); seed < problems; ++seed) {
    Dice dice(seed);
    const Case problem(dice);
    check_tiles<Side::kQueries>(problem, dice, of_queries);
    check_tiles<Side::kKeys>(problem, dice, of_keys);
  }
  for (const Tally& tally : {of_queries, of_keys}) {
    EXPECT(tally.needless * kVisitsPerNeedless < tally.visited);
  }
  return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
