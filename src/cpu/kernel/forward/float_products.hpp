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
    read_lines(problem.q, tokens, factor, buffer, queries.data());
  }

  void read_chunk(const Problem& problem, const Tokens& tokens) { buffer.read(problem.k, problem.v, tokens); }

  void qk(const Problem& problem, const EdgeMask& edge, int chunks_done, const Queries& queries, ChunkLines& scores,
          Prefetcher& prefetcher) const {
    edge.gemm_nt(queries.data(), buffer.first, problem.dim, terms_in_run(problem.q.dtype, chunks_done), scores,
                 prefetcher);
  }

  // Turns each score into its `weight`, and gives their sum.
  static Line exponentiate(std::span<Line> scores, const Line row_max, float gain, float unit) {
    Line total{};
    for (size_t first = 0; first < scores.size(); first += kWeightsInRun) {
      Line run{};
      for (Line& line : scores.subspan(first, std::min(kWeightsInRun, scores.size() - first))) {
        BLOCKSIEVE_UNROLL
        for (int vector = 0; vector < kPanelVectors; ++vector) {
          line[vector] = weight(line[vector], row_max[vector], gain, broadcast(unit));
          run[vector] = run[vector] + line[vector];
        }
      }
      for (int vector = 0; vector < kPanelVectors; ++vector) total[vector] = total[vector] + run[vector];
    }
    return total;
  }

  // Rescales and adds to all of `sums` but the first.
  void add_pv(const Problem& problem, const EdgeMask& edge, int chunks_done, const ChunkLines& weights,
              const Line& rescale, Line* sums, Prefetcher& prefetcher) const {
    edge.add_gemm_nn(weights, buffer.second, problem.dim, terms_in_run(problem.q.dtype, chunks_done), rescale,
                     sums + kWeightSums, prefetcher);
  }

  ChunkBuffer buffer;
};
