// The C ABI: video attention, what it is tuned with, and moving tokens between orders.
#include <array>

#include "api/boundary.hpp"
#include "api/devices.hpp"
#include "select/spread.hpp"
#include "video/engine.hpp"

using namespace blocksieve;

namespace {

api::Request<Video> read_video_request(const blocksieve_video_args* given) {
  const blocksieve_video_args args = api::read_versioned("args", given);
  return {make_video(args), args.backend};
}

api::Request<VideoBackward> read_video_request(const blocksieve_video_backward_args* given) {
  const blocksieve_video_backward_args args = api::read_versioned("args", given);
  const blocksieve_video_args forward = api::read_versioned("args->forward", args.forward);
  return {make_video_backward(forward, args), forward.backend};
}

Engine engine_for(const Video& video, const char* backend) {
  return {api::choose_backend(video, backend), api::token_operations(video.q)};
}

Engine engine_for(const VideoBackward& pass, const char* backend) { return engine_for(pass.video, backend); }

void check_values(const Video& video, const Context& context) {
  api::check_rules(video, context);
  api::check_budget_values(video.budget, context);
}

void check_values(const VideoBackward& pass, const Context& context) { check_values(pass.video, context); }

template <typename Args>
blocksieve_status query_video(const Args* args, const char** backend_name, size_t* workspace_bytes) {
  return api::guarded([&] {
    const auto [pass, backend] = read_video_request(args);
    const Engine engine = engine_for(pass, backend);
    const size_t bytes = pass.has_work() ? engine.workspace_bytes(pass) : 0;
    if (backend_name != nullptr) *backend_name = engine.backend.name;
    if (workspace_bytes != nullptr) *workspace_bytes = bytes;
  });
}

template <typename Args>
blocksieve_status run_video(const Args* args, const blocksieve_context* context) {
  return api::guarded([&] {
    const auto [pass, backend] = read_video_request(args);
    const Context where = api::read_context(context);
    if (!api::runs(where)) {
      check_values(pass, where);
      return;
    }
    const Engine engine = engine_for(pass, backend);
    api::check_workspace(where, pass.has_work() ? engine.workspace_bytes(pass) : 0);
    check_values(pass, where);
    if (pass.has_work()) engine.run(pass, where);
  });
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
  return query_video(args, backend, workspace_bytes);
}

blocksieve_status blocksieve_video(const blocksieve_video_args* args, const blocksieve_context* context) {
  return run_video(args, context);
}

blocksieve_status blocksieve_video_backward_query(const blocksieve_video_backward_args* args, const char** backend,
                                                  size_t* workspace_bytes) {
  return query_video(args, backend, workspace_bytes);
}

blocksieve_status blocksieve_video_backward(const blocksieve_video_backward_args* args,
                                            const blocksieve_context* context) {
  return run_video(args, context);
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
