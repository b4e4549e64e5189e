// The client of `./dev bench ps`. It fills a store, and then pulls and pushes batches of keys.
//
//   ps_benchmark convoy|in-turn|redis HOST:PORT DIM ROWS SECONDS KEYS_FILE [TABLES]
//   ps_benchmark beside-loopback HOST:PORT DIM ROWS SECONDS KEYS_FILE
//   ps_benchmark save HOST:PORT DIM ROWS SECONDS KEYS_FILE DIRECTORY
//   ps_benchmark loopback SECONDS OFFSET
//
// It prints its figures as JSON.

#include <convoy/ps_client.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <future>
#include <iostream>
#include <thread>

#include "base/error.h"
#include "net/tcp.h"
#include "ps/kernels.h"
#include "ps/keys.h"

using namespace convoy;
using ps::Key;
using ps::Keys;

namespace {

constexpr std::size_t kBatch = 4096;

/// As benchmarks/ps.py has it.
Key key_of(std::uint64_t row) { return static_cast<Key>((row + 1) * ps::kGolden & INT64_MAX); }

double seconds_since(TimePoint start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return values.at(values.size() / 2);
}

Fd blocking(Fd socket) {
  ::fcntl(socket.get(), F_SETFL, 0);
  return socket;
}

/// Returns bytes a second. `offset` moves the buffers from where the allocator puts them. See
/// net::Frame::resize.
double loopback_rate(double seconds, std::size_t offset) {
  const Fd listener = blocking(net::listen_tcp({"127.0.0.1", 0}));
  Fd sender =
      blocking(net::connect_tcp({"127.0.0.1", net::port_of(listener.get())}, Clock::now() + 10s));
  const Fd receiver = blocking(net::accept_tcp(listener.get()));
  const TimePoint start = Clock::now();
  std::thread writer([&] {
    const std::string block((std::size_t{512} << 10) + offset, 'x');
    while (seconds_since(start) < seconds)
      write_all(sender.get(), std::string_view(block).substr(offset));
    sender.reset();
  });
  std::string block((std::size_t{512} << 10) + offset, '\0');
  double bytes = 0;
  for (ssize_t got = 1; got > 0; bytes += static_cast<double>(got))
    got = ::read(receiver.get(), block.data() + offset, block.size() - offset);
  writer.join();
  return bytes / seconds_since(start);
}

/// Each table gets a batch of its own in every step.
class ConvoyStore {
 public:
  ConvoyStore(const std::string& address, std::size_t dim, std::size_t tables, bool is_in_turn)
      : client_({.servers = {address}}), rows_(kBatch * dim), dim_(dim), is_in_turn_(is_in_turn) {
    for (std::size_t table = 0; table < tables; ++table) {
      lookups_.push_back({concat("rows", table), {}, rows_});
      client_.create_table(lookups_.back().table, static_cast<std::int64_t>(dim));
    }
  }

  void fill(Keys keys) {
    for (const ps::Client::Lookup& lookup : lookups_)
      client_.pull(lookup.table, keys, std::span(rows_).first(keys.size() * dim_));
  }

  /// As with Redis, a batch's push and the next one's pull travel together, unless `is_in_turn`.
  void step(Keys keys, std::span<const float> gradients) {
    for (std::size_t i = 0; i < lookups_.size(); ++i)
      lookups_[i].keys = keys.subspan(i * kBatch, kBatch);
    if (is_in_turn_) {
      client_.push(pushes_);
      client_.pull(lookups_);
    } else {
      client_.push(pushes_, lookups_);
    }
    pushes_.clear();
    for (const ps::Client::Lookup& lookup : lookups_)
      pushes_.push_back({lookup.table, lookup.keys, gradients});
  }

