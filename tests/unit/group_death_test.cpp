#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "base/system.h"
#include "collective/group.h"
#include "support.h"

namespace convoy::collective {
namespace {

TEST(Group, AKilledRankIsNamedThoughItsForkedChildHoldsItsDescriptors) {
  const std::string name = "convoy-test-" + random_hex(12);
  Pipe hold = make_pipe();
  const pid_t victim = ::fork();
  if (victim == 0) {
    hold.write.reset();
    const Group group({name, 1, {0, 7}, 60s});
    if (::fork() == 0) {
      wait_readable(hold.read.get(), Clock::now() + 60s);
      ::_exit(0);
    }
    ::raise(SIGKILL);
  }
  // The deadline is far off: only the death can end this wait.
  Group group({name, 0, {0, 7}, 1h});
  EXPECT_THAT(error_of([&] { group.barrier(); }), HasSubstr("rank 7 has ended"));
  EXPECT_THAT(error_of([&] { group.barrier(); }), HasSubstr("rank 7 has ended"));
  ::waitpid(victim, nullptr, 0);
}

}  // namespace
}  // namespace convoy::collective
