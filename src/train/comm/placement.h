#pragma once

#include <optional>
#include <vector>

#include "base/environment.h"
#include "net/address.h"
#include "net/ports.h"

namespace convoy::train {

/// A worker's rank, device and store, as its launcher set them.
struct Placement {
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;
  int device_index = 0;                ///< Among the visible accelerators.
  std::optional<net::Endpoint> store;  ///< Absent for a process that runs alone.
  bool launcher_hosts_store = false;   ///< Otherwise rank 0 does.
  bool is_server = false;              ///< A parameter server is alone: rank 0 of 1.

  /// `convoy run` has started this worker itself, and can give it another team.
  bool can_regroup = false;
  /// The rank and world size of a joiner, which runs alone until it joins the team.
  std::optional<std::pair<int, int>> joins_as;
  /// It takes the place of a lost trainer of a job with parameter servers, while the others go on.
  bool replaces_a_trainer = false;
};

/// Reads torchrun's variables, which `convoy run` sets too, or else Paddle's.
Placement read_placement(const Environment& environment);

/// If this process has an NVIDIA GPU, or with `is_amd` one of AMD's, and no variable hides it,
/// returns the name of the variable that would. It does not ask torch or the driver.
std::optional<std::string> visible_gpus(const Environment& environment, bool is_amd);

/// The environment variables of the workers that `spawn` starts, and the ports reserved for them.
class SpawnPlan {
 public:
  /// `devices` holds each worker's accelerator, or is empty.
  SpawnPlan(int count, const std::vector<int>& devices, const Environment& parent);

  [[nodiscard]] const std::vector<Environment>& variables() const { return variables_; }

 private:
  net::PortReservation ports_;
  std::vector<Environment> variables_;
};

}  // namespace convoy::train
