// What a C++ checkpoint holds beside the values of tensors.

#include <convoy/convoy.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>

#include <unistd.h>

#include <filesystem>

#include "support.h"

namespace convoy::resuming {
namespace {

class Resuming : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::string folder_ = testing::TempDir() + "convoy-state-" + std::to_string(::getpid());
};

/// Trains the last layer at first, and from epoch 1 on the first layer too, at a rate of its own.
at::Tensor unfreeze_gradually(const std::string& folder, std::int64_t epochs) {
  const Job job = init({.device = at::kCPU, .checkpoint_dir = folder});
  torch::manual_seed(0);
  const torch::nn::Linear first(2, 2);
  const torch::nn::Linear last(2, 1);
  torch::nn::Sequential model(first, last);
  for (const at::Tensor& parameter : first->parameters()) parameter.set_requires_grad(false);
  torch::optim::Adam optimizer(last->parameters(), 0.1);
  job.track({{"model", model}, {"optimizer", optimizer}});
  for (const std::int64_t epoch : job.epochs(epochs)) {
    if (epoch == 1) {
      for (const at::Tensor& parameter : first->parameters()) parameter.set_requires_grad(true);
      optimizer.add_param_group(
          {first->parameters(), std::make_unique<torch::optim::AdamOptions>(0.5)});
    }
    optimizer.zero_grad();
    model->forward(at::full({2}, epoch, at::kFloat)).square().sum().backward();
    optimizer.step();
  }
  return at::cat({first->weight.flatten(), last->weight.flatten()}).detach();
}

TEST_F(Resuming, GivesBackTheGroupsAndTheUnfrozenParametersOfTheSave) {
  const auto run = [&](const char* name, std::int64_t epochs) {
    return spawn(unfreeze_gradually, std::tuple(folder_ + name, epochs), 1)[0];
  };
  const at::Tensor unbroken = run("/unbroken", 4);
  EXPECT_FALSE(run("/resumed", 2).equal(unbroken));
  EXPECT_TRUE(run("/resumed", 4).equal(unbroken));
}

std::string reload_a_value(const std::string& folder) {
  init({.device = at::kCPU});
  c10::IValue saved = at::arange(6).view({2, 3}).t();
  c10::IValue loaded;
  Checkpointer checkpointer(folder);
  checkpointer.save(1, {{"value", &saved}});
  checkpointer.load({{"value", &loaded}});
  return c10::str(loaded.toTensor().strides(), loaded.toTensor().equal(saved.toTensor()));
}

TEST_F(Resuming, GivesANewTensorTheStridesOfTheSave) {
  EXPECT_THAT(spawn(reload_a_value, std::tuple(folder_), 1), ElementsAre("[1, 3]1"));
}

}  // namespace
}  // namespace convoy::resuming
