// Crossing the C ABI: arguments on the way in, failures on the way out.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>

#include "core/backend.hpp"
#include "core/error.hpp"

namespace blocksieve::api {

// So many back ends' objections are kept with the last error.
inline constexpr size_t kMostBackends = 8;

// Called inside a catch block.
blocksieve_status report_current_exception() noexcept;

template <typename Work>
blocksieve_status guarded(const Work& work) noexcept {
  try {
    work();
    return BLOCKSIEVE_OK;
  } catch (...) {
    return report_current_exception();
  }
}

template <typename Value>
Value& required(const char* name, Value* pointer) {
  if (pointer == nullptr) bad_value(name, " is null");
  return *pointer;
}

// Reads a struct that starts with its size. An older caller's missing fields are zero; a newer caller's extra fields
// must be.
template <typename Struct>
Struct read_versioned(const char* name, const Struct* given) {
  const size_t size = required(name, given).size;
  if (size < sizeof(size_t)) bad_value(name, "->size is ", size, ", expected sizeof the struct, ", sizeof(Struct));
  const std::span bytes(reinterpret_cast<const std::byte*>(given), size);
  const size_t known = std::min(size, sizeof(Struct));
  if (std::ranges::any_of(bytes.subspan(known), [](std::byte byte) { return byte != std::byte{0}; })) {
    bad_value(name, " sets fields that version ", blocksieve_version(), " of the library does not know");
  }
  Struct result{};
  std::memcpy(&result, given, known);
  return result;
}

// Fills as much of such a struct as the caller knows.
template <typename Struct>
void write_versioned(const char* name, Struct* to, Struct value) {
  value.size = std::min(required(name, to).size, sizeof(Struct));
  std::memcpy(to, &value, value.size);
}

Context read_context(const blocksieve_context* given);

// Whether the call goes on past its checks.
inline bool runs(const Context& context) { return context.validation == BLOCKSIEVE_VALIDATE_AND_RUN; }

void check_workspace(const Context& context, size_t bytes);

}  // namespace blocksieve::api
