// What the C++ front adds to the strategies: recompute, batch norm, autocast, and their state. The
// units' formulas are the same code in both languages, and are tested from Python.

#include <convoy/convoy.h>
#include <torch/data/example.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "support.h"

namespace convoy::strategies {
namespace {

namespace nn = torch::nn;

Job join() { return init({.device = at::kCPU}); }

struct Block : nn::Module {
  std::tuple<at::Tensor, std::int64_t> forward(const at::Tensor& x,
                                               const std::optional<at::Tensor>& gate, double rate) {
    ++runs;
    const at::Tensor y = at::dropout(norm(linear(x)), rate, is_training());
    return {gate ? y * *gate : y, y.size(0)};
  }

  nn::Linear linear = register_module("linear", nn::Linear(33, 33));
  nn::BatchNorm1d norm = register_module("norm", nn::BatchNorm1d(33));
  int runs = 0;
};

struct Model : nn::Module {
  explicit Model(double rate) : dropout(rate) {}

  at::Tensor forward(const at::Tensor& input) {
    const at::Tensor x = body->forward(input);
    const auto [y, rows] = recomputable(block, x.tanh(), std::optional(x.sigmoid()), dropout);
    return head(y.view({rows, -1}));
  }

  double dropout;
  nn::Sequential body = register_module(
      "body", nn::Sequential(nn::Linear(12, 64), nn::BatchNorm1d(64), nn::ReLU(true),
                             nn::Dropout(dropout), nn::Linear(64, 33)));
  std::shared_ptr<Block> block = register_module("block", std::make_shared<Block>());
  nn::Linear head = register_module("head", nn::Linear(33, 3));
};

std::shared_ptr<Model> new_model(double dropout = 0.25) {
  torch::manual_seed(0);
  return std::make_shared<Model>(dropout);
}

const std::vector<std::pair<std::string, bool Strategy::*>> kSwitches{
    {"amp", &Strategy::amp},
    {"recompute", &Strategy::recompute},
    {"gradient_merge", &Strategy::gradient_merge},
    {"sharding", &Strategy::sharding},
    {"localsgd", &Strategy::localsgd},
    {"adaptive_localsgd", &Strategy::adaptive_localsgd},
    {"fp16_allreduce", &Strategy::fp16_allreduce},
    {"dgc", &Strategy::dgc},
    {"lars", &Strategy::lars},
    {"lamb", &Strategy::lamb},
    {"sync_batch_norm", &Strategy::sync_batch_norm}};

Strategy with(const std::vector<bool Strategy::*>& switches) {
  Strategy strategy;
  for (const auto is_on : switches) strategy.*is_on = true;
  if (strategy.amp)
    strategy.amp_configs = {
        .dtype = "float16", .init_loss_scaling = 1 << 17, .incr_every_n_steps = 2};
  if (strategy.recompute) strategy.recompute_configs.checkpoints = {"body.1", "body.4", "block"};
  if (strategy.gradient_merge) strategy.gradient_merge_configs.k_steps = 2;
  if (strategy.localsgd) strategy.localsgd_configs.k_steps = 3;
  if (strategy.adaptive_localsgd) strategy.adaptive_localsgd_configs.init_k_steps = 3;
  if (strategy.dgc) strategy.dgc_configs.sparsity = {0.9};
  return strategy;
}

std::shared_ptr<torch::optim::Optimizer> inner_for(const Strategy& s, const Model& model) {
  if (!(s.localsgd || s.adaptive_localsgd || s.dgc || s.lars || s.sync_batch_norm) || s.lamb)
    return std::make_shared<torch::optim::Adam>(model.parameters(), 0.01);
  return std::make_shared<torch::optim::SGD>(model.parameters(),
                                             torch::optim::SGDOptions(0.05).momentum(0.9));
}

torch::data::Example<> batch_of(int step, int rank) {
  const at::Tensor x = (at::arange(96.0).view({8, 12}).square() + 10 * step + rank).sin();
  return {x, (at::arange(8) * (step + rank)).remainder(3)};
}

at::Tensor flat(const Model& model, bool with_buffers = true) {
  std::vector<at::Tensor> parts = model.parameters();
  if (with_buffers) std::ranges::copy(model.buffers(), std::back_inserter(parts));
  for (at::Tensor& part : parts) part = part.detach().reshape(-1).to(at::kFloat);
  return at::cat(parts);
}

struct Trainer {
  explicit Trainer(const Strategy& strategy, double dropout = 0.25)
      : model(new_model(dropout)),
        optimizer(inner_for(strategy, *model.module()), strategy, model) {}