 private:
  ps::Client client_;
  std::vector<float> rows_;
  std::size_t dim_;
  bool is_in_turn_;
  std::vector<ps::Client::Lookup> lookups_;
  std::vector<ps::Client::Gradient> pushes_;
};

/// It gets what Convoy's client has, the merging of equal keys and its vectorised loops, and speaks
/// Redis's protocol with no allocation. A batch's MSET and the next one's MGET travel together.
class RedisStore {
 public:
  RedisStore(const std::string& address, std::size_t dim)
      : socket_(blocking(net::connect_tcp(net::parse_endpoint(address), Clock::now() + 10s))),
        dim_(dim),
        row_head_(concat('$', dim * sizeof(float), "\r\n")),
        unique_(kBatch * dim),
        rows_(kBatch * dim) {
    for (std::size_t i = 0; i < kBatch; ++i) places_[i] = &unique_[i * dim];
  }

  void fill(Keys keys) {
    add_set(keys);
    round_trip(0);
  }

  void step(Keys keys, std::span<const float> gradients) {
    set_.index(keys);
    const std::size_t count = set_.unique().size();
    out_ += concat('*', count + 1, "\r\n$4\r\nMGET\r\n");
    for (const Key key : set_.unique()) add_key(key);
    const std::size_t bytes = dim_ * sizeof(float);
    const std::size_t entry = row_head_.size() + bytes + 2;
    round_trip(concat('*', count, "\r\n").size() + count * entry);
    const char* next = in_.data() + in_.size() - count * entry;
    for (std::size_t i = 0; i < count; ++i, next += entry) {
      if (std::string_view(next, row_head_.size()) != row_head_) fail_invalid("Redis lacks a row");
      std::copy_n(next + row_head_.size(), bytes, reinterpret_cast<char*>(places_[i]));
    }
    ps::spread(set_.places(), places_.data(), dim_, rows_.data());
    auto seen = static_cast<std::uint32_t>(count);  // So that all are added to the rows.
    ps::add_up(set_.places(), gradients.data(), dim_, places_.data(), seen);
    add_set(set_.unique());
  }

 private:
  void add_key(Key key) {
    out_.append("$8\r\n").append(reinterpret_cast<const char*>(&key), sizeof key).append("\r\n");
  }

  void add_set(Keys keys) {
    out_ += concat('*', 2 * keys.size() + 1, "\r\n$4\r\nMSET\r\n");
    for (std::size_t i = 0; i < keys.size(); ++i) {
      add_key(keys[i]);
      out_.append(row_head_).append(reinterpret_cast<char*>(places_[i]), dim_ * sizeof(float));
      out_.append("\r\n");
    }
    owed_ = "+OK\r\n";
  }

  void round_trip(std::size_t bytes) {
    in_.resize(owed_.size() + bytes);
    if (!write_all(socket_.get(), out_)) fail_errno("cannot write to Redis");
    const auto got = ::recv(socket_.get(), in_.data(), in_.size(), MSG_WAITALL);
    if (got != std::ssize(in_) || !in_.starts_with(owed_)) fail_invalid("Redis has refused");
    out_.clear();
    owed_.clear();
  }

  Fd socket_;
  std::size_t dim_;
  std::string row_head_;
  ps::KeySet set_;
  std::vector<float> unique_;
  std::vector<float> rows_;
  std::vector<float*> places_{kBatch};
  std::string out_;
  std::string in_;
  std::string owed_;
};

/// Fills a store, and then gives it the file's batches in a cycle.
template <typename Store>
class Workload {
 public:
  Workload(Store store, const std::vector<std::string>& words, std::size_t tables)
      : store_(std::move(store)),
        file_(read_file(words.at(5), SIZE_MAX).value()),
        gradients_(kBatch * std::stoul(words.at(2)), 1e-4F),
        step_keys_(tables * kBatch) {
    const std::size_t rows = std::stoul(words.at(3));
    std::vector<Key> fresh;
    for (std::size_t first = 0; first < rows; first += kBatch) {
      fresh.resize(std::min(kBatch, rows - first));
      for (std::size_t i = 0; i < fresh.size(); ++i) fresh[i] = key_of(first + i);
      const TimePoint start = Clock::now();
      store_.fill(fresh);
      fills.push_back(seconds_since(start));
    }
  }

