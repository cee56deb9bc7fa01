// The C ABI: video attention, what it is tuned with, and moving tokens between orders.
#include <array>

#include "api/passes.hpp"
#include "select/spread.hpp"
#include "video/engine.hpp"

using namespace blocksieve;

namespace {

struct VideoPasses {
  static api::Request<Video> read(const blocksieve_video_args* given) {
    const blocksieve_video_args args = api::read_versioned("args", given);
    return {make_video(args), args.backend};
  }
  static api::Request<VideoBackward> read(const blocksieve_video_backward_args* given) {
    const blocksieve_video_backward_args args = api::read_versioned("args", given);
    const blocksieve_video_args forward = api::read_versioned("args->forward", args.forward);
    return {make_video_backward(forward, args), forward.backend};
  }

  static const Video* video_of(const Video& video) { return &video; }
  static const Video* video_of(const VideoBackward& pass) { return &pass.video; }

  static const Backend& backend_for(const auto& pass, const char* name) {
    return api::choose_backend(*video_of(pass), name);
  }

  static void check_values(const auto& pass, const Context& context) {
    api::check_rules(*video_of(pass), context);
    api::check_budget_values(video_of(pass)->budget, context);
  }

  static bool has_work(const auto& pass) { return pass.has_work(); }

  static Engine engine_for(const Backend& backend, const auto& pass) {
    return {backend, api::token_operations(video_of(pass)->q)};
  }
  static size_t workspace_bytes(const Backend& backend, const auto& pass) {
    return engine_for(backend, pass).workspace_bytes(pass);
  }
  static void run(const Backend& backend, const auto& pass, const Context& context) {
    engine_for(backend, pass).run(pass, context);
  }
};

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
  return api::query_pass<VideoPasses>(args, backend, workspace_bytes);
}

blocksieve_status blocksieve_video(const blocksieve_video_args* args, const blocksieve_context* context) {
  return api::run_pass<VideoPasses>(args, context);
}

blocksieve_status blocksieve_video_backward_query(const blocksieve_video_backward_args* args, const char** backend,
                                                  size_t* workspace_bytes) {
  return api::query_pass<VideoPasses>(args, backend, workspace_bytes);
}

blocksieve_status blocksieve_video_backward(const blocksieve_video_backward_args* args,
                                            const blocksieve_context* context) {
  return api::run_pass<VideoPasses>(args, context);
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
