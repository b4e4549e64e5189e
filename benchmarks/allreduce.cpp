// Under mpirun: allreduce_benchmark PORT BYTES...
// For each size, prints the median microseconds of Convoy on a raw buffer, of Convoy on a tensor,
// and of Open MPI. All three reduce the same private memory in place, in turn.

#include <convoy/job.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <functional>
#include <numeric>

#include "collective/group.h"

namespace {

constexpr int kRounds = 21;

double microseconds_each(const std::function<void()>& call, std::int64_t calls) {
  call();
  const convoy::TimePoint start = convoy::Clock::now();
  for (std::int64_t i = 0; i < calls; ++i) call();
  return std::chrono::duration<double, std::micro>(convoy::Clock::now() - start).count() /
         static_cast<double>(calls);
}

void measure(std::int64_t bytes, convoy::collective::Group& group, const convoy::Job& job) {
  using namespace convoy::collective;
  const at::Tensor tensor = at::zeros({bytes / 4});
  auto* const data = static_cast<std::byte*>(tensor.data_ptr());
  const auto count = static_cast<int>(tensor.numel());
  const std::array<std::function<void()>, 3> contenders{
      [&] { group.all_reduce(data, count, DataType::kFloat32, ReduceOp::kSum); },
      [&] { job.all_reduce(tensor); },
      [&] { MPI_Allreduce(MPI_IN_PLACE, data, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD); }};
  std::array<std::array<double, kRounds>, 3> samples{};
  for (int round = 0; round < kRounds; ++round) {
    for (std::size_t who = 0; who < contenders.size(); ++who) {
      samples[who][round] =
          microseconds_each(contenders[who], std::clamp<std::int64_t>((64 << 20) / bytes, 1, 2000));
    }
  }
  for (auto& times : samples) std::ranges::sort(times);
  if (job.rank() != 0) return;
  std::printf("%ld %f %f %f\n", bytes, samples[0][kRounds / 2], samples[1][kRounds / 2],
              samples[2][kRounds / 2]);
}

}  // namespace

int main(int argc, char** argv) try {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const std::vector<std::string> words(argv + 1, argv + argc);
  ::setenv("RANK", std::to_string(rank).c_str(), 1);
  ::setenv("WORLD_SIZE", std::to_string(size).c_str(), 1);
  ::setenv("MASTER_ADDR", "127.0.0.1", 1);
  ::setenv("MASTER_PORT", words.at(0).c_str(), 1);
  const convoy::Job job = convoy::init({.device = at::kCPU});

  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  convoy::collective::Group group({"convoy-benchmark-" + words[0], rank, ranks});
  for (const auto& bytes : std::span(words).subspan(1)) measure(std::stoll(bytes), group, job);
  return MPI_Finalize();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
