// Failures travel as exceptions up to the C ABI, which turns them into a status and a message.
#pragma once

#include <array>
#include <charconv>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "blocksieve.h"

namespace blocksieve {

class Error : public std::runtime_error {
 public:
  Error(blocksieve_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] blocksieve_status status() const { return status_; }

 private:
  blocksieve_status status_;
};

// No back end takes a valid problem. `objections` has each one's reason, in the order of the build's back ends; it is
// empty for one that was not asked.
class Refusal : public Error {
 public:
  Refusal(const std::string& message, std::vector<std::string> objections)
      : Error(BLOCKSIEVE_UNSUPPORTED, message), objections_(std::move(objections)) {}
  [[nodiscard]] const std::vector<std::string>& objections() const { return objections_; }

 private:
  std::vector<std::string> objections_;
};

// Joins strings and numbers. std::format would rule out GCC 12 and older.
template <typename... Parts>
std::string text(const Parts&... parts) {
  std::string result;
  const auto append = [&result]<typename Part>(const Part& part) {
    if constexpr (std::is_arithmetic_v<Part>) {
      std::array<char, 32> digits{};
      result.append(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), part).ptr);
    } else {
      result += part;
    }
  };
  (append(parts), ...);
  return result;
}

template <typename... Parts>
[[noreturn]] void bad_value(const Parts&... parts) {
  throw Error(BLOCKSIEVE_BAD_VALUE, text(parts...));
}

template <typename... Parts>
[[noreturn]] void bad_type(const Parts&... parts) {
  throw Error(BLOCKSIEVE_BAD_TYPE, text(parts...));
}

}  // namespace blocksieve
