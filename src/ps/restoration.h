#pragma once

#include <exception>
#include <functional>
#include <map>
#include <mutex>

#include "ps/protocol.h"

namespace convoy::ps {

/// On a server that replaces a lost one: gathers what the trainers can send again, and has the save
/// loaded that all of them reach back to. Any thread may use it.
class Restoration {
 public:
  /// Gets the stamp of the loaded save, or a failure.
  using Done = std::function<void(const std::string&, const std::exception_ptr&)>;

  /// Returns true if the offer was the last, so that the caller must call `load`.
  bool offer(int rank, int trainers, ReplayOffer offer, Done done);
  /// Gives the chosen offer to `action`, and then calls all trainers back.
  void load(const std::function<void(const ReplayOffer&)>& action);
  /// Gives up if a trainer has not come in time. Call it often.
  void tick();
  /// Forgets the trainers that wait.
  void stop();

 private:
  void conclude(std::unique_lock<std::mutex>& lock, const std::string& stamp,
                const std::exception_ptr& failure);

  std::mutex mutex_;
  std::map<int, ReplayOffer> offers_;
  std::vector<Done> waiting_;
  TimePoint deadline_ = TimePoint::max();
  bool is_loading_ = false;
  std::optional<std::pair<std::string, std::exception_ptr>> result_;
};

}  // namespace convoy::ps
