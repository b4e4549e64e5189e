#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace convoy {

struct AmpConfigs {
  /// "float16" or "bfloat16". "auto" is bfloat16 on the CPU, and float16 elsewhere.
  std::string dtype = "auto";
  double init_loss_scaling = 32768;
  bool use_dynamic_loss_scaling = true;
  std::int64_t incr_every_n_steps = 1000;
  std::int64_t decr_every_n_nan_or_inf = 2;
  double incr_ratio = 2;
  double decr_ratio = 0.8;
  /// False, for bfloat16: no scale and no check for overflows, so the host never waits for the
  /// device.
  bool use_loss_scaling = true;
};

struct RecomputeConfigs {
  /// Names of submodules. A part between dots may be `*`.
  std::vector<std::string> checkpoints;
};

struct GradientMergeConfigs {
  std::int64_t k_steps = 1;
  bool avg = true;
};

struct ShardingConfigs {
  std::int64_t stage = 1;
  std::int64_t sharding_degree = 0;  ///< 0, or else the number of ranks.
};

struct LocalSgdConfigs {
  std::int64_t k_steps = 1;
  std::int64_t begin_step = 1;
};

struct AdaptiveLocalSgdConfigs {
  std::int64_t init_k_steps = 1;
  std::int64_t begin_step = 1;
};

struct Fp16AllreduceConfigs {
  std::string dtype = "float16";
};

struct DgcConfigs {
  std::int64_t rampup_begin_step = 0;
  std::int64_t rampup_step = 1;
  std::vector<double> sparsity = {0.999};
};

struct LarsConfigs {
  double lars_coeff = 0.001;
  double lars_weight_decay = 0.0005;
  double epsilon = 0;
  std::vector<std::string> exclude_from_weight_decay;  ///< Parts of parameters' names.
};

struct LambConfigs {
  double lamb_weight_decay = 0.01;
  std::vector<std::string> exclude_from_weight_decay;  ///< Ends of parameters' names.
};

/// How to train, in Paddle's names. The default averages gradients over the ranks, once a step.
/// DistributedOptimizer copies and checks it.
struct Strategy {
  bool amp = false;
  AmpConfigs amp_configs;
  bool recompute = false;
  RecomputeConfigs recompute_configs;
  bool gradient_merge = false;
  GradientMergeConfigs gradient_merge_configs;
  bool sharding = false;
  ShardingConfigs sharding_configs;
  bool localsgd = false;
  LocalSgdConfigs localsgd_configs;
  bool adaptive_localsgd = false;
  AdaptiveLocalSgdConfigs adaptive_localsgd_configs;
  bool fp16_allreduce = false;
  Fp16AllreduceConfigs fp16_allreduce_configs;
  bool dgc = false;
  DgcConfigs dgc_configs;
  bool lars = false;
  LarsConfigs lars_configs;
  bool lamb = false;
  LambConfigs lamb_configs;
  bool sync_batch_norm = false;

  /// TOML or JSON, with these names or Paddle's older ones.
  static Strategy from_file(const std::string& path);
};

}  // namespace convoy
