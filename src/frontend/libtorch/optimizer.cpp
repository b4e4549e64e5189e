// DistributedOptimizer over LibTorch's optimizers.

#include <ATen/autocast_mode.h>
#include <convoy/optimizer.h>
#include <convoy/ps.h>

#include <set>

#include "base/error.h"
#include "frontend/libtorch/model_switches.h"
#include "frontend/libtorch/optimizer_state.h"
#include "telemetry/time_accounting.h"
#include "train/compat/tensors.h"
#include "train/embedding/dense_mirror.h"
#include "train/optim/update_pipeline.h"

namespace convoy {
namespace {

std::set<std::string> tables_of(torch::nn::Module& model) {
  std::set<std::string> tables;
  const auto add = [&](torch::nn::Module& module) {
    if (const auto* embedding = dynamic_cast<ps::EmbeddingImpl*>(&module))
      tables.insert(embedding->table());
  };
  add(model);
  for (const auto& module : model.modules(false)) add(*module);
  for (const at::Tensor& parameter : model.parameters()) {
    if (const auto mark =
            train::Annotations<train::InDenseTable>::find(train::identity_of(parameter)))
      tables.insert(mark->table);
  }
  return tables;
}

}  // namespace

Autocast::Autocast(at::DeviceType device, at::ScalarType type, bool is_enabled)
    : device_(device),
      type_before_(at::autocast::get_autocast_dtype(device)),
      was_enabled_(at::autocast::is_autocast_enabled(device)) {
  at::autocast::set_autocast_dtype(device, type);
  at::autocast::set_autocast_enabled(device, is_enabled);
  at::autocast::increment_nesting();
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has shown that it works.
Autocast::~Autocast() {
  if (!device_) return;
  if (at::autocast::decrement_nesting() == 0) at::autocast::clear_cache();
  at::autocast::set_autocast_enabled(*device_, was_enabled_);
  at::autocast::set_autocast_dtype(*device_, type_before_);
}

struct DistributedOptimizer::Shared {
  [[nodiscard]] std::vector<train::UpdatePipeline::Parameter> describe() {
    std::vector<train::UpdatePipeline::Parameter> all;
    followed = identities();
    for (std::size_t group = 0; group < optimizer->param_groups().size(); ++group) {
      for (const at::Tensor& parameter : optimizer->param_groups()[group].params()) {
        const auto known = in_model.find(train::identity_of(parameter));
        all.push_back({known != in_model.end()
                           ? known->second
                           : train::NamedTensor{concat("optimizer[", all.size(), ']'), parameter},
                       group});
      }
    }
    return all;
  }

  [[nodiscard]] std::vector<const void*> identities() const {
    std::vector<const void*> all;
    for (const auto& group : optimizer->param_groups()) {
      for (const at::Tensor& parameter : group.params())
        all.push_back(train::identity_of(parameter));
    }
    return all;
  }

  /// Returns the pipeline, after passing it any parameters that were added to the wrapped
  /// optimizer.
  train::UpdatePipeline& following() {
    if (identities() != followed) pipeline->set_parameters(describe());
    return *pipeline;
  }

  std::shared_ptr<torch::optim::Optimizer> optimizer;
  std::map<const void*, train::NamedTensor> in_model;
  std::vector<const void*> followed;
  std::optional<train::UpdatePipeline> pipeline;
  train::Annotations<train::UnderAStrategy> annotations;
  std::optional<train::Recomputation> recomputation;
  std::optional<train::SharedStatistics> statistics;
};

DistributedOptimizer::DistributedOptimizer(std::shared_ptr<torch::optim::Optimizer> optimizer,
                                           const Strategy& strategy, AnyModel model)
    : shared_(std::make_shared<Shared>()) {
  if (!optimizer) fail_invalid("DistributedOptimizer needs an optimizer to wrap");
  Shared& self = *shared_;
  self.optimizer = std::move(optimizer);
  train::TrainingSetup setup{train::class_name_of(*self.optimizer)};
  if (model.module != nullptr) {
    setup.submodules = train::submodules_of(*model.module);
    for (const train::NamedTensor& named : train::replica_of(*model.module).parameters)
      self.in_model[train::identity_of(named.tensor)] = named;
  }
  self.pipeline.emplace(strategy, train::inner_of(self.optimizer), self.describe(), setup,
                        init().process_group());
  if (model.module != nullptr) self.pipeline->follow_tables(tables_of(*model.module));
  if (self.pipeline->has_stages()) self.annotations.add(&*self.optimizer, {});
  const std::set<const void*> own(self.followed.begin(), self.followed.end());
  const auto left_out = std::ranges::find_if(self.in_model, [&](const auto& entry) {
    return entry.second.tensor.requires_grad() && !own.contains(entry.first) &&
           !train::Annotations<train::InDenseTable>::find(entry.first);
  });
  if (left_out != self.in_model.end()) self.pipeline->note_left_out(left_out->second.name);
  if (strategy.sync_batch_norm) self.statistics.emplace(*model.module, self.pipeline->group());
  if (strategy.recompute) self.recomputation.emplace(*model.module, self.pipeline->checkpoints());
}

DistributedOptimizer::DistributedOptimizer(const DistributedOptimizer& optimizer,
                                           const Strategy& strategy, AnyModel /*model*/) {
  train::refuse_second_strategy(optimizer.strategy(), strategy);
}

bool DistributedOptimizer::minimize(const at::Tensor& loss, std::optional<double> clip_norm) {
  if (clip_norm && !(*clip_norm > 0)) fail_invalid("clip_norm must be above 0");
  backward(loss);
  if (clip_norm) clip_gradients(*clip_norm);
  const bool has_updated = step();
  zero_grad();
  return has_updated;
}

Autocast DistributedOptimizer::autocast() const {
  if (!strategy().amp) return {};
  return {pipeline().device().type(), pipeline().autocast_type()};
}

void DistributedOptimizer::backward(const at::Tensor& loss) {
  const at::Tensor scaled = shared_->following().before_backward(loss);
  if (shared_->recomputation) shared_->recomputation->check_was_used();
  // The guard of the forward pass may still live, but backward has its types from that pass.
  const train::NoAutocastGuard no_autocast;
  scaled.backward();
  pipeline().after_backward();
}

bool DistributedOptimizer::reduce_gradients() { return shared_->following().prepare(); }

at::Tensor DistributedOptimizer::clip_gradients(double max_norm) {
  return shared_->following().clip(max_norm);
}

bool DistributedOptimizer::step() {
  const bool has_updated = shared_->following().update();
  if (has_updated) telemetry::own_time_accounting().note_update(shared_.get());
  return has_updated;
}

void DistributedOptimizer::zero_grad(bool set_to_none) {
  pipeline().forget_batch();
  optimizer().zero_grad(set_to_none);
}

void DistributedOptimizer::flush() {
  shared_->following().flush([this] {
    step();
    zero_grad();
  });
}

const Strategy& DistributedOptimizer::strategy() const { return pipeline().strategy(); }
double DistributedOptimizer::loss_scale() const { return pipeline().loss_scale(); }
torch::optim::Optimizer& DistributedOptimizer::optimizer() const { return *shared_->optimizer; }
train::UpdatePipeline& DistributedOptimizer::pipeline() const { return *shared_->pipeline; }

}  // namespace convoy
