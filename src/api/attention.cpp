// The C ABI: attention.
#include "api/passes.hpp"

using namespace blocksieve;

namespace {

struct AttentionPasses {
  static api::Request<Problem> read(const blocksieve_attention_args* given) {
    const blocksieve_attention_args args = api::read_versioned("args", given);
    return {make_problem(args), args.backend};
  }
  static api::Request<Backward> read(const blocksieve_backward_args* given) {
    const blocksieve_backward_args args = api::read_versioned("args", given);
    const blocksieve_attention_args forward = api::read_versioned("args->forward", args.forward);
    return {make_backward(forward, args), forward.backend};
  }

  static const Backend& backend_for(const Problem& problem, const char* name) {
    return api::choose_backend(problem, name);
  }
  static void check_values(const Problem& problem, const Context& context) { api::check_rules(problem, context); }

  static bool has_work(const Problem& problem) { return problem.has_queries(); }
  static bool has_work(const Backward& pass) { return pass.has_queries() || pass.has_keys(); }

  static size_t workspace_bytes(const Backend& backend, const Problem& problem) {
    return backend.workspace_bytes(problem);
  }
  static size_t workspace_bytes(const Backend& backend, const Backward& pass) {
    return backend.backward_workspace_bytes(pass);
  }

  static void run(const Backend& backend, const Problem& problem, const Context& context) {
    backend.forward(problem, context);
  }
  static void run(const Backend& backend, const Backward& pass, const Context& context) {
    backend.backward(pass, context);
  }
};

}  // namespace

blocksieve_status blocksieve_attention_query(const blocksieve_attention_args* args, const char** backend,
                                             size_t* workspace_bytes) {
  return api::query_pass<AttentionPasses>(args, backend, workspace_bytes);
}

blocksieve_status blocksieve_attention(const blocksieve_attention_args* args, const blocksieve_context* context) {
  return api::run_pass<AttentionPasses>(args, context);
}

blocksieve_status blocksieve_backward_query(const blocksieve_backward_args* args, const char** backend,
                                            size_t* workspace_bytes) {
  return api::query_pass<AttentionPasses>(args, backend, workspace_bytes);
}

blocksieve_status blocksieve_backward(const blocksieve_backward_args* args, const blocksieve_context* context) {
  return api::run_pass<AttentionPasses>(args, context);
}

const char* blocksieve_backend_name(int32_t index) {
  const auto backends = api::backends();
  return index >= 0 && index < std::ssize(backends) ? backends[index]->name : nullptr;
}
