#include "train/optim/settings/paddle_names.h"

#include "base/error.h"

namespace convoy::train {
namespace {

struct Unused {
  const char* name;
  const char* usual;
  const char* instead;
};

constexpr const char* kInDataParallel = "DataParallel takes the bucket sizes, and this option";
constexpr const char* kByBackend = "The backend chooses how tensors travel";
constexpr const char* kByAutocast = "amp uses torch's autocast, with float32 weights";
constexpr const char* kOnlyData = "Convoy's strategies are data parallel; torch has the others";
constexpr const char* kNoOffload = "Nothing is offloaded";
constexpr const char* kAveraged = "Gradients are averaged over the ranks; scale the loss instead";

const std::vector<Unused> kUnused{
    {"mode", R"("nccl2")", R"(It may also be "collective")"},
    {"collective_mode", "null", R"(It may also be "local_sgd" or "grad_allreduce")"},
    {"_ut4grad_allreduce", "false", "It may also be true"},
    {"use_dist_fc", "false", kOnlyData},
    {"dist_fc_config", "null", kOnlyData},
    {"nccl_comm_num", "1", kByBackend},
    {"use_hierarchical_allreduce", "false", kByBackend},
    {"fuse_all_reduce_ops", "true", kInDataParallel},
    {"fuse_grad_size_in_MB", "32", kInDataParallel},
    {"fuse_grad_size_in_num", "8", kInDataParallel},
    {"last_comm_group_size_MB", "1", kInDataParallel},
    {"find_unused_parameters", "false", kInDataParallel},
    {"a_sync", "true", "It may also be false. Parameter servers take their mode from set_mode"},
    {"pipeline", "false", kOnlyData},
    {"tensor_parallel", "false", kOnlyData},
    {"hybrid_configs.dp_degree", "-1", kOnlyData},
    {"hybrid_configs.mp_degree", "1", kOnlyData},
    {"hybrid_configs.pp_degree", "1", kOnlyData},
    {"hybrid_configs.sharding_degree", "1", "Set sharding"},
    {"hybrid_configs.sep_degree", "1", kOnlyData},
    {"qat", "false", "Use torch's quantisation on the model"},
    {"asp", "false", "Use torch's pruning on the model"},
    {"auto", "false", "Set each switch"},
    {"gradient_scale_configs.scale_strategy", R"("avg")", kAveraged},
    {"amp_configs.use_fp16_guard", "true", kByAutocast},
    {"amp_configs.use_pure_fp16", "false", kByAutocast},
    {"amp_configs.use_pure_bf16", "false", kByAutocast},
    {"amp_configs.custom_white_list", "[]", kByAutocast},
    {"amp_configs.custom_black_list", "[]", kByAutocast},
    {"recompute_configs.enable_offload", "false", kNoOffload},
    {"sharding_configs.optimize_offload", "false", kNoOffload},
    {"sharding_configs.segment_broadcast_MB", "32", kByBackend}};

}  // namespace

const std::map<std::string, std::string>& older_names() {
  static const std::map<std::string, std::string> names{
      {"use_amp", "amp"},
      {"amp_loss_scaling", "amp_configs.init_loss_scaling"},
      {"forward_recompute", "recompute"},
      {"recompute_checkpoints", "recompute_configs.checkpoints"},
      {"use_local_sgd", "localsgd"}};
  return names;
}

const std::map<std::string, std::string>& unused_defaults() {
  static const auto defaults = [] {
    std::map<std::string, std::string> all;
    for (const Unused& unused : kUnused) all[unused.name] = unused.usual;
    return all;
  }();
  return defaults;
}

void apply_unused(std::map<std::string, std::string> given, Strategy& strategy) {
  const auto take = [&](const char* name, const char* value) {
    return given.contains(name) && given[name] == value && given.erase(name) > 0;
  };
  const auto exclude = [](const char* name, const char* other, bool is_on) {
    if (is_on) fail_invalid(name, " and ", other, " cannot be combined");
  };
  take("a_sync", "false");  // Either suits a job without servers.
  const bool is_collective = take("mode", R"("collective")");
  const bool is_local = take("collective_mode", R"("local_sgd")");
  const bool is_all_reduce = take("collective_mode", R"("grad_allreduce")");
  const bool is_forced = take("_ut4grad_allreduce", "true");
  if ((is_local || is_all_reduce) && !is_collective && !is_forced && !strategy.localsgd)
    fail_invalid(R"(collective_mode needs mode = "collective")");
  strategy.localsgd |= is_local;
  if (is_all_reduce || is_forced) {
    const char* name = is_forced ? "_ut4grad_allreduce" : R"(collective_mode "grad_allreduce")";
    exclude(name, "dgc", strategy.dgc);
    exclude(name, "lamb", strategy.lamb);
    exclude(name, "localsgd", strategy.localsgd);
  }
  if (given.contains("use_dist_fc")) {
    exclude("use_dist_fc", "dgc", strategy.dgc);
    exclude("use_dist_fc", "localsgd (use_local_sgd)", strategy.localsgd);
    exclude("use_dist_fc", "lamb", strategy.lamb);
    if (!given.contains("dist_fc_config"))
      fail_invalid("use_dist_fc has no dist_fc_config, and is not supported with one. ", kOnlyData);
  }
  for (const Unused& unused : kUnused) {
    if (!given.contains(unused.name)) continue;
    fail_invalid(unused.name, " = ", given[unused.name], " is not supported, but ", unused.usual,
                 " is. ", unused.instead);
  }
}

}  // namespace convoy::train
