// The forward pass for one tile, on one thread. Each chunk of its walk is copied once, and serves all the tile's panels
// of queries (panel.hpp):
//
//   S = Q K^T      m = max(m, max S)      P = exp2(scale (S - m))      O = rescaled O + P V      at the end  O / sum P
#pragma once

template <typename Products>
struct ForwardMemory {
  Products products;
  ChunkLines scores;
  std::array<Panel<Products>, kTilePanels> panels;
};

// Tells for each panel whether all of its results are finite.
template <typename Products>
std::array<bool, kTilePanels> attend_once(const Problem& problem, const Tile& tile, float unit) {
  [[maybe_unused]] const typename Products::Registers registers;
  auto& memory = scratch_for<ForwardMemory<Products>>();
  const std::span panels(memory.panels.data(), ceil_div(tile.rows.count, kPanel));
  const Scale scale(problem.scale);
  for (int offset = 0; offset < tile.rows.count; offset += kPanel) {
    panels[offset / kPanel].begin(problem, tile.rows.part(offset, kPanel), scale, unit, memory.products);
  }

  const QueryRoute route(problem, problem.visibility.mask, tile, tile.rows.head);
  for_each_chunk(route, problem.k, problem.v, [&](int chunk, Prefetcher& prefetcher) {
    memory.products.read_chunk(problem, route.columns(chunk));
    for (Panel<Products>& panel : panels) {
      if (problem.chunks.is_pooled(chunk)) panel.begin_pooled();
      const Modifier modifier(problem, route.place(panel.rows(), chunk));
      panel.add_chunk(problem, EdgeMask(route, panel.rows(), chunk), modifier, memory.products, memory.scores,
                      prefetcher);
    }
  });

  std::array<bool, kTilePanels> is_finite{};
  for (size_t index = 0; index < panels.size(); ++index) {
    is_finite[index] = panels[index].finish(problem, scale, memory.products.buffer);
  }
  return is_finite;
}

template <typename Products>
void attend(const Problem& problem, const Tile& tile) {
  const std::array is_finite = attend_once<Products>(problem, tile, kUsualUnit);
  for (int offset = 0; offset < tile.rows.count; offset += kPanel) {
    if (is_finite[offset / kPanel]) continue;
    // The values may be so large that their sums overflowed. Or pairs of bfloat16 met a NaN that no query sees.
    attend_once<FloatProducts>(problem, {tile.sequence, tile.rows.part(offset, kPanel)}, kSafeUnit);
  }
}
