// The C++ front of job.steps, and DataParallel around it.

#include <convoy/convoy.h>
#include <torch/data/example.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>

#include "support.h"

namespace convoy::stepping {
namespace {

struct Weighted {
  at::Tensor target;  // Before `data`, and to be carried by its place.
  at::Tensor data;
  at::Tensor weight;
  at::Tensor unset;
};

struct Labelled {
  at::Tensor data;
  std::int64_t label = 0;
};

static_assert(detail::OnlyTensors<at::Tensor> && detail::OnlyTensors<torch::data::Example<>> &&
              detail::OnlyTensors<torch::data::TensorExample> && detail::OnlyTensors<Weighted>);
static_assert(!detail::OnlyTensors<Labelled>);

template <typename Make>
struct FourSamples {
  [[nodiscard]] static std::optional<std::size_t> size() { return 4; }
  [[nodiscard]] auto get(std::int64_t index) const { return make(index); }
  Make make;
};

at::Tensor number(std::int64_t value) { return at::full({1}, value, at::kFloat); }

std::string carry_fields() {
  const Job job = init({.device = at::kCPU});
  torch::nn::Linear model(1, 1);
  job.track({{"model", model}});
  const auto weighted = [](std::int64_t i) {
    return Weighted{number(i), number(10 * i), number(100 * i), {}};
  };
  FourSamples<decltype(weighted)> structs{weighted};
  std::string seen;
  for (const int workers : {0, 1}) {
    for (auto& step : job.steps(structs, {.batch = 4, .shards = 1, .loader_workers = workers})) {
      for (const Weighted& shard : step) {
        seen += c10::str(shard.target.sum().item<int>(), ' ', shard.data.sum().item<int>(), ' ',
                         shard.weight.sum().item<int>(), ' ', shard.unset.defined(), ';');
      }
      step.commit();
    }
  }

  const auto labelled = [](std::int64_t i) { return Labelled{number(0), i}; };
  FourSamples<decltype(labelled)> mixed{labelled};
  const auto add_labels = [](const std::vector<Labelled>& samples) {
    std::int64_t sum = 0;
    for (const Labelled& sample : samples) sum += sample.label;
    return torch::data::Example<>(samples[0].data, number(sum));
  };
  for (auto& step : job.steps(mixed, {.batch = 4, .shards = 1}, add_labels)) {
    for (const auto& [x, y] : step) seen += c10::str(y.item<int>());
    step.commit();
  }
  return seen;
}

TEST(Steps, CarryEveryFieldOfASample) {
  EXPECT_THAT(spawn(carry_fields, {}, 1), ElementsAre("6 60 600 0;6 60 600 0;6"));
}

std::string add_a_group_and_train_on() {
  const Job job = init({.device = at::kCPU});
  torch::nn::Linear model(1, 1);
  const at::Tensor extra = at::zeros({1}).requires_grad_();
  torch::optim::SGD optimizer(model->parameters(), 1);
  job.track({{"model", model}, {"optimizer", optimizer}, {"extra", extra}});
  FourSamples<decltype(&number)> data{&number};
  for (auto& step : job.steps(data, {.batch = 2, .shards = 2, .shuffle = false})) {
    if (step.index() == 1) optimizer.add_param_group(torch::optim::OptimizerParamGroup({extra}));
    for (const at::Tensor& x : step) step.backward((model(x) + extra * x).mean());
    step.commit(optimizer);
  }

  DataParallel norm(torch::nn::BatchNorm1d(torch::nn::BatchNormOptions(1).momentum(1)));
  (norm(at::arange(2.0).view({2, 1}) + job.rank()).sum() * job.rank()).backward();
  return c10::str(extra.item<float>(), ' ', norm->bias.grad().item<float>(), ' ',
                  norm->running_mean.item<float>());
}

TEST(Steps, SumAnAddedGroupAndLeaveDataParallelWorking) {
  EXPECT_THAT(spawn(add_a_group_and_train_on, {}, 2), testing::Each("-2.5 1 0.5"));
}

}  // namespace
}  // namespace convoy::stepping
