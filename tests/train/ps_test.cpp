#include <convoy/convoy.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include <filesystem>
#include <iomanip>

#include "support.h"

namespace convoy {
namespace {

constexpr double kServerRate = 0.1;

/// Epochs up to `until`, in a process that has a server of its own. Returns how far its tables are
/// from those of torch's modules after all those epochs, and the first epoch that it has run.
std::string train_on_own_server(const std::string& directory, int until) {
  const Job job = init({.device = at::kCPU, .checkpoint_dir = directory});
  at::manual_seed(0);
  ps::EmbeddingBag bags("bags", 4, ps::TableOptions{.lr = kServerRate, .init_range = 1}, "sum");
  ps::Dense<torch::nn::LinearImpl> head("head", torch::nn::Linear(4, 1), {.lr = kServerRate});
  ps::Embedding rows("bags", 4, ps::TableOptions{.lr = kServerRate, .init_range = 1});
  rows->eval();

  torch::nn::Embedding own_rows(10, 4);
  own_rows->weight.set_data(rows(at::arange(10)));
  const auto own_head = std::dynamic_pointer_cast<torch::nn::LinearImpl>(head->clone());
  torch::optim::SGD optimizer({own_rows->weight, own_head->weight, own_head->bias}, kServerRate);
  const auto keys_of = [](std::int64_t epoch) {
    return at::arange(6).mul(epoch).remainder(10).view({2, 3});
  };
  for (int epoch = 0; epoch < until; ++epoch) {
    optimizer.zero_grad();
    own_head->forward(own_rows(keys_of(epoch)).sum(1)).sin().mean().backward();
    optimizer.step();
  }

  std::int64_t first = -1;
  for (const std::int64_t epoch : job.epochs(until)) {
    first = job.active_range()->first_epoch;
    const at::Tensor loss = head(bags(keys_of(epoch))).sin().mean();
    bags->prefetch(keys_of(epoch + 1));
    loss.backward();
  }
  const at::NoGradGuard no_grad;
  const at::Tensor gap = head(rows(at::arange(10))) - own_head->forward(own_rows->weight);
  return std::to_string(first) + (gap.abs().max().item<float>() < 1e-5 ? " equal" : " apart");
}

TEST(ParameterServer, ModulesTrainLikeTorchsAndResumeWithTheirTables) {
  const std::string directory = testing::TempDir() + "convoy-ps-" + std::to_string(::getpid());
  EXPECT_THAT(spawn(train_on_own_server, std::tuple(directory, 3), 1), ElementsAre("0 equal"));
  EXPECT_THAT(spawn(train_on_own_server, std::tuple(directory, 6), 1), ElementsAre("3 equal"));
  std::filesystem::remove_all(directory);
}

struct RowsAndBias : torch::nn::Module {
  ps::EmbeddingBag bags = register_module(
      "bags",
      ps::EmbeddingBag("rows", 1, ps::TableOptions{.lr = 1, .init_range = 0, .padding_idx = 0},
                       "mean", true));
  at::Tensor bias = register_parameter("bias", at::zeros({1}));
};

/// Returns a row and a parameter that get equal gradients, after one update for two passes.
std::string accumulate_and_clip() {
  init({.device = at::kCPU});
  const auto model = std::make_shared<RowsAndBias>();
  DistributedOptimizer optimizer(std::make_shared<torch::optim::SGD>(model->parameters(), 1), {},
                                 model);
  optimizer.optimizer().param_groups()[0].options().set_lr(0.5);
  for (int pass = 0; pass < 2; ++pass)
    (model->bags(at::tensor({0, 7}), at::tensor({0, 2})) + model->bias).sum().backward();
  const float norm = optimizer.clip_gradients(std::sqrt(2)).item<float>();
  optimizer.step();
  std::array<float, 1> row{};
  ps::client().pull("rows", std::array<std::int64_t, 1>{7}, row);
  std::ostringstream text;
  text << std::setprecision(4) << norm << ' ' << row[0] << ' ' << model->bias.item<float>();
  return text.str();
}

TEST(ParameterServer, TablesFollowTheOptimizerOfTheirModel) {
  EXPECT_THAT(spawn(accumulate_and_clip, std::tuple(), 1), ElementsAre("2.828 -0.5 -0.5"));
}

/// Returns the running mean of a batch norm that is in no tracked module.
double count_in_a_buffer(const std::string& directory, int until) {
  const Job job = init({.device = at::kCPU, .checkpoint_dir = directory});
  ps::Dense<torch::nn::BatchNorm1dImpl> norm(
      "norm", torch::nn::BatchNorm1d(torch::nn::BatchNormOptions(1).momentum(0.5)));
  for (const std::int64_t epoch : job.epochs(until))
    norm(at::full({2, 1}, 4 * (epoch + 1), at::kFloat)).sum().backward();
  return norm->running_mean.item<double>();
}

TEST(ParameterServer, ADenseModuleResumesWithItsBuffers) {
  const std::string directory = testing::TempDir() + "convoy-norm-" + std::to_string(::getpid());
  EXPECT_THAT(spawn(count_in_a_buffer, std::tuple(directory, 1), 1), ElementsAre(2));
  EXPECT_THAT(spawn(count_in_a_buffer, std::tuple(directory, 2), 1), ElementsAre(5));
  std::filesystem::remove_all(directory);
}

}  // namespace
}  // namespace convoy
