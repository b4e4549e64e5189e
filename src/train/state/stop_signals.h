#pragma once

#include <csignal>
#include <exception>
#include <map>
#include <vector>

namespace convoy::train {

/// Thrown once the ranks have saved on a signal. The front end then exits with 128 + `signal`.
struct AgreedStop : std::exception {
  explicit AgreedStop(int number) : signal(number) {}
  int signal;
};

/// While this object lives, the signals are only recorded. If nobody has acted on a recorded
/// signal, the destructor raises it again for the previous handler. At most one object exists at a
/// time.
class StopSignals {
 public:
  explicit StopSignals(const std::vector<int>& signals);
  StopSignals(const StopSignals&) = delete;
  StopSignals& operator=(const StopSignals&) = delete;
  ~StopSignals();

  /// Returns the first signal that has arrived, or 0.
  [[nodiscard]] static int received();

  /// Returns the signals that are being caught and recorded at present.
  [[nodiscard]] static std::vector<int> handled();

  /// Tells the launcher that the ranks stop on `signal`. The signals stay harmless from now on,
  /// since the launcher may pass one on while this process is ending.
  void agree_on(int signal);

 private:
  std::map<int, struct sigaction> previous_;
  bool agreed_ = false;
};

}  // namespace convoy::train
