// Trains a small CNN on Fashion-MNIST, or on MNIST given --data DIR.
//
//   convoy run --nproc-per-node 2 build/dev/bin/mnist

#include <convoy/convoy.h>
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
    return scores(hidden(x.flatten(1)).relu());
  }
};

struct Arguments {
  std::string data = mnist::kFashionMnist;
  int epochs = 2;
  int batch = 128;  ///< Images a step, over all ranks.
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
    } else if (flag == "--steps") {
      arguments.steps = positive(flag, words[i + 1]);
    } else {
      throw std::runtime_error("usage: mnist [--data DIR] [--epochs N] [--batch N] [--steps N]");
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

at::Tensor share_of(const convoy::Job& job, const at::Tensor& indices) {
  return indices.slice(0, job.rank(), std::nullopt, job.world_size());
}

at::Tensor pick(const convoy::Job& job, const at::Tensor& all, const at::Tensor& indices) {
  return all.index_select(0, indices).to(job.device());
}

double accuracy(const convoy::Job& job, Net& net, const mnist::Split& test) {
  const torch::NoGradGuard no_grad;
  net.eval();
  const at::Tensor correct = at::zeros({}, at::device(job.device()).dtype(at::kLong));
  for (const auto& chosen : share_of(job, at::arange(test.labels.size(0))).split(500)) {
    const at::Tensor guesses = net.forward(pick(job, test.images, chosen)).argmax(1);
    correct.add_(guesses.eq(pick(job, test.labels, chosen)).sum());
  }
  return job.all_reduce(correct).item<double>() / static_cast<double>(test.labels.size(0));
}

void train(const Arguments& arguments) {
  const mnist::Split data = mnist::load_split(arguments.data, "train");
  const mnist::Split test = mnist::load_split(arguments.data, "t10k");
  const convoy::Job job = convoy::init();
  const std::int64_t count = data.labels.size(0);
  if (arguments.batch < job.world_size() || arguments.batch > count) {
    throw std::runtime_error("--batch must be between the number of workers and that of images");
  }
  const std::int64_t per_epoch = count / arguments.batch;
  const auto total =
      static_cast<int>(std::min<std::int64_t>(arguments.epochs * per_epoch, arguments.steps));

  constexpr double kRate = 3e-3;
  torch::manual_seed(0);
  const auto net = std::make_shared<Net>();
  net->to(job.device());
  convoy::DataParallel model(net);
  convoy::DistributedOptimizer optimizer(torch::optim::Adam(model->parameters(), kRate));

  const auto start = std::chrono::steady_clock::now();
  std::vector<at::Tensor> batches;
  for (int step = 0; step < total; ++step) {
    if (step % per_epoch == 0) batches = at::randperm(count).split(arguments.batch);
    const at::Tensor mine = share_of(job, batches[step % per_epoch]);
    // Weighted so that the mean over ranks is the batch's mean, also where shares differ.
    const at::Tensor loss =
        at::cross_entropy_loss(model(pick(job, data.images, mine)), pick(job, data.labels, mine),
                               {}, at::Reduction::Sum) *
        job.world_size() / arguments.batch;
    optimizer.optimizer().param_groups()[0].options().set_lr(kRate * (total - step) / total);
    optimizer.minimize(loss);
    if ((step + 1) % 20 == 0 || step + 1 == total) {
      const auto mean = job.all_reduce(loss.detach(), c10d::ReduceOp::AVG).item<double>();
      if (job.rank() == 0) {
        show_progress(step + 1, total, mean, std::chrono::steady_clock::now() - start);
      }
    }
  }
  const double score = accuracy(job, *net, test);
  if (job.rank() == 0) {
    std::printf("test accuracy %.2f%% on %d workers\n", 100 * score, job.world_size());
  }
}

}  // namespace

int main(int argc, char** argv) try {
  train(parse({argv, static_cast<std::size_t>(argc)}));
} catch (const std::exception& error) {
  std::fprintf(stderr, "mnist: %s\n", error.what());
  return 1;
}
