#pragma once

// One thread's event loop. It is Asio's, behind an interface that keeps Asio's long compile time to
// this folder. Destroying a timer or a watch cancels it, also from inside its own callback.

#include <functional>
#include <memory>
#include <vector>

#include "base/clock.h"

namespace boost::asio {
class io_context;
}

namespace convoy::net {

class Loop {
 public:
  Loop();
  ~Loop();

  /// Runs callbacks until `stop`. It may be called again afterwards.
  void run();
  void stop();

  /// Calls `action` from the loop. Any thread may post.
  void post(std::function<void()> action);

  [[nodiscard]] boost::asio::io_context& context() const { return *context_; }

 private:
  std::unique_ptr<boost::asio::io_context> context_;
};

class Timer {
 public:
  explicit Timer(Loop& loop);
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer();

  /// Replaces whatever was set before.
  void at(TimePoint when, std::function<void()> action);
  void after(Duration delay, std::function<void()> action) {
    at(Clock::now() + delay, std::move(action));
  }
  void cancel();
  [[nodiscard]] bool is_set() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Calls `action` for as long as `fd` is readable. The descriptor must outlive the watch.
class ReadWatch {
 public:
  ReadWatch(Loop& loop, int fd, std::function<void()> action);
  ReadWatch(const ReadWatch&) = delete;
  ReadWatch& operator=(const ReadWatch&) = delete;
  ~ReadWatch();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

class SignalWatch {
 public:
  SignalWatch(Loop& loop, const std::vector<int>& signals, std::function<void(int)> action);
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;
  ~SignalWatch();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace convoy::net
