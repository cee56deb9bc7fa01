// The C ABI: video attention, and moving tokens between orders.
#include "api/boundary.hpp"
#include "api/devices.hpp"
#include "video/engine.hpp"

using namespace blocksieve;

namespace {

struct VideoCall {
  Video video;
  Engine engine;
  size_t workspace_bytes;

  explicit VideoCall(const blocksieve_video_args& args)
      : video(make_video(args)),
        engine{api::choose_backend(video, args.backend), api::mask_operations(video.q.device),
               api::token_operations(video.q)},
        workspace_bytes(video.has_work() ? engine.workspace_bytes(video) : 0) {}
};

}  // namespace

blocksieve_status blocksieve_video_query(const blocksieve_video_args* args, const char** backend,
                                         size_t* workspace_bytes) {
  return api::guarded([&] {
    const VideoCall call(api::read_versioned("args", args));
    if (backend != nullptr) *backend = call.engine.backend.name;
    if (workspace_bytes != nullptr) *workspace_bytes = call.workspace_bytes;
  });
}

blocksieve_status blocksieve_video(const blocksieve_video_args* args, const blocksieve_context* context) {
  return api::guarded([&] {
    const VideoCall call(api::read_versioned("args", args));
    const Context where = api::read_context(context, call.workspace_bytes);
    api::check_rules(call.video, where);
    api::check_budget_values(call.video.budget, where);
    if (call.video.has_work()) call.engine.run(call.video, where);
  });
}

blocksieve_status blocksieve_gather(const blocksieve_gather_args* args, const blocksieve_context* context) {
  return api::guarded([&] {
    const Gathering gathering = make_gathering(api::read_versioned("args", args));
    const TokenOperations& operations = api::token_operations(gathering.tokens);
    if (gathering.all_blocks() > 0) operations.gather(gathering, api::read_context(context));
  });
}

blocksieve_status blocksieve_scatter(const blocksieve_tensor* slots, const blocksieve_tensor* order,
                                     const blocksieve_tensor* tokens, const blocksieve_context* context) {
  return api::guarded([&] {
    const Regrouping scattering =
        make_scattering(api::required("slots", slots), api::required("order", order), api::required("tokens", tokens));
    const TokenOperations& operations = api::token_operations(*tokens);
    if (row_count(*slots) > 0) operations.scatter(scattering, api::read_context(context));
  });
}
