// Activation recompute for LibTorch. A stretch of the model becomes one node of the graph, whose
// inputs are the stretch's own and its parameters. That node's backward pass runs the stretch again
// and returns all their gradients, so each parameter still gets one gradient a pass.

#include <ATen/autocast_mode.h>
#include <convoy/optimizer.h>
#include <convoy/recompute.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/nn/modules/container/moduledict.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/container/sequential.h>

#include <set>

#include "base/error.h"
#include "base/system.h"
#include "frontend/libtorch/model_switches.h"
#include "train/compat/autograd_hooks.h"
#include "train/compat/tensors.h"
#include "train/optim/buffer_replay.h"
#include "train/state/random.h"

namespace convoy::train {
namespace {

namespace autograd = torch::autograd;

/// Casts of weights that were made without a graph must not reach code that needs one.
class WithoutCastCache {
 public:
  WithoutCastCache() { at::autocast::set_autocast_cache_enabled(false); }
  WithoutCastCache(const WithoutCastCache&) = delete;
  WithoutCastCache& operator=(const WithoutCastCache&) = delete;
  ~WithoutCastCache() { at::autocast::set_autocast_cache_enabled(was_enabled_); }

 private:
  bool was_enabled_ = at::autocast::is_autocast_cache_enabled();
};

/// All that a second run needs to compute the same.
struct Stretch : torch::CustomClassHolder {
  Stretch(detail::Forward run, at::Device on, const TensorList& buffers)
      : forward(std::move(run)), device(on), replay(buffers) {}

  detail::Forward forward;
  at::Device device;
  BufferReplay replay;
  std::size_t inputs = 0;
  std::string random = get_random_state(device, {});
  bool is_autocast = at::autocast::is_autocast_enabled(device.type());
  at::ScalarType autocast_type = at::autocast::get_autocast_dtype(device.type());
};

/// While it lives, the generators and the buffers are as they were before the first run.
class SecondRun {
 public:
  explicit SecondRun(Stretch& stretch) : stretch_(stretch) {
    set_random_state(stretch.random, stretch.device, {});
    stretch.replay.begin_run();
  }
  SecondRun(const SecondRun&) = delete;
  SecondRun& operator=(const SecondRun&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): the state is one that the generators gave.
  ~SecondRun() {
    stretch_.replay.end_run();
    set_random_state(random_, stretch_.device, {});
  }

 private:
  Stretch& stretch_;
  std::string random_ = get_random_state(stretch_.device, {});
};

/// A gradient for anything but the sources would be lost.
void check_reaches_only(const TensorList& outputs, const TensorList& sources) {
  std::vector<autograd::Edge> pending;
  std::vector<autograd::Edge> known;
  std::set<const void*> seen;
  for (const at::Tensor& source : sources)
    seen.insert(known.emplace_back(gradient_edge_of(source)).function.get());
  std::ranges::transform(outputs, std::back_inserter(pending),
                         [](const at::Tensor& output) { return gradient_edge_of(output); });
  while (!pending.empty()) {
    const autograd::Edge edge = std::move(pending.back());
    pending.pop_back();
    if (!edge.is_valid() || !seen.insert(edge.function.get()).second) continue;
    if (edge.function->next_edges().empty()) {
      fail_invalid(
          "recompute: a submodule uses a tensor that needs a gradient, but is neither its "
          "argument nor its parameter. Pass it as an argument");
    }
    std::ranges::copy(edge.function->next_edges(), std::back_inserter(pending));
  }
}

struct Recomputed : autograd::Function<Recomputed> {
  static TensorList forward(autograd::AutogradContext* context, at::TensorList sources,
                            const c10::intrusive_ptr<Stretch>& stretch) {
    context->save_for_backward(sources.vec());
    context->saved_data["stretch"] = c10::IValue::make_capsule(stretch);
    context->set_materialize_grads(false);
    const WithoutCastCache no_cache;
    TensorList outputs = stretch->forward(sources.slice(0, stretch->inputs).vec());
    stretch->replay.after_first_run();
    return outputs;
  }

