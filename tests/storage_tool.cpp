// storage_tool URL OPERATION [ARGUMENT...] makes one call on Storage. Names are relative to URL.

#include <unistd.h>

#include <csignal>
#include <cstdio>

#include "base/error.h"
#include "base/fd.h"
#include "base/interrupt.h"
#include "fs/s3/upload.h"
#include "fs/storage.h"

namespace convoy::fs {
namespace {

volatile std::sig_atomic_t interrupted = 0;

void print(std::string_view text) {
  if (!write_all(STDOUT_FILENO, text)) fail_errno("cannot print");
}

void print_entry(const Entry& entry) {
  print(concat(entry.path, entry.is_directory ? "/" : concat(' ', entry.size), '\n'));
}

/// Repeats the bytes 0 to 250. At `halfway` it can "throw", or "die" by SIGKILL.
class Pattern : public Source {
 public:
  Pattern(std::uint64_t size, std::string halfway) : size_(size), halfway_(std::move(halfway)) {
    for (int at = 0; at < kPeriod * 1000; ++at) block_ += static_cast<char>(at % kPeriod);
  }

  [[nodiscard]] std::uint64_t size() const override { return size_; }

  std::string_view read(std::uint64_t offset) override {
    if (offset > size_ / 2 && halfway_ == "throw") fail_invalid("the source broke");
    if (offset > size_ / 2 && halfway_ == "die") std::raise(SIGKILL);
    return std::string_view(block_).substr(offset % kPeriod, size_ - offset);
  }

 private:
  static constexpr int kPeriod = 251;

  std::uint64_t size_;
  std::string halfway_;
  std::string block_;
};

void run(const std::vector<std::string>& words) {
  const Location root = open_location(words.at(0), current_environment());
  Storage& storage = *root.storage;
  const std::string& operation = words.at(1);
  const auto number = [&](std::size_t index) { return std::stoull(words.at(index)); };
  std::vector<std::string> paths;
  for (std::size_t index = 2; index < words.size(); ++index) {
    paths.push_back(words[index] == "." ? root.path : join_path(root.path, words[index]));
  }

  if (operation == "stat") {
    if (const auto entry = storage.stat(paths.at(0))) print_entry(*entry);
  } else if (operation == "list" || operation == "tree") {
    for (const Entry& entry : storage.list(paths.at(0), operation == "tree")) print_entry(entry);
  } else if (operation == "read") {
    const Range range = words.size() > 3 ? Range{number(3), number(4)} : Range{};
    if (!storage.read(paths.at(0), range, print)) print("missing");
  } else if (operation == "write") {
    Pattern source(number(3), words.size() > 4 ? words[4] : "");
    storage.write(paths.at(0), source);
  } else if (operation == "publish") {
    print(storage.publish(paths.at(0), words.at(3)) ? "true" : "false");
  } else if (operation == "move") {
    storage.move(paths.at(0), paths.at(1));
  } else if (operation == "mkdir") {
    storage.make_directories(paths.at(0));
  } else if (operation == "remove") {
    storage.remove(paths);
  } else if (operation == "remove_if_empty") {
    storage.remove_if_empty(paths);
  } else if (operation == "part_size") {
    print(concat(part_size(number(2))));
  } else {
    fail_invalid("there is no operation ", operation);
  }
}

}  // namespace
}  // namespace convoy::fs

int main(int count, char** words) {
  // As in the launcher, some signals are ignored or blocked.
  std::signal(SIGHUP, SIG_IGN);
  sigset_t blocked;
  ::sigemptyset(&blocked);
  ::sigaddset(&blocked, SIGUSR1);
  ::sigprocmask(SIG_BLOCK, &blocked, nullptr);
  std::signal(SIGINT, [](int) { convoy::fs::interrupted = 1; });
  try {
    convoy::set_interrupt_check([] {
      if (convoy::fs::interrupted != 0) throw std::runtime_error("interrupted");
    });
    convoy::fs::run({words + 1, words + count});
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
