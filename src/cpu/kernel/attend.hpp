// Attention for one tile: each chunk of its walk is copied to floats once, and serves all the tile's panels.
#pragma once

struct ForwardMemory {
  Stage stage;
  ChunkLines scores;
  std::array<Panel, kTilePanels> panels;
};

void visit_keys(const Problem& problem, const Tile& tile, std::span<Panel> panels, ForwardMemory& memory) {
  const QueryRoute route(problem, problem.visibility.mask, tile, tile.rows.head);
  follow(route, problem.k, problem.v, [&](int chunk, Lookahead& lookahead) {
    memory.stage.read(problem.k, problem.v, route.columns(chunk));
    for (Panel& panel : panels) {
      const Modifier modifier(problem, route.place(panel.rows(), chunk));
      panel.visit(Sight(route, panel.rows(), chunk), modifier, memory.stage, memory.scores, lookahead);
    }
  });
}

void attend(const Problem& problem, const Tile& tile) {
  auto& memory = scratch_for<ForwardMemory>();
  const std::span panels(memory.panels.data(), ceil_div(tile.rows.count, kPanel));
  const Scale scale(problem.scale);

  for (int offset = 0; offset < tile.rows.count; offset += kPanel) {
    panels[offset / kPanel].begin(problem, tile.rows.part(offset, kPanel), scale, kUsualUnit, memory.stage);
  }
  visit_keys(problem, tile, panels, memory);
  for (Panel& panel : panels) {
    if (panel.finish(problem, scale, memory.stage)) continue;
    // The values may be so large that their sums overflowed.
    panel.begin(problem, panel.rows(), scale, kSafeUnit, memory.stage);
    visit_keys(problem, {tile.sequence, panel.rows()}, {&panel, 1}, memory);
    panel.finish(problem, scale, memory.stage);
  }
}
