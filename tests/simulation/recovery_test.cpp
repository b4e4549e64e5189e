// A failing seed replays, with a trace:
//   CONVOY_SEED=123 build/dev/bin/simulation_tests --gtest_filter='Recovery.Random*'
// CONVOY_SEEDS=N runs N seeds, from CONVOY_FIRST_SEED on.

#include <csignal>

#include "base/environment.h"
#include "simulation/training_world.h"
#include "support.h"

namespace convoy::simulation::training {
namespace {

constexpr Policy kPolicy{.max_restarts = 1000,
                         .survives_node_loss = true,
                         .lease = 3s,
                         .settle_time = 1s,
                         .join_timeout = 30s};

struct Coverage {
  std::int64_t redone_steps = 0;
  std::int64_t uneven_regroupings = 0;
};

void start_all(World& world, int machines) {
  for (int machine = 0; machine < machines; ++machine) world.start(machine);
}

int count_alive(const World& world, int machines) {
  int alive = 0;
  for (int machine = 0; machine < machines; ++machine)
    alive += world.process_on(machine)->node ? 1 : 0;
  return alive;
}

void inject_fault(TrainingWorld& world, const Setup& setup, int machines) {
  const int machine = world.below(machines);
  switch (world.below(12)) {
    case 0:
      return world.crash(machine);
    case 1:
      return world.send(machine, event::Signalled{SIGTERM});
    case 2:
      return world.pause(machine, world.up_to(8s));
    case 3:
      return world.cut_off(machine, world.up_to(8s));
    case 4:
      return world.stall_store(world.up_to(8s), world.below(2) == 0);
    case 5:
    case 6:
      return world.start(machine);
    case 7:
      return world.kill_worker(machine, world.below(setup.workers), 101 + world.below(2));
    default:
      return world.kill_worker(machine, world.below(setup.workers), 128 + SIGKILL);
  }
}

/// The running generation, if it has every worker of as many nodes as the job may have. Or else 0.
std::int64_t full_generation(const World& world, const Setup& setup, int machines) {
  const StatePtr state = world.store().state.state;
  if (!state || !state->is_live || state->phase != Phase::kRunning) return 0;
  const auto full = std::ranges::count(state->roster, setup.workers, &Member::workers);
  return full == std::min(machines, setup.nodes.max) ? state->generation : 0;
}

void wait_for_full_strength(TrainingWorld& world, const Setup& setup, int machines) {
  for (int round = 0;; ++round) {
    start_all(world, machines);  // As a scheduler does with those that have exited.
    const std::int64_t generation = full_generation(world, setup, machines);
    const std::int64_t commits = world.commits();
    world.run_for(4s);
    const bool is_steady = generation > 0 && generation == full_generation(world, setup, machines);
    const bool is_calm = world.is_calm() && count_alive(world, machines) == machines;
    if (is_steady && is_calm && world.commits() > commits) return;
    if (round < 20) continue;
    require(is_steady, "after the faults, regroupings go on or a healthy node stays out");
    require(false, "the run neither ends nor makes progress");
  }
}

void run_with_random_faults(std::uint64_t seed, bool trace, Coverage& coverage) {
  std::mt19937_64 dice(seed);
  const auto below = [&](int bound) { return static_cast<int>(dice() % bound); };
  const int min = 1 + below(2);
  const Setup setup{.nodes = {min, min + below(2)},
                    .policy = kPolicy,
                    .embedded = below(2) == 0,
                    .unreliability = below(4) == 0 ? 0.05 : 0,
                    .trace = trace,
                    .workers = 1 + below(3)};
  const int machines = min + below(3);
  const bool ends_amid_faults = below(4) == 0;
  TrainingWorld world(seed, setup);
  if (ends_amid_faults) world.set_last_step(1 + below(8));
  start_all(world, machines);
  world.run_for(world.up_to(4s));
  for (int faults = below(12); faults > 0; --faults) {
    world.run_for(world.up_to(below(3) == 0 ? 100ms : 3s));
    inject_fault(world, setup, machines);
  }
  world.set_unreliability(0);

  if (!ends_amid_faults) {
    wait_for_full_strength(world, setup, machines);
    world.set_last_step(world.highest_step() + 2);
  }
  for (int round = 0; round < 200 && count_alive(world, machines) > 0; ++round) world.run_for(1s);
  require(count_alive(world, machines) == 0, "the run neither ends nor makes progress");
  for (int machine = 0; machine < machines && !ends_amid_faults; ++machine)
    require(world.process_on(machine)->exit_code == 0, "a node does not exit with 0");
  coverage.redone_steps += world.redone_steps();
  coverage.uneven_regroupings += world.uneven_regroupings();
}

TEST(Recovery, RandomFaultsLoseNoStepAndTheJobReturnsToFullStrength) {
  const Environment environment = current_environment();
  const auto chosen = lookup_integer(environment, "CONVOY_SEED");
  const int first = chosen.value_or(lookup_integer(environment, "CONVOY_FIRST_SEED").value_or(0));
  const int count = chosen ? 1 : lookup_integer(environment, "CONVOY_SEEDS").value_or(CONVOY_SEEDS);
  Coverage coverage;
  for (int seed = first, failures = 0; seed < first + count && failures < 5; ++seed) {
    try {
      run_with_random_faults(seed, chosen.has_value(), coverage);
    } catch (const std::logic_error& error) {
      ++failures;
      ADD_FAILURE() << "seed " << seed << ": " << error.what();
    }
  }
  // Otherwise the faults would miss the moments that matter.
  EXPECT_GE(coverage.redone_steps, count / 2);
  EXPECT_GE(coverage.uneven_regroupings, count / 200);
}

TEST(Recovery, ReplacementsOnAllNodesShareOneBudgetOfRestarts) {
  Policy policy = kPolicy;
  policy.max_restarts = 2;
  TrainingWorld world(1, {.nodes = {2, 2}, .policy = policy, .workers = 2});
  start_all(world, 2);
  for (const int machine : {0, 1, 0}) {
    world.run_for(10s);
    ASSERT_EQ(count_alive(world, 2), 2);
    world.kill_worker(machine, 1, 7);
  }
  world.run_for(10s);
  EXPECT_EQ(world.process_on(0)->exit_code, 7);
  EXPECT_EQ(world.process_on(1)->exit_code, 7);
}

}  // namespace
}  // namespace convoy::simulation::training