  static TensorList backward(autograd::AutogradContext* context, const TensorList& gradients) {
    if (at::GradMode::is_enabled()) fail_invalid("recompute has no second derivative in C++");
    auto& stretch = static_cast<Stretch&>(*context->saved_data["stretch"].toCapsule());
    TensorList sources = context->get_saved_variables();
    for (std::size_t i = 0; i < stretch.inputs; ++i)
      sources[i] = sources[i].detach().set_requires_grad(sources[i].requires_grad());

    const SecondRun second_run(stretch);
    const TensorList outputs = run_with_graph(stretch, sources);
    TensorList roots;
    TensorList seeds;
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (!gradients[i].defined() || !outputs[i].requires_grad()) continue;
      roots.push_back(outputs[i]);
      seeds.push_back(gradients[i]);
    }
    TensorList wanted;
    std::ranges::copy_if(sources, std::back_inserter(wanted),
                         [](const at::Tensor& source) { return source.requires_grad(); });
    TensorList results(sources.size() + 1);
    if (roots.empty()) return results;
    check_reaches_only(roots, wanted);
    TensorList found = autograd::grad(roots, wanted, seeds, false, false, true);
    for (std::size_t i = 0, next = 0; i < sources.size(); ++i) {
      if (sources[i].requires_grad()) results[i] = std::move(found[next++]);
    }
    return results;
  }

  static TensorList run_with_graph(const Stretch& stretch, const TensorList& sources) {
    const at::AutoGradMode with_graph(true);
    const Autocast autocast(stretch.device.type(), stretch.autocast_type, stretch.is_autocast);
    const WithoutCastCache no_cache;
    return stretch.forward(at::TensorList(sources).slice(0, stretch.inputs).vec());
  }
};

// In a Sequential, the members up to a checkpoint are one stretch. The member at the checkpoint's
// position runs them all. The members before it only pass the input on, wrapped in this type, which
// nothing else accepts. So a loop over the members that reads their results fails, instead of
// seeing wrong results.

struct InputOfRecomputedLayers {
  at::Tensor tensor;
};

template <typename Input>
at::Tensor tensor_in(const Input& input) {
  if constexpr (std::is_same_v<Input, at::Tensor>)
    return input;
  else
    return input.tensor;
}

template <typename Input>
struct EarlierLayer : torch::nn::Module {
  InputOfRecomputedLayers forward(const Input& input) { return {tensor_in(input)}; }
};

template <typename Input>
struct LastLayer : torch::nn::Module {
  explicit LastLayer(std::vector<torch::nn::AnyModule> all) : layers(std::move(all)) {}

  at::Tensor forward(const Input& input) {
    std::vector<const torch::nn::Module*> modules;
    modules.reserve(layers.size());
    for (const torch::nn::AnyModule& layer : layers) modules.push_back(layer.ptr().get());
    const bool is_recomputed = detail::is_recomputed(*modules.back());
    auto run = [is_recomputed, layers = layers](const TensorList& inputs) mutable {
      // The first layer may work in place, as a ReLU can.
      torch::nn::AnyValue value =
          layers[0].any_forward(is_recomputed ? inputs[0].clone() : inputs[0]);
      for (std::size_t i = 1; i < layers.size(); ++i)
        value = layers[i].any_forward(std::move(value));
      return TensorList{value.get<at::Tensor>()};
    };
    const TensorList inputs{tensor_in(input)};
    return (is_recomputed ? detail::recompute(modules, run, inputs) : run(inputs))[0];
  }

  std::vector<torch::nn::AnyModule> layers;
};

template <typename Input>
torch::nn::AnyModule stand_in_for(const std::vector<torch::nn::AnyModule>& layers, bool is_last) {
  return is_last ? torch::nn::AnyModule(std::make_shared<LastLayer<Input>>(layers))
                 : torch::nn::AnyModule(std::make_shared<EarlierLayer<Input>>());
}

/// Returns the function that undoes the change. The registered children, and so the names, stay as
/// they are.
std::function<void()> cut_into_stretches(const std::shared_ptr<torch::nn::SequentialImpl>& chain,
                                         const std::set<const torch::nn::Module*>& checkpoints) {
  const std::vector<torch::nn::AnyModule> members(chain->begin(), chain->end());
  const auto children = chain->children();
  for (std::size_t i = 0; i < members.size(); ++i) {
    if (members[i].ptr() != children[i])
      fail_invalid("recompute: the model has it already, from another DistributedOptimizer");
  }
  for (std::size_t first = 0, last = 0; last < members.size(); ++last) {
    if (!checkpoints.contains(children[last].get())) continue;
    const std::vector layers(members.begin() + first, members.begin() + last + 1);
    for (std::size_t i = first; i <= last; ++i) {
      chain->begin()[i] = i == first ? stand_in_for<at::Tensor>(layers, i == last)
                                     : stand_in_for<InputOfRecomputedLayers>(layers, i == last);
    }
    first = last + 1;
  }
  return [chain, members] { std::ranges::copy(members, chain->begin()); };
}

}  // namespace

