#include "train/state/stop_signals.h"

#include <unistd.h>

#include <atomic>

#include "base/text.h"
#include "protocol/channel.h"

namespace convoy::train {
namespace {

std::atomic<int> first_signal = 0;
std::atomic<pid_t> owner = 0;

void on_signal(int signal) {
  if (::getpid() != owner) {  // A forked child has no loop that would act on the signal.
    std::signal(signal, SIG_DFL);
    ::raise(signal);
  }
  int none = 0;
  first_signal.compare_exchange_strong(none, signal);
}

void report_handling(bool on) { protocol::report(protocol::HandlesSignals{on}); }

}  // namespace

StopSignals::StopSignals(const std::vector<int>& signals) {
  owner = ::getpid();
  first_signal = 0;
  struct sigaction action{};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESTART;
  for (const int signal : signals) {
    if (!previous_.contains(signal)) ::sigaction(signal, &action, &previous_[signal]);
  }
  report_handling(true);
}

StopSignals::~StopSignals() {
  if (agreed_ || ::getpid() != owner) return;
  for (const auto& [signal, action] : previous_) ::sigaction(signal, &action, nullptr);
  report_handling(false);
  if (const int signal = first_signal.exchange(0)) ::raise(signal);
}

int StopSignals::received() { return first_signal; }

std::vector<int> StopSignals::handled() {
  std::vector<int> signals;
  for (int signal = 1; signal < NSIG; ++signal) {
    struct sigaction action{};
    if (::sigaction(signal, nullptr, &action) == 0 && action.sa_handler == on_signal)
      signals.push_back(signal);
  }
  return signals;
}

void StopSignals::agree_on(int signal) {
  agreed_ = true;
  protocol::report(protocol::Stopping{signal, received() != 0});
}

}  // namespace convoy::train
