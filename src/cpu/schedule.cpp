#include "cpu/schedule.hpp"

#include <algorithm>
#include <bit>
#include <functional>

#include "cpu/thread_pool.hpp"

namespace blocksieve::cpu {
namespace {

struct Tile {
  Tokens queries;
  int steps;  // the chunks that it visits, and one for reading q and writing out
};

std::vector<Tile> make_tiles(const Problem& problem) {
  const Visibility& rules = problem.visibility;
  const int block_queries = rules.mask.bits == nullptr ? kTileQueries : static_cast<int>(rules.mask.block[0]);
  std::vector<Tile> tiles;
  for (int64_t batch = 0; batch < problem.batch; ++batch) {
    for (int64_t head = 0; head < problem.heads; ++head) {
      for (int first = 0; first < rules.q_tokens;) {
        const int count = std::min({kTileQueries, block_queries - first % block_queries, rules.q_tokens - first});
        tiles.push_back({{batch, head, first, count}, Walk(rules, batch, head, first, count).count() + 1});
        first += count;
      }
    }
  }
  return tiles;
}

}  // namespace

Schedule make_schedule(const Problem& problem, const Context& context, int panel_queries) {
  std::vector<Tile> tiles = make_tiles(problem);
  // Long tiles go first. Those of like length keep their order, so that a head's keys stay in the cache.
  std::ranges::stable_sort(tiles, std::greater{},
                           [](const Tile& tile) { return std::bit_width(static_cast<unsigned>(tile.steps)); });

  const auto panels = [&](const Tile& tile) { return ceil_div(tile.queries.count, panel_queries); };
  int64_t steps_left = 0;  // counted for each panel
  for (const Tile& tile : tiles) steps_left += int64_t{tile.steps} * panels(tile);
  const double operations = 2 * static_cast<double>(steps_left) * panel_queries * kChunk * problem.dim;
  Schedule schedule{.tasks = {}, .threads = threads_for(context, operations)};

  // Each piece of a tile copies the keys and values again, so only a tile that exceeds one thread's share of the
  // remaining work is cut.
  for (const Tile& tile : tiles) {
    const int64_t share = steps_left / schedule.threads / tile.steps;
    const int pieces = ceil_div(panels(tile), static_cast<int>(std::clamp<int64_t>(share, 1, panels(tile))));
    const int piece_queries = ceil_div(panels(tile), pieces) * panel_queries;
    const auto [batch, head, first, count] = tile.queries;
    for (int offset = 0; offset < count; offset += piece_queries) {
      schedule.tasks.push_back({batch, head, first + offset, std::min(piece_queries, count - offset)});
    }
    steps_left -= int64_t{tile.steps} * panels(tile);
  }
  return schedule;
}

}  // namespace blocksieve::cpu
