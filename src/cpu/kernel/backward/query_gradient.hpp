// dq for one tile of queries, in two sweeps over its keys: the first finds each row's statistics, the second sums dq.
#pragma once

class alignas(kCacheLine) QueryPanel {
 public:
  void begin(const Backward& pass, const Tokens& queries, Stage& stage) {
    tokens_ = queries;
    gain_ = Scale(pass.scale).gain_in_base_two;
    operands_.read(pass, pass.q, pass.d_out, queries, stage);
    survey_.clear();
  }

  void pair_up(const Sight& sight, const Modifier& modifier, const Stage& stage, Pairing& pairing,
               Lookahead& lookahead) const {
    operands_.pair_up(sight, modifier, stage, pairing, lookahead);
    sight.hide(pairing.scores, kHiddenScore);
    sight.hide(pairing.d_weights, 0);
  }

  void survey(const Sight& sight, Pairing& pairing) {
    survey_.add(sight.of(pairing.scores), sight.of(pairing.d_weights), gain_);
  }

  // Ends the survey, and writes its results.
  void begin_sum(const Backward& pass, float unit, RowStatistics* all_statistics) {
    unit_ = unit;
    dq_.clear(pass);
    std::array<RowStatistics, kPanel> rows{};
    for (int query = 0; query < tokens_.count; ++query) {
      const int token = tokens_.first + query;
      const float d_lse = is_given(pass.d_lse) ? *element_at<float>(pass.d_lse, tokens_.slab, tokens_.head, token) : 0;
      rows[query] = survey_.statistics(query, d_lse);
    }
    std::copy_n(rows.data(), tokens_.count, all_statistics + query_index(pass, tokens_));
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      const auto gather = [&](float RowStatistics::* field) {
        std::array<float, kLanes> lanes{};
        for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = rows[vector * kLanes + lane].*field;
        return load(lanes.data());
      };
      softmax_[vector] = {.best = gather(&RowStatistics::best),
                          .best_weight = gather(&RowStatistics::best_weight) * broadcast(unit),
                          .mean = gather(&RowStatistics::mean),
                          .offset = gather(&RowStatistics::offset)};
    }
  }

  void add(const Sight& sight, const Pairing& pairing, const Stage& stage, ChunkLines& d_scores, Lookahead& lookahead) {
    const std::array softmax = softmax_;
    const float gain = gain_;
    for (int key = sight.begin(), end = sight.end(); key < end; ++key) {
      BLOCKSIEVE_UNROLL
      for (int vector = 0; vector < kPanelVectors; ++vector) {
        const Vec own = softmax[vector].weight_of(pairing.scores[key][vector], gain);
        d_scores[key][vector] = softmax[vector].d_score(own, pairing.d_weights[key][vector]);
      }
    }
    dq_.add(sight, d_scores, stage.first, lookahead);
  }

  bool write(const Backward& pass, Stage& stage) const { return dq_.write(pass.dq, tokens_, unit_, pass.scale, stage); }

  [[nodiscard]] const Tokens& rows() const { return tokens_; }

 private:
  Operands operands_;
  Survey survey_;
  std::array<Softmax, kPanelVectors> softmax_;
  GradientSum dq_;
  Tokens tokens_;
  float gain_;
  float unit_;
};

// The second sweep finds the pairings of this many chunks in memory, 8 MB at most, and computes later ones again.
constexpr int kKeptChunks = 128;

struct QueryGradientMemory {
  Stage stage;
  ChunkLines d_scores;
  std::array<QueryPanel, kTilePanels> panels;
  Pairing spare;
  std::array<std::array<Pairing, kTilePanels>, kKeptChunks> kept;

  Pairing& pairing(int step, const QueryPanel& panel) {
    return step < kKeptChunks ? kept[step][&panel - panels.data()] : spare;
  }
};

void survey_keys(const Backward& pass, const QueryRoute& route, std::span<QueryPanel> panels,
                 QueryGradientMemory& memory) {
  int step = 0;
  follow(route, pass.k, pass.v, [&](int chunk, Lookahead& lookahead) {
    memory.stage.read(pass.k, pass.v, route.columns(chunk));
    for (QueryPanel& panel : panels) {
      const Sight sight(route, panel.rows(), chunk);
      if (sight.is_empty()) continue;
      const Modifier modifier(pass, route.place(panel.rows(), chunk));
      panel.pair_up(sight, modifier, memory.stage, memory.pairing(step, panel), lookahead);
      panel.survey(sight, memory.pairing(step, panel));
    }
    ++step;
  });
}

void sum_keys(const Backward& pass, const QueryRoute& route, std::span<QueryPanel> panels,
              QueryGradientMemory& memory) {
  int step = 0;
  follow(route, pass.k, pass.v, [&](int chunk, Lookahead& lookahead) {
    const bool is_kept = step < kKeptChunks;
    read_rows(pass.k, route.columns(chunk), memory.stage.first.data(), kRowStep);
    if (!is_kept) read_rows(pass.v, route.columns(chunk), memory.stage.second.data(), kRowStep);
    for (QueryPanel& panel : panels) {
      const Sight sight(route, panel.rows(), chunk);
      if (sight.is_empty()) continue;
      if (!is_kept) {
        const Modifier modifier(pass, route.place(panel.rows(), chunk));
        panel.pair_up(sight, modifier, memory.stage, memory.spare, lookahead);
      }
      panel.add(sight, memory.pairing(step, panel), memory.stage, memory.d_scores, lookahead);
    }
    ++step;
  });
}

void query_gradient(const Backward& pass, const Tile& tile, RowStatistics* statistics) {
  auto& memory = scratch_for<QueryGradientMemory>();
  const QueryRoute route(pass, pass.visibility.mask, tile, tile.rows.head);
  const std::span panels(memory.panels.data(), ceil_div(tile.rows.count, kPanel));
  for (int offset = 0; offset < tile.rows.count; offset += kPanel) {
    panels[offset / kPanel].begin(pass, tile.rows.part(offset, kPanel), memory.stage);
  }
  survey_keys(pass, route, panels, memory);
  write_gradients(pass, panels, memory.stage, [&](std::span<QueryPanel> some, float unit) {
    for (QueryPanel& panel : some) panel.begin_sum(pass, unit, statistics);
    sum_keys(pass, route, some, memory);
  });
}
