// The C ABI: video attention, what it is tuned with, and moving tokens between orders.
#include <array>

#include "api/boundary.hpp"
#include "api/devices.hpp"
#include "select/spread.hpp"
#include "video/engine.hpp"

using namespace blocksieve;

namespace {

// What runs a video on its device.
struct VideoWork {
  Engine engine;
  size_t workspace_bytes;

  VideoWork(const Video& video, const char* backend)
      : engine{api::choose_backend(video, backend), api::token_operations(video.q)},
        workspace_bytes(video.has_work() ? engine.workspace_bytes(video) : 0) {}
};

void check_values(const Video& video, const Context& context) {
  api::check_rules(video, context);
  api::check_budget_values(video.budget, context);
}

// The Python package gives these to its back end `torch`, by these names: see blocksieve/_types/tuning.py.
constexpr auto kTuning = std::to_array<blocksieve_constant>({
    {"default_density", kDefaultDensity},
    {"least_sparse_keys", kLeastSparseKeys},
    {"samples", kSamples},
    {"features", kFeatures},
    {"power_steps", kPowerSteps},
    {"least_novelty", kLeastNovelty},
    {"largest_feature", kLargestFeature},
    {"sampled_keys", kSampledKeys},
    {"enough_blocks", kEnoughBlocks},
    {"step_blocks", kStepBlocks},
    {"voters", kVoters},
    {"blocks_of_one_round", kBlocksOfOneRound},
    {"most_rounds", kMostRounds},
    {"own_weight", kOwnWeight},
    {"group_members", kGroupMembers},
    {"farthest", kFarthest},
    {"sample_peak", kSamplePeak},
    {"slight_spread", kSlightSpread},
    {"wide_spread", kWideSpread},
    {"bonus", Spread::kBonus},
    {"stands_out", Spread::kStandsOut},
    {"faint", Spread::kFaint},
    {nullptr, 0},
});

}  // namespace

const blocksieve_constant* blocksieve_tuning() { return kTuning.data(); }

blocksieve_status blocksieve_video_query(const blocksieve_video_args* args, const char** backend,
                                         size_t* workspace_bytes) {
  return api::guarded([&] {
    const blocksieve_video_args known = api::read_versioned("args", args);
    const VideoWork work(make_video(known), known.backend);
    if (backend != nullptr) *backend = work.engine.backend.name;
    if (workspace_bytes != nullptr) *workspace_bytes = work.workspace_bytes;
  });
}

blocksieve_status blocksieve_video(const blocksieve_video_args* args, const blocksieve_context* context) {
  return api::guarded([&] {
    const blocksieve_video_args known = api::read_versioned("args", args);
    const Video video = make_video(known);
    const Context where = api::read_context(context);
    if (!api::runs(where)) {
      check_values(video, where);
      return;
    }
    const VideoWork work(video, known.backend);
    api::check_workspace(where, work.workspace_bytes);
    check_values(video, where);
    if (video.has_work()) work.engine.run(video, where);
  });
}

blocksieve_status blocksieve_gather(const blocksieve_gather_args* args, const blocksieve_context* context) {
  return api::guarded([&] {
    const Gathering gathering = make_gathering(api::read_versioned("args", args));
    const Context where = api::read_context(context);
    if (!api::runs(where)) return;
    const TokenOperations& operations = api::token_operations(gathering.tokens);
    if (gathering.all_blocks() > 0) operations.gather(gathering, where);
  });
}

blocksieve_status blocksieve_scatter(const blocksieve_tensor* slots, const blocksieve_tensor* order,
                                     const blocksieve_tensor* tokens, const blocksieve_context* context) {
  return api::guarded([&] {
    const Regrouping scattering =
        make_scattering(api::required("slots", slots), api::required("order", order), api::required("tokens", tokens));
    const Context where = api::read_context(context);
    if (!api::runs(where)) return;
    const TokenOperations& operations = api::token_operations(*tokens);
    if (row_count(*slots) > 0) operations.scatter(scattering, where);
  });
}
