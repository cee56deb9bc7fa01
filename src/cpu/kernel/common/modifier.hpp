// ALiBi, the weight of pooled keys, and dropout, on the pairs of a panel and a chunk.
#pragma once

// A pair gets the same bits whether the panel holds its query or its key.
class Modifier {
 public:
  Modifier(const Problem& problem, const Place& place) : problem_(problem), place_(place) {}

  // Comes before scores are hidden.
  void add_bias(const EdgeMask& edge, ChunkLines& scores) const {
    if (is_given(problem_.modifiers.slopes)) add_bias(edge.begin(), edge.end(), scores);
    if (const int chunk = place_.first_column / kChunk; problem_.chunks.is_pooled(chunk)) weigh_pooled(chunk, scores);
  }

  // Clears the pairs that are dropped, and scales the others. It serves weights and their gradients alike.
  void drop(const EdgeMask& edge, ChunkLines& lines) const {
    if (problem_.modifiers.drops()) drop(edge.begin(), edge.end(), lines);
  }

 private:
  BLOCKSIEVE_NEVER_INLINE void weigh_pooled(int chunk, ChunkLines& scores) const {
    const ChunkRules& rules = problem_.chunks;
    const float* const biases = rules.biases_of(rules.head(place_.sequence, problem_.kv_head(place_.head)), chunk);
    const float gain = Scale(problem_.scale).gain_in_base_two;
    for (int column = 0; column < kChunk; ++column) {
      for (Vec& score : scores[column]) score = score + broadcast(biases[column] / gain);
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

    const float kept_factor = problem_.modifiers.kept_factor;
    for (int column = begin; column < end; ++column) {
      Lanes factors{};
      for (int row = 0; row < kPanel; ++row) {
        factors[row] = dropout.keeps(row_codes[row], column_codes[column]) ? kept_factor : 0;
      }
      for (size_t vector = 0; vector < kPanelVectors; ++vector) {
        lines[column][vector] = lines[column][vector] * load(&factors[vector * kLanes]);
      }
    }
  }

  const Problem& problem_;
  Place place_;
};
