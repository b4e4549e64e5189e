#include <convoy/job.h>
#include <convoy/spawn.h>
#include <unistd.h>

#include <csignal>

#include "support.h"

namespace convoy {
namespace {

Job join() { return init({.device = at::kCPU}); }

TEST(Spawn, ReturnsEachRanksResult) {
  const auto results = spawn(
      [](const std::string& word, int factor) {
        const Job job = join();
        const auto sum = job.all_reduce(at::tensor(job.rank() * factor)).item<int>();
        return word + std::to_string(job.rank()) + "/" + std::to_string(sum);
      },
      std::tuple(std::string("r"), 10), 3);
  EXPECT_THAT(results, ElementsAre("r0/30", "r1/30", "r2/30"));
}

TEST(Spawn, ThrowsTheFirstFailureWithItsRankAndTraceback) {
  try {
    spawn(
        [] {
          if (join().rank() == 2) throw std::runtime_error("bad batch");
          join().barrier();
        },
        {}, 3);
    FAIL() << "nothing was thrown";
  } catch (const WorkerError& error) {
    EXPECT_EQ(error.rank(), 2);
    EXPECT_THAT(error.what(),
                testing::AllOf(HasSubstr("rank 2 failed: bad batch"), HasSubstr("frame #")));
  }
}

TEST(Spawn, NamesAKilledRankAndEndsOneThatWouldNeverReturn) {
  const auto work = [] {
    if (join().rank() == 1) ::raise(SIGKILL);
    if (join().rank() == 0) ::pause();
    join().barrier();
  };
  EXPECT_THAT(error_of([&] { spawn(work, {}, 3); }), HasSubstr("rank 1 was killed by SIGKILL"));
}

TEST(Spawn, RefusesNoWorkers) {
  EXPECT_THAT(error_of([] { spawn([] {}, {}, 0); }), HasSubstr("nprocs must be at least 1"));
}

}  // namespace
}  // namespace convoy
