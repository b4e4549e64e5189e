#include "train/data/loader_signals.h"

#include <unistd.h>

#include <array>

namespace convoy::train {
namespace {

pid_t loader_owner = 0;
std::array<struct sigaction, NSIG> loader_actions{};

void filter_by_sender(int signal, siginfo_t* info, void* context) {
  const pid_t sender = info->si_pid;
  if (sender != loader_owner && sender != ::getppid() && sender != ::getpid()) return;
  const struct sigaction& action = loader_actions[signal];
  if (action.sa_handler == SIG_DFL) {
    std::signal(signal, SIG_DFL);
    ::raise(signal);
  } else if (action.sa_handler == SIG_IGN) {
    return;
  } else if ((action.sa_flags & SA_SIGINFO) != 0) {
    action.sa_sigaction(signal, info, context);
  } else {
    action.sa_handler(signal);
  }
}

}  // namespace

void ignore_signals_from_others(const std::vector<int>& signals, pid_t worker) {
  loader_owner = worker;
  struct sigaction filter{};
  filter.sa_sigaction = filter_by_sender;
  filter.sa_flags = SA_SIGINFO | SA_RESTART;
  for (const int signal : signals) {
    struct sigaction previous{};
    if (::sigaction(signal, &filter, &previous) == 0 && previous.sa_sigaction != filter_by_sender)
      loader_actions.at(signal) = previous;
  }
}

BlockedSignals::BlockedSignals(const std::vector<int>& signals) {
  sigset_t blocked;
  ::sigemptyset(&blocked);
  for (const int signal : signals) ::sigaddset(&blocked, signal);
  ::pthread_sigmask(SIG_BLOCK, &blocked, &previous_);
}

BlockedSignals::~BlockedSignals() { ::pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

}  // namespace convoy::train
