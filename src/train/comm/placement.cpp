#include "train/comm/placement.h"

#include <glob.h>

#include <algorithm>

#include "base/error.h"
#include "base/system.h"
#include "ps/role.h"

namespace convoy::train {
namespace {

std::optional<net::Endpoint> store_of(const Environment& environment, bool torch_style) {
  if (torch_style) {
    const auto host = lookup(environment, "MASTER_ADDR");
    const auto port = lookup_integer(environment, "MASTER_PORT");
    if (!host || !port) return std::nullopt;
    return net::parse_endpoint(*host, port);
  }
  if (const auto master = lookup(environment, "PADDLE_MASTER")) return net::parse_endpoint(*master);
  const auto all = split(lookup(environment, "PADDLE_TRAINER_ENDPOINTS").value_or(""), ',');
  return all.empty() ? std::nullopt : std::optional(net::parse_endpoint(all[0]));
}

}  // namespace

Placement read_placement(const Environment& environment) {
  if (ps::is_server(environment)) return {.is_server = true};
  const bool torch_style = lookup(environment, "RANK") || lookup(environment, "WORLD_SIZE");
  const char* rank_name = torch_style ? "RANK" : "PADDLE_TRAINER_ID";
  const char* size_name = torch_style ? "WORLD_SIZE" : "PADDLE_TRAINERS_NUM";
  const auto rank = lookup_integer(environment, rank_name);
  const auto size = lookup_integer(environment, size_name);

  Placement placement{.rank = rank.value_or(0), .world_size = size.value_or(1)};
  if (placement.rank < 0 || placement.rank >= placement.world_size ||
      (!rank && placement.world_size > 1)) {
    fail_invalid(rank_name, '=', rank ? concat(*rank) : "(unset)", " and ", size_name, '=',
                 size ? concat(*size) : "(unset)",
                 " name no rank of a job. Start the program with `convoy run`, or unset both");
  }
  placement.local_rank =
      lookup_integer(environment, torch_style ? "LOCAL_RANK" : "PADDLE_LOCAL_RANK").value_or(0);
  placement.device_index =
      lookup_integer(environment, "CONVOY_DEVICE_INDEX").value_or(placement.local_rank);
  const std::pair own{lookup_integer(environment, "CONVOY_RANK").value_or(-1),
                      lookup_integer(environment, "CONVOY_WORLD_SIZE").value_or(0)};
  if (lookup(environment, "CONVOY_JOINER") && placement.world_size == 1) placement.joins_as = own;
  placement.can_regroup =
      (placement.joins_as || own == std::pair(placement.rank, placement.world_size)) &&
      !lookup(environment, "TRAINING_ROLE");
  if (placement.world_size == 1) return placement;

  placement.replaces_a_trainer = lookup(environment, "CONVOY_REPLACES_A_TRAINER").has_value();
  placement.store = store_of(environment, torch_style);
  if (!placement.store) {
    fail_invalid(size_name, " is ", placement.world_size, ", but ",
                 torch_style ? "MASTER_ADDR or MASTER_PORT" : "PADDLE_MASTER",
                 " is not set, so the ranks cannot meet. Start the program with `convoy run`");
  }
  placement.launcher_hosts_store = lookup(environment, "TORCHELASTIC_USE_AGENT_STORE") == "True";
  return placement;
}

std::optional<std::string> visible_gpus(const Environment& environment, bool is_amd) {
  for (const char* name : {"CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"}) {
    const auto list = environment.find(name);
    if (list != environment.end() &&
        (list->second.empty() || list->second[0] == '-' || list->second == "NoDevFiles")) {
      return std::nullopt;
    }
    if (!is_amd) break;
  }
  glob_t found{};
  const bool is_there = ::glob(is_amd ? "/dev/kfd" : "/dev/nvidia[0-9]*", 0, nullptr, &found) == 0;
  ::globfree(&found);
  if (!is_there) return std::nullopt;
  return is_amd ? "HIP_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES";
}

SpawnPlan::SpawnPlan(int count, const std::vector<int>& devices, const Environment& parent) {
  if (count < 1) fail_invalid("nprocs must be at least 1, or -1 for all devices, not ", count);
  if (!devices.empty() && std::cmp_less(devices.size(), count)) {
    fail_invalid("nprocs is ", count, ", but only ", devices.size(), " devices were named");
  }
  ports_ = net::PortReservation(static_cast<std::size_t>(count) + 1, parent);
  std::vector<std::string> endpoints;
  endpoints.reserve(count);
  for (int rank = 0; rank < count; ++rank) {
    endpoints.push_back(concat("127.0.0.1:", ports_.ports()[rank + 1]));
  }
  const std::string size = concat(count);
  const std::string threads =
      lookup(parent, "OMP_NUM_THREADS").value_or(concat(std::max(1, usable_cpu_count() / count)));
  for (int rank = 0; rank < count; ++rank) {
    variables_.push_back({{"RANK", concat(rank)},
                          {"LOCAL_RANK", concat(rank)},
                          {"CONVOY_RANK", ""},
                          {"CONVOY_JOINER", ""},
                          {"CONVOY_REPLACES_A_TRAINER", ""},
                          {"WORLD_SIZE", size},
                          {"LOCAL_WORLD_SIZE", size},
                          {"MASTER_ADDR", "127.0.0.1"},
                          {"MASTER_PORT", concat(ports_.ports()[0])},
                          {"TORCHELASTIC_USE_AGENT_STORE", "False"},
                          {"OMP_NUM_THREADS", threads},
                          {"CONVOY_DEVICE_INDEX", concat(devices.empty() ? rank : devices[rank])},
                          {"PADDLE_TRAINER_ID", concat(rank)},
                          {"PADDLE_TRAINERS_NUM", size},
                          {"PADDLE_CURRENT_ENDPOINT", endpoints[rank]},
                          {"PADDLE_TRAINER_ENDPOINTS", join(endpoints, ",")}});
  }
}

}  // namespace convoy::train