  /// Returns the keys a second, and sets `slowest_step`.
  double run_while(const std::function<bool(double)>& goes_on) {
    const Keys keys(reinterpret_cast<const Key*>(file_.data()), file_.size() / sizeof(Key));
    const TimePoint start = Clock::now();
    std::size_t done = 0;
    for (slowest_step = 0; goes_on(seconds_since(start)); at_ += step_keys_) {
      if (at_ + step_keys_ > keys.size()) at_ = 0;
      const TimePoint before = Clock::now();
      store_.step(keys.subspan(at_, step_keys_), gradients_);
      slowest_step = std::max(slowest_step, seconds_since(before));
      done += 2 * step_keys_;
    }
    return static_cast<double>(done) / seconds_since(start);
  }

  double median_rate(double seconds) {
    std::vector<double> rates(5);
    for (double& rate : rates) rate = run_while([&](double time) { return time < seconds / 5; });
    return median_of(rates);
  }

  std::vector<double> fills;  ///< The seconds of each batch.
  double slowest_step = 0;

 private:
  Store store_;
  std::string file_;
  std::vector<float> gradients_;
  std::size_t step_keys_;
  std::size_t at_ = 0;
};

template <typename Store>
void measure(Store store, const std::vector<std::string>& words, std::size_t tables) {
  Workload load(std::move(store), words, tables);
  std::cout << R"({"keys_per_second": )" << load.median_rate(std::stod(words.at(4))) << "}\n";
}

/// The machine's speed drifts within seconds, so Convoy and a bare connection take turns.
void measure_beside_loopback(const std::vector<std::string>& words) {
  Workload load(ConvoyStore(words.at(1), std::stoul(words.at(2)), 1, false), words, 1);
  const double seconds = std::stod(words.at(4)) / 5;
  std::vector<double> keys;
  std::vector<double> bytes;
  std::vector<double> ratios;
  for (int round = 0; round < 9; ++round) {
    bytes.push_back(loopback_rate(seconds, 0));
    keys.push_back(load.run_while([&](double time) { return time < seconds; }));
    ratios.push_back(keys.back() / bytes.back());
  }
  std::cout << R"({"keys_per_second": )" << median_of(keys) << R"(, "bytes_per_second": )"
            << median_of(bytes) << R"(, "keys_per_byte": )" << median_of(ratios)
            << R"(, "median_fill": )" << median_of(load.fills) << R"(, "slowest_fill": )"
            << std::ranges::max(load.fills) << "}\n";
}

/// Three full saves by a second client, each after a calm spell. It prints the median share of the
/// speed, and the slowest step of all.
void measure_saves(const std::vector<std::string>& words) {
  Workload load(ConvoyStore(words.at(1), std::stoul(words.at(2)), 1, false), words, 1);
  const ps::Client saver({.servers = {words.at(1)}});
  std::vector<double> shares(3);
  double slowest = 0;
  double seconds = 0;
  for (double& share : shares) {
    const double calm = load.median_rate(std::stod(words.at(4)));
    const TimePoint start = Clock::now();
    auto saving = std::async(std::launch::async, [&] { saver.save(words.at(6), 1, {false, 9}); });
    share = load.run_while([&](double) {
      return saving.wait_for(0s) != std::future_status::ready;
    }) / calm;
    saving.get();
    seconds += seconds_since(start) / 3;
    slowest = std::max(slowest, load.slowest_step);
  }
  std::cout << R"({"share": )" << median_of(shares) << R"(, "slowest_step": )" << slowest
            << R"(, "seconds": )" << seconds << "}\n";
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.at(0) == "convoy" || words[0] == "in-turn") {
    const std::size_t tables = words.size() > 6 ? std::stoul(words[6]) : 1;
    measure(ConvoyStore(words.at(1), std::stoul(words.at(2)), tables, words[0] == "in-turn"), words,
            tables);
  }
  if (words[0] == "redis") measure(RedisStore(words.at(1), std::stoul(words.at(2))), words, 1);
  if (words[0] == "save") measure_saves(words);
  if (words.at(0) == "loopback") {
    const double rate = loopback_rate(std::stod(words.at(1)), std::stoul(words.at(2)));
    std::cout << R"({"bytes_per_second": )" << rate << "}\n";
  }
  if (words[0] == "beside-loopback") measure_beside_loopback(words);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
