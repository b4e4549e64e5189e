// Several ranks train like one process that takes the whole batch, on real images.

#include <ATen/DeviceAccelerator.h>
#include <convoy/convoy.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include "idx.h"
#include "support.h"

namespace convoy {
namespace {

constexpr int kSteps = 5;

struct Net : torch::nn::Module {
  explicit Net(bool with_unused) {
    torch::NoGradGuard no_grad;
    scores->weight.normal_(0, std::sqrt(2.0 / (800.0 * 800 * 10)));
    if (with_unused) register_module("unused", torch::nn::Linear(3, 3));
  }
  at::Tensor forward(const at::Tensor& images) {
    return scores(at::max_pool2d(second(at::max_pool2d(first(images), 2)), 2).flatten(1));
  }

  torch::nn::Conv2d first = register_module("first", torch::nn::Conv2d(1, 20, 5));
  torch::nn::Conv2d second = register_module("second", torch::nn::Conv2d(20, 50, 5));
  torch::nn::Linear scores = register_module("scores", torch::nn::Linear(800, 10));
};

struct Case {
  std::string name;
  int ranks = 2;
  int batch = 2;
  int micro_batches = 1;  ///< All but the last under no_sync.
  bool unused = false;
  bool never_clear = false;
  bool optimizer_only = false;
  at::DeviceType device = at::kCPU;
};

void PrintTo(const Case& test, std::ostream* out) { *out << test.name; }

/// The loss before each update. `job` is null for the reference, which uses nothing of Convoy's.
std::vector<double> train(const Case& test, const mnist::Split& data, const Job* job) {
  const int rank = job != nullptr ? job->rank() : 0;
  const int pieces = job != nullptr ? test.micro_batches : 1;
  const at::Device device = job != nullptr ? job->device() : at::Device(test.device);
  torch::manual_seed(90 + rank);  // Only the broadcast makes the ranks equal.
  const auto net = std::make_shared<Net>(test.unused);
  net->to(device);
  std::optional<DataParallel<Net>> parallel;
  if (job != nullptr && !test.optimizer_only) {
    parallel.emplace(net, DataParallelOptions{.last_comm_buffer_size = 0.01,
                                              .find_unused_parameters = test.unused});
  }
  const auto adam = std::make_shared<torch::optim::Adam>(net->parameters(), 0.001);
  std::optional<DistributedOptimizer> distributed;
  if (job != nullptr) distributed.emplace(adam);

  std::vector<double> losses(kSteps);
  const int share = test.batch / (job != nullptr ? test.ranks : 1) / pieces;
  for (int step = 0; step < kSteps; ++step) {
    for (int piece = 0; piece < pieces; ++piece) {
      std::optional<NoSync> hold;
      if (piece + 1 < pieces) hold.emplace(parallel->no_sync());
      const int first = step * test.batch + (rank * pieces + piece) * share;
      const at::Tensor images =
          data.images.narrow(0, first, share).to(device).unsqueeze(1) / 127.5 - 1;
      const at::Tensor labels = data.labels.narrow(0, first, share).to(device);
      const at::Tensor loss =
          at::cross_entropy_loss(parallel ? (*parallel)(images) : net->forward(images), labels) /
          pieces;
      loss.backward();
      losses[step] += loss.item<double>();
    }
    if (distributed) {
      distributed->step();
    } else {
      adam->step();
    }
    if (!test.never_clear) adam->zero_grad();
  }
  return losses;
}

class Parity : public testing::TestWithParam<Case> {};

TEST_P(Parity, TheMeanLossIsThatOfOneProcess) {
  const Case& test = GetParam();
  const auto count_devices = [&] {
    return at::accelerator::getAccelerator() == test.device ? at::accelerator::deviceCount() : 0;
  };
  if (test.device != at::kCPU && spawn(count_devices, {}, 1)[0] < test.ranks) {
    GTEST_SKIP() << "needs " << test.ranks << " devices";
  }
  const mnist::Split data = mnist::load_split(mnist::kFashionMnist, "train");
  const auto run = [&](bool alone) {
    at::globalContext().setAllowTF32CuDNN(false);
    if (alone) return train(test, data, nullptr);
    const Job job = init({.device = test.device});
    return train(test, data, &job);
  };
  const std::vector<double> expected = spawn(run, std::tuple(true), 1)[0];
  const auto by_rank = spawn(run, std::tuple(false), test.ranks);
  for (int step = 0; step < kSteps; ++step) {
    double mean = 0;
    for (const auto& losses : by_rank) mean += losses[step] / test.ranks;
    EXPECT_NEAR(mean, expected[step], 1e-5) << "step " << step;
  }
  EXPECT_NE(by_rank[0], by_rank[1]);
}

INSTANTIATE_TEST_SUITE_P(
    Cases, Parity,
    testing::Values(Case{"two_ranks"}, Case{.name = "accumulated", .batch = 12, .micro_batches = 3},
                    Case{.name = "never_cleared", .never_clear = true},
                    Case{.name = "unused_parameters", .unused = true},
                    Case{.name = "optimizer_only", .optimizer_only = true},
                    Case{.name = "three_ranks", .ranks = 3, .batch = 12},
                    Case{.name = "four_ranks", .ranks = 4, .batch = 12},
                    Case{.name = "cuda", .device = at::kCUDA}));

TEST(DataParallel, NamesAParameterThatDiffersOrGetsNoGradient) {
  const auto errors = spawn(
      [] {
        const torch::nn::Linear odd(3, 2 + init({.device = at::kCPU}).rank());
        DataParallel model(std::make_shared<Net>(true));
        return std::vector{error_of([&] { DataParallel{odd}; }),
                           error_of([&] { model(at::ones({1, 1, 28, 28})).sum().backward(); })};
      },
      {}, 2);
  EXPECT_THAT(errors, testing::Each(ElementsAre(
                          HasSubstr("where rank 1 has parameter 'weight' (float [3, 3]"),
                          HasSubstr("no gradient reached parameter 'unused.weight'"))));
}

TEST(DataParallel, KeepsASparseGradientSparse) {
  const auto gradients = spawn(
      [] {
        const int rank = init({.device = at::kCPU}).rank();
        DataParallel table(torch::nn::Embedding(torch::nn::EmbeddingOptions(3, 1).sparse(true)));
        table(at::tensor({0, rank + 1})).sum().backward();
        return table->weight.grad().is_sparse() ? table->weight.grad() : at::zeros({3, 1});
      },
      {}, 2);
  for (const auto& gradient : gradients)
    EXPECT_TRUE(gradient.view(-1).equal(at::tensor({1.0F, 0.5F, 0.5F})));
}

TEST(DistributedOptimizer, MinimizeClipsTheMeanGradientAndClearsIt) {
  const auto weights = spawn(
      [] {
        const int rank = init({.device = at::kCPU}).rank();
        const at::Tensor weight = at::zeros({2}).requires_grad_();
        DistributedOptimizer optimizer(torch::optim::SGD({weight}, 1.0));
        optimizer.minimize(weight[rank] * (rank == 0 ? 6 : 8), 1.0);
        return weight.grad().defined() ? at::zeros({2}) : weight;
      },
      {}, 2);
  for (const auto& weight : weights) EXPECT_TRUE(weight.allclose(at::tensor({-0.6F, -0.8F})));
}

}  // namespace
}  // namespace convoy