  at::Tensor train(int first, int end) {
    for (int step = first; step < end; ++step) {
      torch::manual_seed(10 * step + join().rank());
      const auto [x, y] = batch_of(step, join().rank());
      at::Tensor loss;
      {
        const Autocast autocast = optimizer.autocast();
        loss = at::cross_entropy_loss(model(x), y);
      }
      optimizer.minimize(loss, 1.0);
    }
    return flat(*model.module());
  }

  DataParallel<Model> model;
  DistributedOptimizer optimizer;
};

class Strategies : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::string folder_ = testing::TempDir() + "convoy-strategies-" + std::to_string(::getpid());
};

TEST_F(Strategies, RecomputeAndShardingHaveTheBitsOfPlainTraining) {
  const auto work = [] {
    std::string report;
    for (const auto other :
         {&Strategy::fp16_allreduce, &Strategy::amp, &Strategy::sync_batch_norm}) {
      const at::Tensor plain = Trainer(with({other})).train(0, 8);
      for (const auto tested : {&Strategy::recompute, &Strategy::sharding}) {
        Trainer trainer(with({other, tested}));
        report += trainer.train(0, 8).equal(plain) ? "same " : "other ";
        report += std::to_string(trainer.model->block->runs) + ';';
      }
    }
    return report;
  };
  EXPECT_THAT(spawn(work, {}, 2), testing::Each("same 16;same 8;same 16;same 8;same 16;same 8;"));
}

TEST_F(Strategies, SyncBatchNormAndGradientMergeAreOneLargeBatch) {
  const auto work = [] {
    Trainer trainer(with({&Strategy::sync_batch_norm, &Strategy::gradient_merge}), 0);
    join().track({{"model", trainer.model}, {"optimizer", trainer.optimizer}});
    for (const std::int64_t epoch : join().epochs(3)) trainer.train(epoch, epoch + 1);

    const auto model = new_model(0);
    const auto sgd = inner_for(trainer.optimizer.strategy(), *model);
    for (const std::vector<int>& steps : {std::vector{0, 1}, std::vector{2}}) {
      sgd->zero_grad();
      for (const int step : steps) {
        const auto [x, y] = batch_of(step, 0);
        const auto [other_x, other_y] = batch_of(step, 1);
        (at::cross_entropy_loss(model->forward(at::cat({x, other_x})), at::cat({y, other_y})) /
         std::ssize(steps))
            .backward();
      }
      at::Tensor squares = at::zeros({});
      for (const at::Tensor& p : model->parameters()) squares += p.grad().square().sum();
      for (const at::Tensor& p : model->parameters()) p.grad().div_(squares.sqrt().clamp_min(1));
      sgd->step();
    }
    return (flat(*model) - flat(*trainer.model.module())).abs().max().item<double>();
  };
  EXPECT_THAT(spawn(work, {}, 2), testing::Each(testing::Lt(1e-5)));
}

TEST_F(Strategies, AmpCastsOnlyInsideItsGuardAndSkipsAnOverflowOnAllRanks) {
  const auto work = [] {
    Trainer trainer(
        {.amp = true, .amp_configs = {.decr_every_n_nan_or_inf = 1, .decr_ratio = 0.5}});
    const at::Tensor x = batch_of(0, 0).data;
    const at::Tensor before = flat(*trainer.model.module(), false);
    at::Tensor scores;
    {
      const Autocast autocast = trainer.optimizer.autocast();
      scores = trainer.model(x);
    }
    const bool has_updated =
        trainer.optimizer.minimize(scores.sum() * (join().rank() == 1 ? INFINITY : 1));
    return c10::str(scores.scalar_type(), ' ', trainer.model(x).scalar_type(), ' ', has_updated,
                    ' ', before.equal(flat(*trainer.model.module(), false)), ' ',
                    trainer.optimizer.loss_scale());
  };
  EXPECT_THAT(spawn(work, {}, 2), testing::Each("BFloat16 Float 0 1 16384"));
}

TEST(Recompute, FindsTensorsInNestedContainers) {
  using Nested = std::map<std::string, std::vector<std::tuple<at::Tensor, int>>>;
  static_assert(detail::is_transparent<Nested>() && !detail::is_transparent<std::vector<Block>>());
  Nested nested{{"a", {{at::ones({1}), 1}, {at::ones({2}), 2}}}};
  EXPECT_EQ(detail::take_tensors(nested).size(), 2);
}

TEST_F(Strategies, EveryAllowedPairResumesBitForBit) {
  const auto work = [this] {
    int resumed = 0;
    for (auto a = kSwitches.begin(); a != kSwitches.end(); ++a) {
      for (auto b = a + 1; b != kSwitches.end(); ++b) {
        const Strategy strategy = with({a->second, b->second});
        if (error_of([&] { Trainer{strategy}; }).find("cannot be combined") != std::string::npos)
          continue;
        Checkpointer checkpointer(folder_ + '/' + a->first + '+' + b->first);
        Trainer first(strategy);
        Trainer second(strategy);
        first.train(0, 5);
        checkpointer.save(5, {{"adam", first.optimizer}, {"model", first.model}});
        checkpointer.load({{"adam", second.optimizer}, {"model", second.model}});
        resumed += first.train(5, 10).equal(second.train(5, 10)) ? 1 : 0;
      }
    }
    return resumed;
  };
  EXPECT_THAT(spawn(work, {}, 2), testing::Each(40));
}

TEST_F(Strategies, ShardedStateLoadsAtAnotherSize) {
  const auto work = [](const std::string& folder, bool is_sharded) {
    Trainer trainer({.sharding = is_sharded});
    Checkpointer checkpointer(folder);
    const State state{{"model", trainer.model}, {"optimizer", trainer.optimizer}};
    const std::int64_t step = checkpointer.load(state).value_or(0);
    torch::manual_seed(step);
    at::Tensor loss = at::zeros({});
    for (const at::Tensor& p : trainer.model->parameters())
      loss = loss + (p * at::randint_like(p.detach(), 9)).sum();
    trainer.optimizer.minimize(loss);
    checkpointer.save(step + 1, state);
    checkpointer.close();
    return flat(*trainer.model.module());
  };
  for (const int ranks : {2, 3, 1, 4}) {
    const at::Tensor sharded = spawn(work, std::tuple(folder_ + "/a", true), ranks).back();
    EXPECT_TRUE(sharded.equal(spawn(work, std::tuple(folder_ + "/b", false), 1)[0])) << ranks;
  }
}

TEST_F(Strategies, TheOptimizerInsideIsNotSavedWithoutItsStrategy) {
  const auto work = [this] {
    Checkpointer checkpointer(folder_);
    const auto model = new_model();
    const auto sgd = inner_for(with({&Strategy::dgc}), *model);
    const auto save_under = [&](const Strategy& strategy) {
      const DistributedOptimizer optimizer(sgd, strategy);
      return error_of([&] { checkpointer.save(0, {{"sgd", *sgd}}); });
    };
    return std::vector{save_under(with({&Strategy::dgc})), save_under({})};
  };
  EXPECT_THAT(spawn(work, {}, 1)[0], ElementsAre(HasSubstr("Give the DistributedOptimizer instead"),
                                                 HasSubstr("nothing was thrown")));
}

struct Samples {
  [[nodiscard]] static std::size_t size() { return 48; }
  [[nodiscard]] static torch::data::Example<> get(std::int64_t index) {
    const auto [x, y] = batch_of(index / 8, 0);
    return {x[index % 8], y[index % 8]};
  }
};

TEST_F(Strategies, StepsKeepsTheSameBitsOrRefuses) {
  const auto work = [](bool Strategy::* rule) {
    const Strategy strategy = with({&Strategy::amp, &Strategy::recompute, rule});
    const auto model = new_model();
    DistributedOptimizer optimizer(inner_for(strategy, *model), strategy, model);
    const Job job = join();
    job.track({{"model", model}, {"optimizer", optimizer}});
    Samples samples;
    for (auto& step : job.steps(samples, {.batch = 24, .shards = 3, .epochs = 5})) {
      for (auto& [x, y] : step) {
        at::Tensor loss;
        {
          const Autocast autocast = optimizer.autocast();
          loss = at::cross_entropy_loss(model->forward(x), y);
        }
        step.backward(loss);
      }
      step.commit(optimizer);
    }
    return at::stack({flat(*model), flat(*new_model())});
  };
  for (const auto rule : {&Strategy::lars, &Strategy::lamb}) {
    const at::Tensor alone = spawn(work, std::tuple(rule), 1)[0];
    EXPECT_FALSE(alone[0].narrow(0, 0, 100).equal(alone[1].narrow(0, 0, 100)));
    EXPECT_TRUE(spawn(work, std::tuple(rule), 3)[2].equal(alone));
  }
  EXPECT_THAT(error_of([&] { spawn(work, std::tuple(&Strategy::sharding), 1); }),
              HasSubstr("job.steps cannot keep the same bits with sharding"));
}

TEST_F(Strategies, MisuseIsAnInvalidArgumentThatNamesTheFields) {
  std::ofstream(folder_)
      << "\xEF\xBB\xBFuse_amp = true\r\ndgc = true\r\namp_loss_scaling = 1e4\r\n";
  const auto work = [this] {
    const auto refusal = [](const std::function<void()>& action) -> std::string {
      try {
        action();
      } catch (const Error& error) {
        if (error.kind() == ErrorKind::kInvalidArgument) return error.what();
      }
      return "";
    };
    const auto recompute = [](const std::vector<std::string>& names) {
      return Strategy{.recompute = true, .recompute_configs = {names}};
    };
    return std::vector{
        refusal([&] { Trainer{Strategy::from_file(folder_)}; }),
        refusal([&] { Trainer{recompute({})}; }),
        refusal([&] { Trainer{recompute({"blok"})}; }),
        refusal([&] { Trainer{recompute({"head"})}.train(0, 1); }),
        refusal([&] { Trainer{{.lars_configs = {.lars_coeff = NAN}}}; }),
        refusal([&] { DistributedOptimizer(Trainer({.amp = true}).optimizer, {.amp = true}); }),
        refusal([&] { Trainer({}).optimizer.minimize({}); }),
        refusal([&] {
          Trainer trainer(recompute({"block"}));
          trainer.model->block->linear->bias = trainer.model->head->weight[0];
          trainer.train(0, 1);
        })};
  };
  EXPECT_THAT(
      spawn(work, {}, 1)[0],
      ElementsAre(HasSubstr("amp (use_amp) and dgc cannot be combined"),
                  HasSubstr("needs the names of submodules"), HasSubstr("Did you mean 'block'?"),
                  HasSubstr("'head', which the forward pass has not run through"),
                  HasSubstr("lars_configs.lars_coeff must be above 0, not nan"),
                  HasSubstr("already a DistributedOptimizer, with amp"),
                  HasSubstr("the loss must be"),
                  HasSubstr("neither its argument nor its parameter")));
}

}  // namespace
}  // namespace convoy::strategies
