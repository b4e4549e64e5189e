#include "launch/output/writer.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/text.h"
#include "support.h"

namespace convoy::launch {
namespace {

std::string read_to_end(const Fd& fd) {
  std::string all;
  std::array<char, 1 << 16> block{};
  for (ssize_t got = 0; (got = ::read(fd.get(), block.data(), block.size())) > 0;)
    all.append(block.data(), got);
  return all;
}

TEST(Writer, DropsWhatAStuckTargetHasNoRoomForAndKeepsTheRestInOrder) {
  Pipe pipe = make_pipe();
  std::string accepted;
  std::string received;
  std::jthread reader;
  {
    const std::shared_ptr<Target> target(new Target{std::move(pipe.write)});
    Writer writer(0);
    for (int i = 0; i < 200; ++i) {
      const std::string bytes = concat(i, std::string(1 << 16, '.'));
      if (writer.write(target, bytes)) accepted += bytes;
    }
    EXPECT_LT(accepted.size(), Writer::kCapacity + (1 << 17));
    EXPECT_TRUE(writer.write(target, "urgent", true));
    reader = std::jthread([&] { received = read_to_end(pipe.read); });
  }
  reader.join();
  EXPECT_TRUE(received == accepted + "urgent");
}

TEST(Writer, KeepsTheErrorOfAFullDisk) {
  const std::shared_ptr<Target> target(new Target{Fd(::open("/dev/full", O_WRONLY | O_CLOEXEC))});
  Writer(1).write(target, "text");
  EXPECT_EQ(target->error, ENOSPC);
}

}  // namespace
}  // namespace convoy::launch
