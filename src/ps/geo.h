#pragma once

#include "ps/router.h"
#include "ps/rows.h"

namespace convoy::ps {

/// A trainer's own copies of rows in geo mode, for one thread at a time.
///
/// A row is fetched with its optimizer state when it is first used after an exchange. An exchange
/// sends what has changed and forgets all copies. So they take the memory of a few batches, and
/// after an exchange the servers have all that a checkpoint needs.
class Geo {
 public:
  explicit Geo(Router& router) : router_(router) {}

  void pull(const Spec& spec, Keys keys, bool create, float* out);
  /// One local step. The `steps` of a batch are the servers' count, as far as it is known.
  void push(const Batches& gradients, double rate_factor);
  [[nodiscard]] int steps_since_exchange() const { return steps_since_exchange_; }

  /// Sends each changed row's difference from what was fetched, divided by `trainers`.
  void exchange(int trainers, int staleness);
  /// Drops the copies and the count of steps, for tables that were replaced.
  void forget();

 private:
  struct Copies {
    Copies(const Spec& of, Budget& budget) : spec(of), rows(2 * of.width(), budget) {}
    Spec spec;
    Rows rows;  ///< Each as it is now, and then as it was fetched.
  };

  /// The copy of each of `keys`, which differ.
  std::vector<float*> copies_of(const Spec& spec, Keys keys);

  Router& router_;
  Budget budget_;
  std::map<std::string, Copies> tables_;
  std::map<std::string, std::int64_t> steps_;
  int steps_since_exchange_ = 0;
};

}  // namespace convoy::ps
