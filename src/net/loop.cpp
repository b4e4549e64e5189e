#include "net/loop.h"

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <utility>

namespace convoy::net {

namespace asio = boost::asio;
using boost::system::error_code;

Loop::Loop() : context_(std::make_unique<asio::io_context>(1)) {}
Loop::~Loop() = default;

void Loop::run() {
  const auto keep_running = asio::make_work_guard(*context_);
  context_->restart();
  context_->run();
}

void Loop::stop() { context_->stop(); }

void Loop::post(std::function<void()> action) { asio::post(*context_, std::move(action)); }

struct Timer::State {
  asio::steady_timer timer;
  std::function<void()> action;
  std::uint64_t setting = 0;  // Asio cannot cancel a wait that has already come due.
};

Timer::Timer(Loop& loop) : state_(new State{asio::steady_timer(loop.context())}) {}
Timer::~Timer() = default;

void Timer::at(TimePoint when, std::function<void()> action) {
  state_->action = std::move(action);
  state_->timer.expires_at(when);
  state_->timer.async_wait([weak = std::weak_ptr(state_), setting = ++state_->setting](error_code) {
    const auto state = weak.lock();
    if (state && state->setting == setting) std::exchange(state->action, nullptr)();
  });
}

void Timer::cancel() {
  ++state_->setting;
  state_->action = nullptr;
  state_->timer.cancel();
}

bool Timer::is_set() const { return state_->action != nullptr; }

struct ReadWatch::State {
  asio::posix::stream_descriptor descriptor;
  std::function<void()> action;

  static void wait(const std::shared_ptr<State>& state) {
    state->descriptor.async_wait(asio::posix::descriptor_base::wait_read, [state](error_code) {
      if (state->descriptor.is_open()) state->action();
      if (state->descriptor.is_open()) wait(state);
    });
  }
};

ReadWatch::ReadWatch(Loop& loop, int fd, std::function<void()> action)
    : state_(new State{{loop.context(), fd}, std::move(action)}) {
  State::wait(state_);
}

ReadWatch::~ReadWatch() { state_->descriptor.release(); }

struct SignalWatch::State {
  asio::signal_set signals;
  std::function<void(int)> action;

  static void wait(const std::shared_ptr<State>& state) {
    state->signals.async_wait([weak = std::weak_ptr(state)](error_code error, int signal) {
      const auto alive = weak.lock();
      if (!alive || error) return;
      wait(alive);
      alive->action(signal);
    });
  }
};

SignalWatch::SignalWatch(Loop& loop, const std::vector<int>& signals,
                         std::function<void(int)> action)
    : state_(new State{asio::signal_set(loop.context()), std::move(action)}) {
  for (const int signal : signals) state_->signals.add(signal);
  State::wait(state_);
}

SignalWatch::~SignalWatch() = default;

}  // namespace convoy::net
