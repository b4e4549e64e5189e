#pragma once

#include <csignal>
#include <exception>
#include <map>
#include <vector>

namespace convoy::train {

/// Thrown once the ranks have saved on a signal. The front ends the process with 128 plus it.
struct AgreedStop : std::exception {
  explicit AgreedStop(int number) : signal(number) {}
  int signal;
};

/// While this lives, the signals only leave a mark. One that nobody has acted on by the end is
/// raised again, for the handler that was there before. There is at most one at a time.
class StopSignals {
 public:
  explicit StopSignals(const std::vector<int>& signals);
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  /// The first that has come, or 0.
  [[nodiscard]] static int received();

  /// The signals that only leave a mark at the moment.
  [[nodiscard]] static std::vector<int> handled();

  /// Tells the launcher that the ranks stop on `signal`. The signals stay harmless from now on,
  /// since the launcher may pass one on while this process is ending.
  void agree_on(int signal);

 private:
  std::map<int, struct sigaction> previous_;
  bool agreed_ = false;
};

}  // namespace convoy::train
