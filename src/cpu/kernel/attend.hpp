// Attention for one tile: each chunk of its walk is copied to floats once, and serves all the tile's panels.
#pragma once

static_assert(kTileQueries % kPanel == 0);

struct TileMemory {
  Stage stage;
  std::array<Panel, kTileQueries / kPanel> panels;
};

void visit_keys(const Problem& problem, const Tokens& queries, std::span<Panel> panels, Stage& stage) {
  Walk walk(problem.visibility, queries.batch, queries.head, queries.first, queries.count);
  const int64_t kv_head = problem.kv_head(queries.head);
  for (int chunk = walk.next(); chunk < walk.end();) {
    const Tokens keys{queries.batch, kv_head, chunk * kChunk, walk.range().readable(chunk * kChunk, kChunk)};
    read_rows(problem.k, keys, stage.keys.data(), kRowStep);
    read_rows(problem.v, keys, stage.values.data());

    const int next = walk.next();
    const int next_keys = next < walk.end() ? walk.range().readable(next * kChunk, kChunk) : 0;
    Lookahead lookahead(problem, {queries.batch, kv_head, next * kChunk, next_keys});
    for (Panel& panel : panels) panel.visit(walk, chunk, stage, lookahead);
    chunk = next;
  }
}

void attend(const Problem& problem, const Tokens& queries) {
  static_assert(alignof(TileMemory) <= kCacheLine);
  TileMemory& memory = *new (thread_scratch(sizeof(TileMemory))) TileMemory;
  Stage& stage = memory.stage;
  const std::span panels(memory.panels.data(), ceil_div(queries.count, kPanel));
  const Scale scale(problem.scale);

  for (int offset = 0; offset < queries.count; offset += kPanel) {
    const Tokens own{queries.batch, queries.head, queries.first + offset, std::min(kPanel, queries.count - offset)};
    panels[offset / kPanel].begin(problem, own, scale, kUsualUnit, stage);
  }
  visit_keys(problem, queries, panels, stage);
  for (Panel& panel : panels) {
    if (panel.finish(problem, scale, stage)) continue;
    // The values may be so large that their sums overflowed.
    panel.begin(problem, panel.queries(), scale, kSafeUnit, stage);
    visit_keys(problem, panel.queries(), {&panel, 1}, stage);
    panel.finish(problem, scale, stage);
  }
}
