// The two products of the forward pass, on float copies of the tokens. They serve every dtype.
//
// Panel needs no more of any kind of products than the public members here.
#pragma once

struct FloatProducts {
  using Queries = std::array<Line, kMaxDim>;
  // Held while a thread multiplies.
  struct Registers {};
  // The lines of sums before those of v's columns. The first is of the exact weights, and the last of the weights as
  // they are multiplied.
  static constexpr int kWeightSums = 1;
  // v's columns are padded to a multiple of this.
  static constexpr int kColumnStep = kLanes;

  void read_queries(const Problem& problem, const Tokens& tokens, float factor, Queries& queries) {
    read_lines(problem.q, tokens, factor, stage, queries.data());
  }

  void read_chunk(const Problem& problem, const Tokens& tokens) { stage.read(problem.k, problem.v, tokens); }

  void score(const Problem& problem, const Sight& sight, int chunks_done, const Queries& queries, ChunkLines& scores,
             Lookahead& lookahead) const {
    sight.pair_up(queries.data(), stage.first, problem.dim, terms_in_run(problem.q.dtype, chunks_done), scores,
                  lookahead);
  }

  // Turns each score into its `weight`, and gives their sum.
  static Line weigh(std::span<Line> scores, const Line best, float gain, float unit) {
    Line total{};
    for (size_t first = 0; first < scores.size(); first += kWeightsInRun) {
      Line run{};
      for (Line& line : scores.subspan(first, std::min(kWeightsInRun, scores.size() - first))) {
        BLOCKSIEVE_UNROLL
        for (int vector = 0; vector < kPanelVectors; ++vector) {
          line[vector] = weight(line[vector], best[vector], gain, broadcast(unit));
          run[vector] = run[vector] + line[vector];
        }
      }
      for (int vector = 0; vector < kPanelVectors; ++vector) total[vector] = total[vector] + run[vector];
    }
    return total;
  }

  // Fades and adds to all of `sums` but the first.
  void add_weighted(const Problem& problem, const Sight& sight, int chunks_done, const ChunkLines& weights,
                    const Line& fade, Line* sums, Lookahead& lookahead) const {
    sight.add_weighted(weights, stage.second, problem.dim, terms_in_run(problem.q.dtype, chunks_done), fade,
                       sums + kWeightSums, lookahead);
  }

  Stage stage;
};
