#include "api/boundary.hpp"

#include <array>
#include <new>
#include <string>
#include <string_view>

namespace blocksieve::api {
namespace {

// Fixed buffers, so that running out of memory can be reported too.
using Message = std::array<char, 1024>;
thread_local Message last_error{};
thread_local std::array<Message, kMostBackends> last_objections{};

void keep(std::string_view message, Message& buffer) { buffer[message.copy(buffer.data(), buffer.size() - 1)] = '\0'; }

blocksieve_status report(blocksieve_status status, std::string_view message,
                         std::span<const std::string> objections = {}) {
  keep(message, last_error);
  for (size_t index = 0; index < kMostBackends; ++index) {
    keep(index < objections.size() ? std::string_view(objections[index]) : "", last_objections[index]);
  }
  return status;
}

}  // namespace

blocksieve_status report_current_exception() noexcept {
  try {
    throw;
  } catch (const Refusal& refusal) {
    return report(refusal.status(), refusal.what(), refusal.objections());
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

Context read_context(const blocksieve_context* given) {
  const Context context = given == nullptr ? Context{} : read_versioned("context", given);
  if (context.threads < 0) bad_value("threads is ", context.threads, ", expected 0 or more");
  if (context.validation < BLOCKSIEVE_VALIDATE_AND_RUN || context.validation > BLOCKSIEVE_VALIDATE_VALUES) {
    bad_value("validation is ", context.validation, ", expected a blocksieve_validation");
  }
  return context;
}

void check_workspace(const Context& context, size_t bytes) {
  const size_t offered = context.workspace == nullptr ? 0 : context.workspace_bytes;
  if (offered < bytes) bad_value("workspace has ", offered, " bytes, expected at least ", bytes);
}

}  // namespace blocksieve::api

const char* blocksieve_version() { return BLOCKSIEVE_VERSION; }

const char* blocksieve_last_error() { return blocksieve::api::last_error.data(); }

const char* blocksieve_last_objection(int32_t index) {
  const auto& objections = blocksieve::api::last_objections;
  const bool exists = index >= 0 && index < std::ssize(objections) && objections[index][0] != '\0';
  return exists ? objections[index].data() : nullptr;
}
