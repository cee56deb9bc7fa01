#include "api/boundary.hpp"

#include <array>
#include <new>
#include <string_view>

namespace blocksieve::api {
namespace {

// A fixed buffer, so that running out of memory can be reported too.
thread_local std::array<char, 1024> last_error{};

blocksieve_status report(blocksieve_status status, std::string_view message) {
  last_error[message.copy(last_error.data(), last_error.size() - 1)] = '\0';
  return status;
}

}  // namespace

blocksieve_status report_current_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return report(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return report(BLOCKSIEVE_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return report(BLOCKSIEVE_INTERNAL_ERROR, error.what());
  } catch (...) {
    return report(BLOCKSIEVE_INTERNAL_ERROR, "an exception of unknown type");
  }
}

Context read_context(const blocksieve_context* given, size_t workspace_bytes) {
  const Context context = given == nullptr ? Context{} : read_versioned("context", given);
  if (context.threads < 0) bad_value("threads is ", context.threads, ", expected 0 or more");
  const size_t offered = context.workspace == nullptr ? 0 : context.workspace_bytes;
  if (offered < workspace_bytes) bad_value("workspace has ", offered, " bytes, expected at least ", workspace_bytes);
  return context;
}

}  // namespace blocksieve::api

const char* blocksieve_version() { return BLOCKSIEVE_VERSION; }

const char* blocksieve_last_error() { return blocksieve::api::last_error.data(); }
