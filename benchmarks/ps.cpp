// The client of `./dev bench ps`. It fills a store, and then pulls and pushes batches of keys.
//
//   ps_benchmark convoy|redis HOST:PORT DIM ROWS SECONDS KEYS_FILE
//   ps_benchmark loopback SECONDS
//
// It prints its figures as JSON.

#include <convoy/ps_client.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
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

Fd blocking(Fd socket) {
  ::fcntl(socket.get(), F_SETFL, 0);
  return socket;
}

class ConvoyStore {
 public:
  ConvoyStore(const std::string& address, std::size_t dim)
      : client_({.servers = {address}}), rows_(kBatch * dim), dim_(dim) {
    client_.create_table("rows", static_cast<std::int64_t>(dim));
  }
  void fill(Keys keys) { client_.pull("rows", keys, std::span(rows_).first(keys.size() * dim_)); }
  void step(Keys keys, std::span<const float> gradients) {
    client_.pull("rows", keys, rows_);
    client_.push("rows", keys, gradients);
  }

 private:
  ps::Client client_;
  std::vector<float> rows_;
  std::size_t dim_;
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

template <typename Store>
void measure(const std::vector<std::string>& words) {
  const std::size_t dim = std::stoul(words.at(2));
  const std::size_t rows = std::stoul(words.at(3));
  Store store(words.at(1), dim);
  std::vector<double> fills;
  std::vector<Key> fresh;
  for (std::size_t first = 0; first < rows; first += kBatch) {
    fresh.resize(std::min(kBatch, rows - first));
    for (std::size_t i = 0; i < fresh.size(); ++i) fresh[i] = key_of(first + i);
    const TimePoint start = Clock::now();
    store.fill(fresh);
    fills.push_back(seconds_since(start));
  }
  std::sort(fills.begin(), fills.end());

  const std::string file = read_file(words.at(5), SIZE_MAX).value();
  const Keys keys(reinterpret_cast<const Key*>(file.data()), file.size() / sizeof(Key));
  const std::vector<float> gradients(kBatch * dim, 1e-4F);
  std::vector<double> rates(5);
  std::size_t at = 0;
  for (double& rate : rates) {
    const TimePoint start = Clock::now();
    std::size_t done = 0;
    for (; seconds_since(start) < std::stod(words.at(4)) / 5; at = (at + kBatch) % keys.size()) {
      store.step(keys.subspan(at, kBatch), gradients);
      done += 2 * kBatch;
    }
    rate = static_cast<double>(done) / seconds_since(start);
  }
  std::sort(rates.begin(), rates.end());
  std::cout << R"({"keys_per_second": )" << rates[2] << R"(, "median_fill": )"
            << fills[fills.size() / 2] << R"(, "slowest_fill": )" << fills.back() << "}\n";
}

void measure_loopback(double seconds) {
  const Fd listener = blocking(net::listen_tcp({"127.0.0.1", 0}));
  Fd sender =
      blocking(net::connect_tcp({"127.0.0.1", net::port_of(listener.get())}, Clock::now() + 10s));
  const Fd receiver = blocking(net::accept_tcp(listener.get()));
  const TimePoint start = Clock::now();
  std::thread writer([&] {
    const std::string block(std::size_t{512} << 10, 'x');
    while (seconds_since(start) < seconds) write_all(sender.get(), block);
    sender.reset();
  });
  std::string block(std::size_t{512} << 10, '\0');
  double bytes = 0;
  for (ssize_t got = 1; got > 0; bytes += static_cast<double>(got))
    got = ::read(receiver.get(), block.data(), block.size());
  writer.join();
  std::cout << R"({"bytes_per_second": )" << bytes / seconds_since(start) << "}\n";
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.at(0) == "convoy") measure<ConvoyStore>(words);
  if (words.at(0) == "redis") measure<RedisStore>(words);
  if (words.at(0) == "loopback") measure_loopback(std::stod(words.at(1)));
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
