// The two products of the forward pass on bfloat16 as it is, for instructions that multiply two terms in each lane.
//
// A word holds two consecutive terms: two columns for the scores, and two keys for the weighted sums. Vec carries words
// as it does floats. The instructions read subnormals as zero.
#pragma once

// The rows and the terms of a product are padded to multiples of this.
constexpr int kPairedStep = 2 * kLanes;
static_assert(kChunk % kPairedStep == 0 && kMaxDim % kPairedStep == 0);

// Rows of bfloat16, each an odd number of cache lines so that a column spreads over all sets of the cache.
template <int kRows, int kTermsInRow>
using PairedRows = std::array<std::array<BFloat16, kTermsInRow + kCacheLine / sizeof(BFloat16)>, kRows>;

inline __m512bh as_pairs(Vec words) { return __builtin_bit_cast(__m512bh, words.lanes); }
inline __m512i as_bits(Vec words) { return _mm512_castps_si512(words.lanes); }
inline Vec as_words(__m512i bits) { return {_mm512_castsi512_ps(bits)}; }

// sums + a.low * b.low + a.high * b.high
inline Vec multiply_add_pairs(Vec a, Vec b, Vec sums) {
  return {_mm512_dpbf16_ps(sums.lanes, as_pairs(a), as_pairs(b))};
}

// Rounds both to bfloat16.
inline Vec pair(Vec low, Vec high) {
  const __m512i halves = __builtin_bit_cast(__m512i, _mm512_cvtne2ps_pbh(high.lanes, low.lanes));
  const __m512i alternating = _mm512_set_epi16(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8,  //
                                               23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  return as_words(_mm512_permutexvar_epi16(alternating, halves));
}

// Pairs the lines that are `wanted` into `words`, at half their index, with zeros in place of the lines outside
// `given`.
inline void pair_lines(const Line* lines, const Interval& given, const Interval& wanted, Line* words) {
  const Line zeros{};
  const auto line = [&](int index) { return given.has(index) ? lines + index : &zeros; };
  for (int index = wanted.begin; index < wanted.end; index += 2) {
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      words[index / 2][vector] = pair((*line(index))[vector], (*line(index + 1))[vector]);
    }
  }
}

using TokenRows = PairedRows<kChunk, kMaxDim>;
using ColumnRows = PairedRows<kMaxDim, kChunk>;

// Pads the tokens and their columns with zeros.
inline void copy_tokens(const Tensor& tensor, const Tokens& tokens, TokenRows& rows) {
  const auto dim = static_cast<int>(tensor.shape[3]);
  const int64_t stride = tensor.strides[3];
  const int vector_columns = stride == 1 ? dim / kPairedStep * kPairedStep : 0;
  for (int token = 0; token < tokens.count; ++token) {
    const auto* from = element_at<const BFloat16>(tensor, tokens.slab, tokens.head, tokens.first + token);
    BFloat16* to = rows[token].data();
    for (int column = 0; column < vector_columns; column += kPairedStep) {
      _mm512_store_si512(to + column, _mm512_loadu_si512(from + column));
    }
    if (dim % kPairedStep != 0) _mm512_store_si512(to + dim - dim % kPairedStep, _mm512_setzero_si512());
    for (int column = vector_columns; column < dim; ++column) to[column] = from[column * stride];
  }
  for (int token = tokens.count; token < round_up(tokens.count, kPairedStep); ++token) rows[token].fill({});
}

// Of kPairedStep tokens and as many columns. Pairing the tokens first leaves two squares of words to transpose.
inline void transpose_tokens(const TokenRows& rows, int first_token, int first_column, ColumnRows& columns) {
  constexpr __mmask32 kHighHalves = 0xAAAAAAAA;
  for (int parity = 0; parity < 2; ++parity) {
    Square square{};
    BLOCKSIEVE_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      const __m512i low = _mm512_load_si512(&rows[first_token + 2 * lane][first_column]);
      const __m512i high = _mm512_load_si512(&rows[first_token + 2 * lane + 1][first_column]);
      square[lane] = as_words(parity == 0 ? _mm512_mask_blend_epi16(kHighHalves, low, _mm512_slli_epi32(high, 16))
                                          : _mm512_mask_blend_epi16(kHighHalves, _mm512_srli_epi32(low, 16), high));
    }
    transpose(square);
    BLOCKSIEVE_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) {
      _mm512_store_si512(&columns[first_column + 2 * lane + parity][first_token], as_bits(square[lane]));
    }
  }
}

// FloatProducts describes the members. `Unit::multiply(factors, rows, words, terms, results, merge, lookahead)` merges
// the sum over `terms` of factors[row][term] * that term of `words` into results[row], for each of `rows`.
template <typename Unit>
class alignas(kCacheLine) PairedProducts {
 public:
  using Queries = std::array<Line, kMaxDim / 2>;
  using Registers = typename Unit::Registers;
  // Dividing by the sum of the unrounded weights would break the accuracy rule.
  static constexpr int kWeightSums = 2;
  static constexpr int kColumnStep = kPairedStep;

  void read_queries(const Problem& problem, const Tokens& tokens, float factor, Queries& queries) {
    FloatProducts::Queries lines;
    read_lines(problem.q, tokens, factor, stage, lines.data());
    pair_lines(lines.data(), {0, problem.dim}, padded(0, problem.dim), queries.data());
  }

  void read_chunk(const Problem& problem, const Tokens& tokens) {
    copy_tokens(problem.v, tokens, keys_);
    for (int token = 0; token < tokens.count; token += kPairedStep) {
      for (int column = 0; column < problem.dim; column += kPairedStep) transpose_tokens(keys_, token, column, values_);
    }
    copy_tokens(problem.k, tokens, keys_);
  }

  void score(const Problem& problem, const Sight& sight, int /*chunks_done*/, const Queries& queries,
             ChunkLines& scores, Lookahead& lookahead) const {
    Unit::multiply(keys_, padded(sight.begin(), sight.end()), queries.data(), padded(0, problem.dim), scores.data(),
                   Replace{}, lookahead);
  }

  void add_weighted(const Problem& problem, const Sight& sight, int /*chunks_done*/, const ChunkLines& weights,
                    const Line& fade, Line* sums, Lookahead& lookahead) const {
    const Interval keys = padded(sight.begin(), sight.end());
    std::array<Line, kChunk / 2> words;
    pair_lines(weights.data(), {sight.begin(), sight.end()}, keys, words.data());

    const Vec ones = pair(broadcast(1), broadcast(1));
    const FadeAndAdd merge{fade};
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      Vec total = broadcast(0);
      for (int key = keys.begin; key < keys.end; key += 2)
        total = multiply_add_pairs(words[key / 2][vector], ones, total);
      sums[kWeightSums - 1][vector] = merge.merge(sums[kWeightSums - 1][vector], total, vector);
    }
    Unit::multiply(values_, padded(0, problem.dim), words.data(), keys, sums + kWeightSums, merge, lookahead);
  }

  Stage stage;

 private:
  static Interval padded(int begin, int end) { return {begin / kPairedStep * kPairedStep, round_up(end, kPairedStep)}; }

  TokenRows keys_;  // the values pass through here
  ColumnRows values_;
};

// A product's rows are taken this many at a time, and each such step prefetches one token.
constexpr int kPairedRows = 8;
