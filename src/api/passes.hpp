// What the entry points of attention and of video attention share: a query, and a call.
#pragma once

#include "api/boundary.hpp"
#include "api/devices.hpp"

namespace blocksieve::api {

// `Passes` has these for a forward and for a backward pass:
//
//   read(args)                      a Request
//   backend_for(pass, name)
//   check_values(pass, context)
//   has_work(pass)                  if not, the next two are not called
//   workspace_bytes(backend, pass)
//   run(backend, pass, context)
template <typename Passes, typename Args>
blocksieve_status query_pass(const Args* args, const char** backend_name, size_t* workspace_bytes) {
  return guarded([&] {
    const auto [pass, name] = Passes::read(args);
    const Backend& backend = Passes::backend_for(pass, name);
    const size_t bytes = Passes::has_work(pass) ? Passes::workspace_bytes(backend, pass) : 0;
    if (backend_name != nullptr) *backend_name = backend.name;
    if (workspace_bytes != nullptr) *workspace_bytes = bytes;
  });
}

template <typename Passes, typename Args>
blocksieve_status run_pass(const Args* args, const blocksieve_context* context) {
  return guarded([&] {
    const auto [pass, name] = Passes::read(args);
    const Context where = read_context(context);
    if (!runs(where)) {
      Passes::check_values(pass, where);
      return;
    }
    const Backend& backend = Passes::backend_for(pass, name);
    check_workspace(where, Passes::has_work(pass) ? Passes::workspace_bytes(backend, pass) : 0);
    Passes::check_values(pass, where);
    if (Passes::has_work(pass)) Passes::run(backend, pass, where);
  });
}

}  // namespace blocksieve::api
