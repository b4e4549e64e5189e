// Trains a small CNN on Fashion-MNIST, or on MNIST given --data DIR.
//
//   convoy run --nproc-per-node 2 --chaos build/dev/bin/mnist

#include <convoy/convoy.h>
#include <torch/data/example.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/utils.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <span>

#include "idx.h"

namespace {

struct Net : torch::nn::Module {
  torch::nn::Conv2d first = register_module("first", torch::nn::Conv2d(1, 16, 5));
  torch::nn::Conv2d second = register_module("second", torch::nn::Conv2d(16, 32, 5));
  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(512, 128));
  torch::nn::Linear scores = register_module("scores", torch::nn::Linear(128, 10));

  at::Tensor forward(const at::Tensor& images) {
    at::Tensor x = images.unsqueeze(1) / 127.5 - 1;
    x = at::max_pool2d(first(x), 2).relu();
    x = at::max_pool2d(second(x), 2).relu();
    return scores(at::dropout(hidden(x.flatten(1)).relu(), 0.1, is_training()));
  }
};

struct Arguments {
  std::string data = mnist::kFashionMnist;
  int epochs = 2;
  int batch = 128;  ///< Images a step, over all ranks.
  int shards = 4;   ///< The most workers that can share it.
  int steps = INT32_MAX;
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
          "usage: mnist [--data DIR] [--epochs N] [--batch N] [--shards N] [--steps N]");
    }
  }
  return arguments;
}

void show_progress(int done, int total, double loss, std::chrono::duration<double> elapsed) {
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
  net.eval();
  std::vector<at::Tensor> guesses;
  for (const at::Tensor& some : test.images.split(500))
    guesses.push_back(net.forward(some.to(device)).argmax(1).cpu());
  return at::cat(guesses).eq(test.labels).to(at::kDouble).mean().item<double>();
}

std::size_t digest(const Net& net) {
  std::string bytes;
  for (const at::Tensor& parameter : net.parameters())
    bytes.append(static_cast<const char*>(parameter.cpu().data_ptr()), parameter.nbytes());
  return std::hash<std::string>()(bytes);
}

void train(const Arguments& arguments) {
  const Images data{mnist::load_split(arguments.data, "train")};
  const mnist::Split test = mnist::load_split(arguments.data, "t10k");
  const std::int64_t per_epoch =
      (data.split.labels.size(0) + arguments.batch - 1) / arguments.batch;
  const auto total =
      static_cast<int>(std::min<std::int64_t>(arguments.epochs * per_epoch, arguments.steps));

  constexpr double kRate = 3e-3;
  const convoy::Job job = convoy::init();
  torch::manual_seed(0);
  Net net;
  net.to(job.device());
  torch::optim::Adam optimizer(net.parameters(), kRate);
  job.track({{"model", net}, {"optimizer", optimizer}});

  const auto start = std::chrono::steady_clock::now();
  for (auto& step : job.steps(
           data,
           {.batch = arguments.batch, .shards = arguments.shards, .epochs = arguments.epochs})) {
    const auto index = static_cast<int>(step.index());
    if (index == total) break;
    for (auto& [x, y] : step)
      step.backward(at::cross_entropy_loss(net.forward(x.to(job.device())), y.to(job.device())));
    optimizer.param_groups()[0].options().set_lr(kRate * (total - index) / total);
    if (step.commit(optimizer) && job.rank() == 0 &&
        ((index + 1) % 20 == 0 || index + 1 == total)) {
      show_progress(index + 1, total, step.loss(), std::chrono::steady_clock::now() - start);
    }
  }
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
