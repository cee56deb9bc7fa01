// The C ABI: attention.
#include "api/boundary.hpp"
#include "api/devices.hpp"

using namespace blocksieve;

namespace {

template <typename Pass>
struct Call {
  Pass pass;
  const Backend& backend;
  size_t workspace_bytes = 0;
  void (*work)(const Pass&, const Context&) = nullptr;  // null: there is nothing to write

  void describe(const char** backend_name, size_t* bytes) const {
    if (backend_name != nullptr) *backend_name = backend.name;
    if (bytes != nullptr) *bytes = workspace_bytes;
  }

  void run(const blocksieve_context* context) const {
    const Context where = api::read_context(context, workspace_bytes);
    api::check_rules(pass, where);
    if (work != nullptr) work(pass, where);
  }
};

Call<Problem> prepare(const blocksieve_attention_args* given) {
  const blocksieve_attention_args args = api::read_versioned("args", given);
  const Problem problem = make_problem(args);
  const Backend& backend = api::choose_backend(problem, args.backend);
  if (!problem.has_queries()) return {problem, backend};
  return {problem, backend, backend.workspace_bytes(problem), backend.forward};
}

Call<Backward> prepare(const blocksieve_backward_args* given) {
  const blocksieve_backward_args args = api::read_versioned("args", given);
  const blocksieve_attention_args forward = api::read_versioned("args->forward", args.forward);
  const Backward pass = make_backward(forward, args);
  const Backend& backend = api::choose_backend(pass, forward.backend);
  if (!pass.has_queries() && !pass.has_keys()) return {pass, backend};
  return {pass, backend, backend.backward_workspace_bytes(pass), backend.backward};
}

}  // namespace

blocksieve_status blocksieve_attention_query(const blocksieve_attention_args* args, const char** backend,
                                             size_t* workspace_bytes) {
  return api::guarded([&] { prepare(args).describe(backend, workspace_bytes); });
}

blocksieve_status blocksieve_attention(const blocksieve_attention_args* args, const blocksieve_context* context) {
  return api::guarded([&] { prepare(args).run(context); });
}

blocksieve_status blocksieve_backward_query(const blocksieve_backward_args* args, const char** backend,
                                            size_t* workspace_bytes) {
  return api::guarded([&] { prepare(args).describe(backend, workspace_bytes); });
}

blocksieve_status blocksieve_backward(const blocksieve_backward_args* args, const blocksieve_context* context) {
  return api::guarded([&] { prepare(args).run(context); });
}

const char* blocksieve_backend_name(int32_t index) {
  const auto backends = api::backends();
  return index >= 0 && index < std::ssize(backends) ? backends[index]->name : nullptr;
}
