#include "net/stream_server.h"

#include <pthread.h>

#include <algorithm>
#include <boost/asio/dispatch.hpp>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/posix/stream_descriptor.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <deque>
#include <mutex>
#include <thread>

#include "base/error.h"

namespace convoy::net {

namespace asio = boost::asio;
using boost::system::error_code;

using Descriptor = asio::posix::stream_descriptor;

/// For the handshake and the first request. After that a client may be silent for as long as it
/// likes: TCP's probes, which its kernel answers, put the deadline on that wait.
constexpr Duration kGreetingTimeout = 30s;
constexpr Duration kTickInterval = 100ms;

struct ServingThread {
  void run() {
    ::pthread_setname_np(::pthread_self(), "convoy-serve");
    const auto keep_running = asio::make_work_guard(context);
    while (context.run_one() > 0) {
      for (TimePoint sleep_at = Clock::now() + kEagerness;
           is_eager && Clock::now() < sleep_at && !context.stopped();) {
        if (context.poll_one() > 0) {
          sleep_at = Clock::now() + kEagerness;
        } else {
          std::this_thread::yield();
        }
      }
      is_eager = false;
    }
  }

  std::atomic<std::size_t> connections = 0;
  bool is_eager = false;  ///< A client has just been active.
  asio::io_context context{1};
  std::thread thread;
};

class ServedStream : public Call, public std::enable_shared_from_this<ServedStream> {
 public:
  ServedStream(ServingThread& home, Fd socket, const StreamServer::Options& options)
      : home_(home),
        options_(options),
        socket_(home.context, socket.release()),
        stream_(socket_.native_handle(), Framing::Side::kServer, options.token),
        deadline_(home.context),
        handler_(options.make_handler()) {
    ++home_.connections;
  }
  ServedStream(const ServedStream&) = delete;
  ServedStream& operator=(const ServedStream&) = delete;
  ~ServedStream() override { --home_.connections; }

  void start() {
    expire_after(kGreetingTimeout);
    open();
  }

  void respond(Duration patience) override {
    asio::dispatch(home_.context, [this, patience, self = shared_from_this()] {
      patience_ = patience;
      stream_.begin_send(reply.view());
      write();
    });
  }

  void after(Duration delay, std::function<void()> action) override {
    const auto timer = std::make_shared<asio::steady_timer>(home_.context, delay);
    timer->async_wait([timer, action = std::move(action)](error_code) { action(); });
  }

 private:
  /// A connection that nothing waits on any more is destroyed.
  void when(Descriptor::wait_type event, void (ServedStream::*next)()) {
    socket_.async_wait(event, [next, self = shared_from_this()](error_code error) {
      if (!error) (*self.*next)();
    });
  }

  void expire_after(Duration time) {
    has_deadline_ = true;
    deadline_.expires_after(time);
    deadline_.async_wait([weak = weak_from_this()](error_code error) {
      const auto self = weak.lock();
      if (self && !error && self->has_deadline_) self->socket_.cancel();
    });
  }

  void open() {
    try {
      when(Descriptor::wait_read, stream_.try_open() ? &ServedStream::read : &ServedStream::open);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the client's error says it.
    }
  }

  void read() {
    home_.is_eager = true;
    try {
      if (!stream_.try_receive(request, options_.max_frame_bytes))
        return when(Descriptor::wait_read, &ServedStream::read);
    } catch (const Broken&) {
      return;
    } catch (const std::exception& error) {
      options_.refuse(reply, error);
      is_last_reply_ = true;
      return respond(kGreetingTimeout);
    }
    has_deadline_ = false;
    handler_(shared_from_this());
  }

  void write() {
    home_.is_eager = true;
    try {
      if (!stream_.try_send()) {
        if (!has_deadline_) expire_after(patience_);
        return when(Descriptor::wait_write, &ServedStream::write);
      }
    } catch (const Broken&) {
      return;
    }
    has_deadline_ = false;
    // The next request may have come already. Other connections get their turn before it.
    if (!is_last_reply_) asio::post(home_.context, [self = shared_from_this()] { self->read(); });
  }

