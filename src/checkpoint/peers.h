#pragma once

#include <functional>
#include <string>
#include <vector>

namespace convoy::checkpoint {

/// The ranks that save or load together. This base class is one rank alone.
class Peers {
 public:
  virtual ~Peers() = default;

  [[nodiscard]] virtual int rank() const { return 0; }
  [[nodiscard]] virtual int size() const { return 1; }

  /// What each rank gave, by rank. All call it, from one thread each.
  virtual std::vector<std::string> gather(const std::string& text) { return {text}; }
  /// The same, but only rank 0 need get the result.
  virtual std::vector<std::string> collect(const std::string& text) { return gather(text); }

  /// Runs `action` on every rank and gathers its results. If it throws on any rank, all ranks
  /// throw: their own exception, or else that of the first rank that failed. Any other error
  /// outranks Damage.
  std::vector<std::string> together(const std::function<std::string()>& action);
};

}  // namespace convoy::checkpoint
