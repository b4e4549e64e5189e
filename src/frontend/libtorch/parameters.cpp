#include "frontend/libtorch/parameters.h"

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include "frontend/libtorch/optimizer_state.h"
#include "train/compat/tensors.h"

namespace convoy::train {
namespace {

using checkpoint::Json;

std::map<std::string, at::Tensor> parameters_by_path(const State& state) {
  std::map<std::string, at::Tensor> all;
  for (const auto& [name, value] : state) {
    if (value.entry().module == nullptr) continue;
    for (const auto& item : value.entry().module->named_parameters())
      all.emplace(concat(name, '.', item.key()), item.value());
  }
  return all;
}

/// The node under a key of a dict's node, or null.
const Json& member_of(const Json& node, const char* key) {
  static const Json kNone;
  for (const Json& pair : node.contains("dict") ? node.at("dict") : kNone) {
    if (pair.at(0) == key) return pair.at(1);
  }
  return kNone;
}

}  // namespace

void describe_parameters(const State& state, const detail::StateEntry& entry, Json& node) {
  if (entry.module != nullptr) {
    node["frozen"] = Json::array();
    for (const auto& item : entry.module->named_parameters()) {
      if (!item.value().requires_grad()) node["frozen"].push_back(item.key());
    }
  }
  if (entry.optimizer == nullptr) return;
  std::map<const void*, Json> paths;
  for (const auto& [path, parameter] : parameters_by_path(state))
    paths.emplace(identity_of(parameter), path);
  node["parameters"] = Json::array();
  for (const at::Tensor& parameter : parameters_of(*entry.optimizer))
    node["parameters"].push_back(paths[identity_of(parameter)]);
}

void restore_frozen(torch::nn::Module& module, const Json& node) {
  if (!node.contains("frozen")) return;
  const std::set<std::string> frozen = node.at("frozen");
  for (const auto& item : module.named_parameters())
    item.value().set_requires_grad(!frozen.contains(item.key()));
}

std::size_t add_later_groups(const State& state, torch::optim::Optimizer& optimizer,
                             const Json& node) {
  const Json& groups = member_of(node, "param_groups");
  const std::size_t before = optimizer.param_groups().size();
  if (!node.contains("parameters") || groups.size() <= before) return 0;
  const std::map<std::string, at::Tensor> known = parameters_by_path(state);
  std::vector<std::vector<at::Tensor>> added(groups.size() - before);
  for (std::size_t group = before; group < groups.size(); ++group) {
    for (const Json& index : member_of(groups[group], "params")) {
      const Json& path = node.at("parameters").at(index.get<std::size_t>());
      if (!path.is_string() || !known.contains(path)) return 0;
      added[group - before].push_back(known.at(path));
    }
  }
  for (const std::vector<at::Tensor>& parameters : added) optimizer.add_param_group(parameters);
  return added.size();
}

}  // namespace convoy::train