  ServingThread& home_;
  const StreamServer::Options& options_;
  Descriptor socket_;
  Stream stream_;
  asio::steady_timer deadline_;
  StreamServer::Handler handler_;
  Duration patience_{};
  bool has_deadline_ = false;
  bool is_last_reply_ = false;
};

class StreamServer::State {
 public:
  State(Fd listener, Options options)
      : options_(std::move(options)),
        listener_(thread_at(0).context, listener.release()),
        port_(port_of(listener_.native_handle())),
        ticker_(threads_[0].context) {}

  void start() {
    asio::post(listener_.get_executor(), [this] {
      accept();
      tick();
    });
  }

  [[nodiscard]] int port() const { return port_; }

  void post_to_others(int count, const std::function<void()>& action) {
    const std::size_t first = next_helper_++;
    for (int i = 0; i < options_.threads && count > 0; ++i) {
      asio::io_context& context = thread_at((first + i) % options_.threads).context;
      if (context.get_executor().running_in_this_thread()) continue;
      asio::post(context, action);
      --count;
    }
  }

  void stop() {
    {
      const std::scoped_lock lock(mutex_);
      is_stopped_ = true;
    }
    for (ServingThread& each : threads_) each.context.stop();
    for (ServingThread& each : threads_) {
      if (each.thread.joinable()) each.thread.join();
    }
  }

 private:
  /// Threads start when they are first needed.
  ServingThread& thread_at(std::size_t index) {
    const std::scoped_lock lock(mutex_);
    while (threads_.size() <= index && !is_stopped_) {
      ServingThread& added = threads_.emplace_back();
      added.thread = std::thread([&added] { added.run(); });
    }
    return threads_[std::min(index, threads_.size() - 1)];
  }

  void accept() {
    listener_.async_wait(Descriptor::wait_read, [this](error_code error) {
      if (error) return;
      Fd socket = accept_tcp(listener_.native_handle());
      // Out of descriptors, most likely. The next tick tries again.
      is_accepting_ = static_cast<bool>(socket);
      if (!socket) return;
      try {
        adopt(std::move(socket));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the client tries again.
      }
      accept();
    });
  }

  void adopt(Fd socket) {
    std::size_t total = 0;
    std::vector<std::size_t> loads(options_.threads);
    {
      const std::scoped_lock lock(mutex_);
      for (std::size_t i = 0; i < threads_.size(); ++i) total += loads[i] = threads_[i].connections;
    }
    if (total >= options_.max_connections) return;
    ServingThread& home = thread_at(std::ranges::min_element(loads) - loads.begin());
    asio::post(home.context, [served = std::make_shared<ServedStream>(
                                  home, std::move(socket), options_)] { served->start(); });
  }

  void tick() {
    ticker_.expires_after(kTickInterval);
    ticker_.async_wait([this](error_code error) {
      if (error) return;
      if (!std::exchange(is_accepting_, true)) accept();
      options_.tick();
      tick();
    });
  }

  Options options_;
  std::mutex mutex_;  ///< For the list of threads.
  bool is_stopped_ = false;
  std::deque<ServingThread> threads_;
  Descriptor listener_;
  int port_;
  asio::steady_timer ticker_;
  bool is_accepting_ = true;
  std::atomic<std::size_t> next_helper_ = 0;
};

StreamServer::StreamServer(const Endpoint& address, Options options)
    : state_(std::make_unique<State>(listen_tcp(address), std::move(options))) {}

// NOLINTNEXTLINE(bugprone-exception-escape): joining a running thread does not fail.
StreamServer::~StreamServer() { stop(); }

void StreamServer::start() { state_->start(); }

int StreamServer::port() const { return state_->port(); }

void StreamServer::post_to_others(int count, const std::function<void()>& action) {
  state_->post_to_others(count, action);
}

void StreamServer::stop() { state_->stop(); }

}  // namespace convoy::net
