#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>

namespace convoy::ps {

/// The memory of a process's tables. Any thread may use it.
class Budget {
 public:
  explicit Budget(std::optional<std::uint64_t> limit = std::nullopt);

  /// Throws, naming the table, if `bytes` more would pass the limit or leave the machine or the
  /// control group with too little. It reserves nothing.
  void require(std::uint64_t bytes, const std::string& table);

  /// Memory was taken, or with a negative number given back.
  void note(std::int64_t bytes);

 private:
  std::optional<std::uint64_t> limit_;
  std::uint64_t reserve_;  ///< What is left to everything else.
  std::mutex mutex_;
  std::uint64_t used_ = 0;
  std::uint64_t known_to_fit_ = 0;  ///< Up to here, the kernel need not be asked again.
};

}  // namespace convoy::ps