std::vector<std::pair<std::string, bool>> submodules_of(const torch::nn::Module& model) {
  std::vector<std::pair<std::string, bool>> all;
  for (const auto& item : model.named_modules("", false)) {
    all.emplace_back(item.key(), item.value()->as<torch::nn::ModuleList>() == nullptr &&
                                     item.value()->as<torch::nn::ModuleDict>() == nullptr);
  }
  return all;
}

Recomputation::Recomputation(torch::nn::Module& model,
                             const std::vector<std::string>& checkpoints) {
  const auto submodules = model.named_modules("", false);
  std::set<const torch::nn::Module*> chosen;
  std::map<std::string, std::shared_ptr<torch::nn::Module>> parents;
  for (const std::string& name : checkpoints) {
    chosen.insert(checkpoints_.emplace_back(name, submodules[name]).second.get());
    const std::size_t dot = name.rfind('.');
    const std::string parent = dot == std::string::npos ? "" : name.substr(0, dot);
    parents[parent] = parent.empty() ? model.weak_from_this().lock() : submodules[parent];
  }
  for (const auto& [name, parent] : parents) {
    if (const auto chain = std::dynamic_pointer_cast<torch::nn::SequentialImpl>(parent))
      undo_.push_back(cut_into_stretches(chain, chosen));
  }
  for (const torch::nn::Module* module : chosen)
    annotations_.add(module, std::make_shared<std::atomic<bool>>());
}

// NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory could throw.
Recomputation::~Recomputation() {
  for (const auto& undo : undo_) undo();
}

void Recomputation::check_was_used() {
  if (is_checked_) return;
  std::vector<std::string> idle;
  for (const auto& [name, module] : checkpoints_) {
    const std::optional<HasRun> has_run = Annotations<HasRun>::find(module.get());
    if (has_run && !**has_run) idle.push_back(name);
  }
  const std::string text =
      concat("recompute_configs.checkpoints has '", join(idle, "', '"),
             "', which the forward pass has not run through convoy::recomputable or a Sequential");
  if (idle.size() == checkpoints_.size()) fail_invalid(text);
  if (!idle.empty()) notify("warning: " + text);
  is_checked_ = true;
}

}  // namespace convoy::train

namespace convoy {

bool detail::is_recomputed(const torch::nn::Module& module) {
  const auto has_run = train::Annotations<train::Recomputation::HasRun>::find(&module);
  if (!has_run) return false;
  **has_run = true;
  return at::GradMode::is_enabled();
}

std::vector<at::Tensor> detail::recompute(const std::vector<const torch::nn::Module*>& modules,
                                          Forward forward, const std::vector<at::Tensor>& inputs) {
  train::TensorList sources = inputs;
  train::TensorList buffers;
  std::set<const void*> seen;
  const auto is_new = [&](const at::Tensor& tensor) {
    return tensor.defined() && seen.insert(train::identity_of(tensor)).second;
  };
  for (const torch::nn::Module* module : modules) {
    std::ranges::copy_if(module->parameters(), std::back_inserter(sources), is_new);
    std::ranges::copy_if(module->buffers(), std::back_inserter(buffers), is_new);
  }
  const auto elsewhere =
      std::ranges::find_if_not(sources, [](auto& source) { return source.is_cpu(); });
  const auto stretch = c10::make_intrusive<train::Stretch>(
      std::move(forward), elsewhere == sources.end() ? at::kCPU : elsewhere->device(), buffers);
  stretch->inputs = inputs.size();
  return train::Recomputed::apply(at::TensorList(sources), stretch);
}

}  // namespace convoy
