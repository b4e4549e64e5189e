// A failing seed replays, with a trace:
//   CONVOY_SEED=123 build/dev/bin/simulation_tests --gtest_filter=*RandomFaults*

#include <csignal>

#include "base/environment.h"
#include "simulation/world.h"
#include "support.h"

namespace convoy::simulation {
namespace {

constexpr Policy kElastic{
    .max_restarts = 1000, .survives_node_loss = true, .lease = 3s, .settle_time = 2s};

/// The state, if machines 0 to `machines` run its roster, as many as the range allows.
StatePtr steady_state(const World& world, int machines) {
  StatePtr state = world.store().state.state;
  if (!state || state->phase != Phase::kRunning) return nullptr;
  int live = 0;
  int running = 0;
  for (int machine = 0; machine < machines; ++machine) {
    const Process* process = world.process_on(machine);
    if (process == nullptr || !process->node) continue;
    ++live;
    if (process->running && process->running->roster != state->roster) return nullptr;
    if (process->running) ++running;
  }
  return running == std::ssize(state->roster) && running == std::min(live, state->nodes.max)
             ? state
             : nullptr;
}

void start_all(World& world, int machines) {
  for (int machine = 0; machine < machines; ++machine) world.start(machine);
}

void inject_fault(World& world, const Setup& setup, int machines) {
  const int machine = world.below(machines);
  const Duration length = world.up_to(8s);
  const Process* process = world.process_on(machine);
  switch (world.below(11)) {
    case 0:
      return world.crash(machine);
    case 1:
      return world.send(machine, event::Signalled{SIGTERM});
    case 2:
      return world.pause(machine, length);
    case 3:
      return world.cut_off(machine, length);
    case 4:
      return world.stall_store(length, world.below(2) == 0);
    case 5:
      return world.send(
          machine, event::WorkersFailed{{.summary = "failed", .exit_code = 101 + world.below(2)}});
    case 6:
      return world.command(
          {.kind = Command::Kind::kScale,
           .nodes = {1 + world.below(setup.nodes.min), setup.nodes.min + world.below(3)}});
    case 7:
      // A drained host stays to serve its store, and would count as a live node that never runs.
      if (process == nullptr || (setup.embedded && machine == 0)) return;
      return world.command({.kind = Command::Kind::kDrain, .node_id = process->id});
    default:
      return world.start(machine);
  }
}

/// Returns the last generation, which sums up the run.
std::int64_t run_with_random_faults(std::uint64_t seed, bool trace) {
  std::mt19937_64 dice(seed);
  const int min = 1 + static_cast<int>(dice() % 3);
  const Setup setup{.nodes = {min, min + static_cast<int>(dice() % 3)},
                    .policy = kElastic,
                    .embedded = dice() % 2 == 0,
                    .unreliability = dice() % 2 == 0 ? 0 : 0.05,
                    .workers_need_peers = dice() % 2 == 0,
                    .enters_loop = dice() % 3 == 0,
                    .trace = trace,
                    .newcomer_check = seed % 4 == 0 ? 300ms : 0ms};
  const int machines = min + static_cast<int>(dice() % 4);
  World world(seed, setup);
  start_all(world, machines);
  for (int faults = world.below(60); faults > 0; --faults) {
    world.run_for(world.up_to(world.below(3) == 0 ? 20ms : 5s));
    inject_fault(world, setup, machines);
  }

  world.set_unreliability(0);
  // Nodes that were on their way out are started again too, once they are gone.
  StatePtr state;
  for (int round = 0; round < 4 && (round < 2 || !state); ++round) {
    start_all(world, machines);
    world.run_for(14s);
    state = steady_state(world, machines);
  }
  if (!state) throw std::logic_error("the job does not move again after the faults");
  if (state->is_live != setup.enters_loop) throw std::logic_error("the job has not become live");

  for (int machine = 0; machine < machines; ++machine)
    world.send(machine, event::WorkersSucceeded{});
  world.run_for(5s);
  for (int machine = 0; machine < machines; ++machine) {
    if (world.process_on(machine)->exit_code != 0)
      throw std::logic_error("a node does not exit with 0");
  }
  if (!world.store().is_empty()) throw std::logic_error("keys are left behind");
  return state->generation;
}

TEST(Simulation, RandomFaultsNeverBreakARosterAndTheJobMovesAgain) {
  const auto chosen = lookup_integer(current_environment(), "CONVOY_SEED");
  std::int64_t generations = 0;
  int failures = 0;
  for (int seed = chosen.value_or(0); seed < (chosen ? *chosen + 1 : CONVOY_SEEDS) && failures < 5;
       ++seed) {
    try {
      generations += run_with_random_faults(seed, chosen.has_value());
    } catch (const std::logic_error& error) {
      ++failures;
      ADD_FAILURE() << "seed " << seed << ": " << error.what();
    }
  }
  EXPECT_TRUE(chosen || generations > 2 * std::int64_t{CONVOY_SEEDS})
      << "the faults had too little effect";
}

TEST(Simulation, ASeedReplaysExactly) {
  const auto trace = [](int seed) {
    testing::internal::CaptureStdout();
    run_with_random_faults(seed, true);
    return testing::internal::GetCapturedStdout();
  };
  EXPECT_EQ(trace(7), trace(7));
  EXPECT_NE(trace(7), trace(8));
}

TEST(Simulation, AnOutageOfTheStoreRestartsNothing) {
  for (int seed = 0; seed < CONVOY_SEEDS / 20; ++seed) {
    World world(seed, {.nodes = {2, 4}, .policy = kElastic, .embedded = seed % 2 == 0});
    start_all(world, 3);
    for (int outages = 0; outages < 3; ++outages) {
      world.run_for((outages == 0 ? 3s : 0s) + world.up_to(5s));
      const Duration length = world.up_to(10s);
      world.stall_store(length, world.below(2) == 0);
      world.run_for(length);
    }
    world.run_for(10s);
    const StatePtr state = steady_state(world, 3);
    ASSERT_TRUE(state && state->generation == 1) << "seed " << seed;
  }
}

TEST(Simulation, NodesThatAreSignalledAtAlmostTheSameTimeLeaveNoKeys) {
  for (int seed = 0; seed < CONVOY_SEEDS / 20; ++seed) {
    World world(seed, {.nodes = {2, 2}, .policy = kElastic});
    start_all(world, 2);
    world.run_for(5s);
    for (const int machine : {seed % 2, 1 - seed % 2}) {
      world.send(machine, event::Signalled{SIGTERM});
      world.run_for(world.up_to(20ms));
    }
    world.run_for(5s);
    ASSERT_TRUE(world.store().is_empty()) << "seed " << seed;
  }
}

TEST(Simulation, LosingAndAddingNodesCostsNoRestart) {
  for (int seed = 0; seed < CONVOY_SEEDS / 20; ++seed) {
    World world(seed, {.nodes = {1, 3}, .policy = kElastic, .workers_need_peers = true});
    for (int round = 0; round < 3; ++round) {
      start_all(world, 3);
      world.run_for(8s + world.up_to(1s));
      world.below(2) == 0 ? world.crash(world.below(3))
                          : world.send(world.below(3), event::Signalled{SIGTERM});
      world.run_for(world.up_to(8s));
    }
    world.run_for(10s);
    const StatePtr state = steady_state(world, 3);
    ASSERT_TRUE(state && state->generation > 3 && state->restarts == 0) << "seed " << seed;
  }
}

TEST(Simulation, ANodeThatHasFinishedIsNotMistakenForALoss) {
  for (int seed = 0; seed < 40; ++seed) {
    World world(seed, {.nodes = {2, 2}, .policy = kElastic});
    start_all(world, 2);
    world.run_for(5s);
    const int early = seed % 2;  // The leader in some runs, and not in others.
    world.send(early, event::WorkersSucceeded{});
    world.run_for(1s);
    seed % 4 < 2 ? world.crash(early) : world.send(early, event::Signalled{SIGTERM});
    world.run_for(20s);
    world.send(1 - early, event::WorkersSucceeded{});
    world.run_for(5s);
    ASSERT_EQ(world.process_on(1 - early)->exit_code, 0) << "seed " << seed;
    ASSERT_EQ(world.process_on(1 - early)->last_generation, 1);
  }
}

TEST(Simulation, ARestartedEmbeddedStoreKeepsNumbersRanksAndTheRange) {
  for (int seed = 0; seed < CONVOY_SEEDS / 20; ++seed) {
    Policy policy = kElastic;
    policy.settle_time = 0s;
    World world(seed, {.nodes = {1, 4}, .policy = policy, .embedded = true});
    start_all(world, 4);
    world.run_for(3s);
    world.command({.kind = Command::Kind::kScale, .nodes = {1, 3}});
    world.run_for(3s);
    const StatePtr before = steady_state(world, 4);
    world.crash(0);
    world.run_for(world.up_to(8s));
    world.start(0);
    world.run_for(8s);
    const StatePtr after = steady_state(world, 4);
    ASSERT_TRUE(before && after && after->generation == before->generation + 1) << "seed " << seed;
    ASSERT_EQ(after->nodes, (NodeRange{1, 3}));
    for (const int rank : {1, 2}) ASSERT_EQ(after->roster[rank].id, before->roster[rank].id);
  }
}

TEST(Simulation, AJobThatEndedIsNotBegunAgainByANodeThatWasCutOff) {
  for (int seed = 0; seed < CONVOY_SEEDS / 20; ++seed) {
    World world(seed, {.nodes = {1, 2}, .policy = kElastic});
    start_all(world, 2);
    world.run_for(5s);
    world.cut_off(1, 20s);
    world.run_for(8s);
    world.command({.kind = Command::Kind::kStop});
    world.run_for(5s);
    world.set_unreliability(seed % 2);  // Its history is then compacted.
    world.run_for(8s);
    world.set_unreliability(0);
    world.run_for(20s);
    ASSERT_TRUE(world.process_on(1)->exit_code.has_value()) << "seed " << seed;
    ASSERT_EQ(world.process_on(1)->last_generation, 1);
  }
}

TEST(Simulation, SparesCarryTheJobOnWhenAllMembersAreLost) {
  World world(1, {.nodes = {1, 1}, .policy = kElastic});
  world.start(0);
  world.run_for(5s);
  world.send(0, event::WorkersFailed{});
  world.start(1);
  world.run_for(5s);
  world.crash(0);
  world.run_for(10s);
  ASSERT_TRUE(steady_state(world, 2));
  EXPECT_EQ(steady_state(world, 2)->restarts, 1);
}

/// A live job on the embedded store or on etcd, whose members always prepare sooner than a
/// newcomer.
Setup live_job(int seed, NodeRange nodes) {
  return {.nodes = nodes,
          .policy = kElastic,
          .embedded = seed % 2 == 0,
          .enters_loop = true,
          .newcomer_check = 500ms};
}

TEST(Simulation, ANodeThatWasFrozenPastItsLeaseRejoinsALiveJobInOneRegrouping) {
  for (int seed = 0; seed < CONVOY_SEEDS / 50; ++seed) {
    World world(seed, live_job(seed, {1, 2 + seed % 3}));
    start_all(world, 2);
    world.run_for(10s);
    world.pause(1, 15s);
    world.run_for(14s);
    const StatePtr without = world.store().state.state;
    ASSERT_TRUE(without->is_live && without->roster.size() == 1) << "seed " << seed;
    world.run_for(10s);
    const StatePtr state = steady_state(world, 2);
    ASSERT_TRUE(state && state->generation == without->generation + 1) << "seed " << seed;
  }
}

TEST(Simulation, ASpareChecksItsHealthAgainBeforeItJoinsALiveJob) {
  for (int seed = 0; seed < CONVOY_SEEDS / 50; ++seed) {
    World world(seed, live_job(seed, {1, 2}));
    start_all(world, 2);
    world.run_for(10s);
    world.start(2);
    world.run_for(60s);
    const StatePtr before = steady_state(world, 3);
    const int checks = world.process_on(2)->preparations;
    seed % 4 < 2 ? world.crash(1) : world.command({.kind = Command::Kind::kScale, .nodes = {1, 3}});
    world.run_for(15s);
    const StatePtr after = steady_state(world, 3);
    ASSERT_TRUE(before && after && world.process_on(2)->running) << "seed " << seed;
    ASSERT_GT(world.process_on(2)->preparations, checks);
    ASSERT_LE(after->generation, before->generation + 2);
  }
}

TEST(Simulation, RegroupingsThatChangeNothingSlowDownToOneASecond) {
  for (const bool embedded : {false, true}) {
    World world(1, {.nodes = {2, 2},
                    .policy = kElastic,
                    .embedded = embedded,
                    .enters_loop = true,
                    .workers_relaunch = true});
    start_all(world, 2);
    world.run_for(10s);
    const std::int64_t before = world.store().state.state->generation;
    world.run_for(100s);
    EXPECT_NEAR(world.store().state.state->generation - before, 100, 1);
  }
}

TEST(Simulation, RegroupingsThatChangeTheRosterSlowDownToTenASecond) {
  World world(1, {.nodes = {1, 2}, .policy = kElastic, .embedded = true, .enters_loop = true});
  start_all(world, 2);
  world.run_for(10s);
  for (int turn = 0; turn < 5000; ++turn) {  // 100 s.
    world.command({.kind = Command::Kind::kScale, .nodes = {1, 1 + turn % 2}});
    world.run_for(20ms);
  }
  EXPECT_LE(world.store().state.state->generation, 1000 + 50 + 3);
  world.run_for(5s);
  ASSERT_TRUE(steady_state(world, 2));
  EXPECT_EQ(steady_state(world, 2)->roster.size(), 2);
}

/// The requests, apart from refreshes, that the loss of the leader and its replacement cost.
std::int64_t requests_for_one_change(int machines) {
  World world(1, {.nodes = {machines, machines}, .policy = kElastic});
  start_all(world, machines);
  world.run_for(4s);
  EXPECT_TRUE(steady_state(world, machines));
  const std::int64_t before = world.requests_but_refreshes();
  for (int machine = 0; machine < machines; ++machine) {
    if (world.process_on(machine)->id == world.store().leader.id) world.crash(machine);
  }
  start_all(world, machines);
  world.run_for(5s);
  const StatePtr state = steady_state(world, machines);
  EXPECT_TRUE(state && state->generation == 2);
  return world.requests_but_refreshes() - before;
}

TEST(Simulation, AThousandNodesRegroupWithAFewRequestsEach) {
  for (const int machines : {10, 100, 1000}) {
    const std::int64_t requests = requests_for_one_change(machines);
    std::printf("%d nodes: %ld requests\n", machines, requests);
    EXPECT_LE(requests, 5 * machines + 10);
  }
}

}  // namespace
}  // namespace convoy::simulation
