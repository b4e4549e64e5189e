// Trains a small CNN on Fashion-MNIST, or on MNIST given --data DIR.
//
//   convoy run --nproc-per-node 2 --chaos build/dev/bin/mnist
//   convoy run --nproc-per-node 2 build/dev/bin/mnist --strategy examples/mnist/strategies/amp.toml

#include <ATen/CPUGeneratorImpl.h>
#include <convoy/convoy.h>
#include <torch/data/example.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/pooling.h>
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <span>

#include "idx.h"

namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;
using Net = nn::Sequential;

const auto kStart = std::chrono::steady_clock::now();

Net make_net() {
  return Net(nn::Conv2d(1, 16, 5), nn::MaxPool2d(2), nn::BatchNorm2d(16), nn::ReLU(),
             nn::Conv2d(16, 32, 5), nn::MaxPool2d(2), nn::ReLU(), nn::Flatten(),
             nn::Linear(512, 128), nn::ReLU(), nn::Dropout(0.1), nn::Linear(128, 10));
}

at::Tensor as_input(const at::Tensor& images, at::Device device) {
  return images.to(device).unsqueeze(1) / 127.5 - 1;
}

struct Arguments {
  std::string data = mnist::kFashionMnist;
  int epochs = 2;
  int batch = 128;  ///< Images a step, over all ranks.
  int shards = 4;   ///< The most workers that can share it.
  int steps = INT32_MAX;
  std::string strategy;
};

int positive(const std::string& flag, std::string_view text) {
  int value = 0;
  if (std::from_chars(text.begin(), text.end(), value).ptr != text.end() || value < 1) {
    throw std::runtime_error(flag + " must be a whole number above 0");
  }
  return value;
}

Arguments parse(std::span<char*> words) {
  Arguments arguments;
  for (std::size_t i = 1; i < words.size(); i += 2) {
    const std::string flag = i + 1 < words.size() ? words[i] : "";
    if (flag == "--data") {
      arguments.data = words[i + 1];
    } else if (flag == "--strategy") {
      arguments.strategy = words[i + 1];
    } else if (flag == "--epochs") {
      arguments.epochs = positive(flag, words[i + 1]);
    } else if (flag == "--batch") {
      arguments.batch = positive(flag, words[i + 1]);
    } else if (flag == "--shards") {
      arguments.shards = positive(flag, words[i + 1]);
    } else if (flag == "--steps") {
      arguments.steps = positive(flag, words[i + 1]);
    } else {
      throw std::runtime_error(
          "usage: mnist [--data DIR] [--epochs N] [--batch N] [--shards N] [--steps N] [--strategy "
          "FILE]");
    }
  }
  return arguments;
}

void show_progress(const convoy::Job& job, int done, int total, double loss) {
  if (job.rank() != 0 || (done % 20 != 0 && done != total)) return;
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - kStart;
  const std::string bar = std::string(std::size_t{30} * done / total, '#').append(30, '.');
  std::printf("\r[%.30s] step %d/%d  loss %.6f  %.0f s%s", bar.c_str(), done, total, loss,
              elapsed.count(), done == total ? "\n" : "");
  std::fflush(stdout);
}

struct Images {
  mnist::Split split;

  [[nodiscard]] std::size_t size() const { return split.labels.size(0); }
  [[nodiscard]] torch::data::Example<> get(std::int64_t index) const {
    return {split.images[index], split.labels[index]};
  }
};

double accuracy(Net& net, at::Device device, const mnist::Split& test) {
  const torch::NoGradGuard no_grad;
  net->eval();
  std::vector<at::Tensor> guesses;
  for (const at::Tensor& some : test.images.split(500))
    guesses.push_back(net->forward(as_input(some, device)).argmax(1).cpu());
  return at::cat(guesses).eq(test.labels).to(at::kDouble).mean().item<double>();
}

std::size_t digest(const Net& net) {
  std::string bytes;
  for (const at::Tensor& parameter : net->parameters())
    bytes.append(static_cast<const char*>(parameter.cpu().data_ptr()), parameter.nbytes());
  return std::hash<std::string>()(bytes);
}

