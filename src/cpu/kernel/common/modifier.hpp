// ALiBi, the weight of pooled keys, and dropout, on the pairs of a panel and a chunk.
#pragma once

// A pair gets the same bits whether the panel holds its query or its key.
class Modifier {
 public:
  Modifier(const Problem& problem, const Place& place) : problem_(problem), place_(place) {}

  [[nodiscard]] const Place& place() const { return place_; }

  // Comes before scores are hidden.
  void add_bias(const EdgeMask& edge, ChunkLines& scores) const {
    if (is_given(problem_.modifiers.slopes)) add_bias(edge.begin(), edge.end(), scores);
    if (has_pooled_keys()) weigh_pooled(scores);
  }

  [[nodiscard]] bool has_pooled_keys() const { return problem_.chunks.is_pooled(place_.first_key() / kChunk); }

  // A pooled key's weight is part of its query's share, so its gradient takes in the share's.
  void add_d_shares(const Tensor& d_shares, ChunkLines& d_weights) const {
    if (!has_pooled_keys()) return;
    const int first = place_.first_query();
    add_by_token(Side::kQueries, element_at<float>(d_shares, place_.sequence, place_.head, first),
                 d_shares.shape[2] - first, 1, d_weights);
  }

  // Clears the pairs that are dropped, and scales the others. It serves weights and their gradients alike.
  void drop(const EdgeMask& edge, ChunkLines& lines) const {
    if (problem_.modifiers.drops()) drop(edge.begin(), edge.end(), lines);
  }

 private:
  void weigh_pooled(ChunkLines& scores) const {
    const ChunkRules& rules = problem_.chunks;
    const int chunk = place_.first_key() / kChunk;
    const int first = place_.first_key() % kChunk;
    const float* const biases = rules.biases_of(rules.head(place_.sequence, problem_.kv_head(place_.head)), chunk);
    add_by_token(Side::kKeys, biases + first, kChunk - first, Scale(problem_.scale).gain_in_base_two, scores);
  }

  // Adds to each pair the term of its query or of its key, over `divisor`. Tokens from `count` on have none.
  BLOCKSIEVE_NEVER_INLINE void add_by_token(Side side, const float* terms, int64_t count, float divisor,
                                            ChunkLines& lines) const {
    std::array<float, kChunk> added{};
    for (int token = 0; token < std::min<int64_t>(count, kChunk); ++token) added[token] = terms[token] / divisor;
    for (int column = 0; column < kChunk; ++column) {
      for (size_t vector = 0; vector < kPanelVectors; ++vector) {
        const Vec term = side == place_.rows ? load(&added[vector * kLanes]) : broadcast(added[column]);
        lines[column][vector] = lines[column][vector] + term;
      }
    }
  }

  // Vec has no integers. The compiler vectorises the loops over lanes.
  BLOCKSIEVE_NEVER_INLINE void add_bias(int begin, int end, ChunkLines& scores) const {
    // The gain is still to be applied to the scores, and so to this.
    const Vec step = broadcast(-problem_.modifiers.slope(place_.sequence, place_.head) / Scale(problem_.scale).gain);
    const int diagonal = place_.diagonal;
    for (int column = begin; column < end; ++column) {
      Lanes distances{};
      for (int row = 0; row < kPanel; ++row) distances[row] = static_cast<float>(std::abs(row + diagonal - column));
      for (size_t vector = 0; vector < kPanelVectors; ++vector) {
        scores[column][vector] = multiply_add(load(&distances[vector * kLanes]), step, scores[column][vector]);
      }
    }
  }

  BLOCKSIEVE_NEVER_INLINE void drop(int begin, int end, ChunkLines& lines) const {
    const Dropout dropout(problem_.modifiers, place_.sequence, place_.head);
    const auto code = [&](bool of_query, int token) {
      return of_query ? dropout.query_code(token) : dropout.key_code(token);
    };
    const bool by_query = place_.rows == Side::kQueries;
    std::array<uint32_t, kPanel> row_codes{};
    for (int row = 0; row < kPanel; ++row) row_codes[row] = code(by_query, place_.first_row + row);
    std::array<uint32_t, kChunk> column_codes{};
    for (int column = 0; column < kChunk; ++column)
      column_codes[column] = code(!by_query, place_.first_column + column);

    const Modifiers modifiers = problem_.modifiers;
    for (int column = begin; column < end; ++column) {
      Lanes factors{};
      for (int row = 0; row < kPanel; ++row) {
        factors[row] = modifiers.keeps(row_codes[row], column_codes[column]) ? modifiers.kept_factor : 0;
      }
      for (size_t vector = 0; vector < kPanelVectors; ++vector) {
        lines[column][vector] = lines[column][vector] * load(&factors[vector * kLanes]);
      }
    }
  }

  const Problem& problem_;
  Place place_;
};
