// The C ABI: attention.
#include "api/boundary.hpp"
#include "api/devices.hpp"

using namespace blocksieve;

namespace {

struct Call {
  Problem problem;
  const Backend& backend;
  size_t workspace_bytes;

  explicit Call(const blocksieve_attention_args& args)
      : problem(make_problem(args)),
        backend(api::choose_backend(problem, args.backend)),
        workspace_bytes(problem.has_queries() ? backend.workspace_bytes(problem) : 0) {}
};

}  // namespace

blocksieve_status blocksieve_attention_query(const blocksieve_attention_args* args, const char** backend,
                                             size_t* workspace_bytes) {
  return api::guarded([&] {
    const Call call(api::read_versioned("args", args));
    if (backend != nullptr) *backend = call.backend.name;
    if (workspace_bytes != nullptr) *workspace_bytes = call.workspace_bytes;
  });
}

blocksieve_status blocksieve_attention(const blocksieve_attention_args* args, const blocksieve_context* context) {
  return api::guarded([&] {
    const Call call(api::read_versioned("args", args));
    const Context where = api::read_context(context, call.workspace_bytes);
    api::check_key_lengths(call.problem, where);
    if (call.problem.has_queries()) call.backend.forward(call.problem, where);
  });
}

const char* blocksieve_backend_name(int32_t index) {
  const auto backends = api::backends();
  return index >= 0 && index < std::ssize(backends) ? backends[index]->name : nullptr;
}