/// Workers may come and go, and the weights are the same on any number of them.
void train_in_steps(const convoy::Job& job, Net& net, const Images& data, int total,
                    const Arguments& arguments) {
  constexpr double kRate = 3e-3;
  optim::Adam optimizer(net->parameters(), kRate);
  job.track({{"model", net}, {"optimizer", optimizer}});
  for (auto& step : job.steps(
           data,
           {.batch = arguments.batch, .shards = arguments.shards, .epochs = arguments.epochs})) {
    const auto index = static_cast<int>(step.index());
    if (index == total) break;
    for (auto& [x, y] : step)
      step.backward(
          at::cross_entropy_loss(net->forward(as_input(x, job.device())), y.to(job.device())));
    optimizer.param_groups()[0].options().set_lr(kRate * (total - index) / total);
    if (step.commit(optimizer)) show_progress(job, index + 1, total, step.loss());
  }
}

std::shared_ptr<optim::Optimizer> optimizer_for(const convoy::Strategy& strategy, const Net& net) {
  if (!(strategy.lars || strategy.dgc || strategy.localsgd || strategy.adaptive_localsgd))
    return std::make_shared<optim::Adam>(net->parameters(), strategy.lamb ? 2e-2 : 3e-3);
  const double rate = strategy.lars ? 5e-3 / strategy.lars_configs.lars_coeff : 0.05;
  return std::make_shared<optim::SGD>(net->parameters(), optim::SGDOptions(rate).momentum(0.9));
}

/// The usual loop, which takes every strategy. After a failure it resumes from a checkpoint.
void train_by_strategy(const convoy::Job& job, Net& net, const Images& data, int total,
                       const Arguments& arguments) {
  const auto strategy = convoy::Strategy::from_file(arguments.strategy);
  convoy::DataParallel model(net);
  convoy::DistributedOptimizer optimizer(optimizer_for(strategy, net), strategy, model);
  const double rate = optimizer.optimizer().defaults().get_lr();
  int done = 0;
  job.track({{"model", model}, {"optimizer", optimizer}, {"done", &done}});
  for (const std::int64_t epoch : job.epochs(arguments.epochs)) {
    const at::Generator generator = at::detail::createCPUGenerator(epoch);
    std::vector batches =
        at::randperm(std::ssize(data), generator, at::kLong).split(arguments.batch);
    batches.resize(
        std::clamp<std::int64_t>(total - epoch * std::ssize(batches), 0, std::ssize(batches)));
    for (const at::Tensor& chosen : job.batches(batches)) {
      const at::Tensor own = chosen.slice(0, job.rank(), std::nullopt, job.world_size());
      at::Tensor loss;
      {
        const auto autocast = optimizer.autocast();
        loss = at::cross_entropy_loss(
            model(as_input(data.split.images.index_select(0, own), job.device())),
            data.split.labels.index_select(0, own).to(job.device()));
      }
      optimizer.optimizer().param_groups()[0].options().set_lr(rate * (total - done) / total);
      optimizer.minimize(loss);
      show_progress(job, ++done, total, loss.item<double>());
    }
  }
}

void train(const Arguments& arguments) {
  const Images data{mnist::load_split(arguments.data, "train")};
  const mnist::Split test = mnist::load_split(arguments.data, "t10k");
  const std::int64_t per_epoch =
      (data.split.labels.size(0) + arguments.batch - 1) / arguments.batch;
  const auto total =
      static_cast<int>(std::min<std::int64_t>(arguments.epochs * per_epoch, arguments.steps));

  const convoy::Job job = convoy::init();
  torch::manual_seed(0);
  Net net = make_net();
  net->to(job.device());
  (arguments.strategy.empty() ? train_in_steps : train_by_strategy)(job, net, data, total,
                                                                    arguments);
  if (job.rank() == 0) {
    std::printf("test accuracy %.2f%%; digest of the weights %016zx\n",
                100 * accuracy(net, job.device(), test), digest(net));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  train(parse({argv, static_cast<std::size_t>(argc)}));
} catch (const std::exception& error) {
  std::fprintf(stderr, "mnist: %s\n", error.what());
  return 1;
}
