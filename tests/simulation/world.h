#pragma once

// The production membership::Node on a fake clock, network and store. All chance comes from one
// seed. A broken invariant throws std::logic_error.

#include <deque>
#include <functional>
#include <queue>
#include <random>

#include "membership/node.h"
#include "simulation/fake_store.h"

namespace convoy::simulation {

struct Setup {
  NodeRange nodes;
  Policy policy;
  bool embedded = false;            ///< Machine 0 hosts the store, which dies with it.
  double unreliability = 0;         ///< The share of messages that are lost, late or doubled.
  bool workers_need_peers = false;  ///< They fail as bystanders when a peer goes.
  bool enters_loop = false;         ///< They enter `job.steps` soon after their start.
  bool trace = false;
  Duration newcomer_check = 0s;   ///< How long a node without workers takes to prepare.
  bool workers_relaunch = false;  ///< They ask for a new generation as soon as they start.
  int workers = 1;                ///< On each node.
};

/// One start of a launcher.
struct Process {
  int machine = 0;
  std::string id;
  std::unique_ptr<Node> node;  ///< Null once it has ended.
  std::optional<int> exit_code;
  TimePoint paused_until;
  TimePoint cut_until;
  TimePoint wake = TimePoint::max();
  LeaseId lease = 0;
  bool poll_is_due = false;

  // Its watches: how far it has read the histories.
  int epoch = -1;
  std::size_t shared_read = 0;
  bool watches_inbox = false;
  std::optional<std::size_t> inbox_read;
  bool catch_up_is_due = false;

  StatePtr running;            ///< The roster whose workers run here.
  bool keeps_workers = false;  ///< They live on between generations.
  int preparations = 0;
  std::int64_t last_generation = 0;
  std::vector<int> last_ports;
};

inline void require(bool holds, const char* invariant) {
  if (!holds) throw std::logic_error(invariant);
}

class World {
 public:
  World(std::uint64_t seed, Setup setup);
  virtual ~World() = default;

  void run_for(Duration duration);
  int below(int bound) { return static_cast<int>(random_() % static_cast<unsigned>(bound)); }
  Duration up_to(Duration bound) { return Duration(random_() % (bound.count() + 1)); }

  void start(int machine);
  void crash(int machine);
  void send(int machine, Event event);
  void pause(int machine, Duration duration);
  void cut_off(int machine, Duration duration);
  /// The store answers nobody. Afterwards its leases are extended, as by an election, or run out.
  void stall_store(Duration duration, bool extend_leases);
  void command(Command command);
  void set_unreliability(double share) { setup_.unreliability = share; }

  /// The machine's last process, or null.
  [[nodiscard]] const Process* process_on(int machine) const;
  [[nodiscard]] const FakeStore& store() const { return store_; }
  [[nodiscard]] std::int64_t requests_but_refreshes() const { return requests_; }

  /// Whether every pause, cut and stall was over so long ago that all leases have felt it.
  [[nodiscard]] bool is_calm() const { return now_ > disturbed_until_ + setup_.policy.lease; }

 protected:
  // For a subclass that models the workers themselves.
  virtual std::optional<int> offer_workers(Process& /*process*/, bool /*is_live*/) { return {}; }
  virtual void on_effect(Process& /*process*/, const Effect& /*effect*/) {}
  virtual void on_end(Process& /*process*/) {}

  struct Scheduled {
    TimePoint time;
    std::int64_t order;
    std::function<void()> action;
    bool operator<(const Scheduled& other) const {
      return std::tie(time, order) > std::tie(other.time, other.order);
    }
  };

  void after(Duration delay, std::function<void()> action);
  /// Once the process is not paused, and only if it is still alive.
  void on(Process& process, Duration delay, std::function<void()> action);
  bool by_chance(double share) { return static_cast<double>(random_() % 10000) < share * 10000; }
  Duration latency();
  [[nodiscard]] bool store_is_up() const;
  [[nodiscard]] bool reaches_store(const Process& process) const;
  void note(const Process& process, const std::string& text) const;

  void deliver(Process& process, Event event);
  void poll(Process& process);
  void perform(Process& process, const Effect& any);
  void request(Process& process, const Effect& effect, Request kind);
  void end(Process& process);
  void lose_workers(Process& process);
  void tick();
  void notify_watchers();
  void schedule_catch_up(Process& process);
  void catch_up(Process& process);

  void check_start(Process& process, const effect::StartWorkers& start);
  void check_commit(const StatePtr& before, const StatePtr& after);

  std::mt19937_64 random_;
  Setup setup_;
  TimePoint now_ = TimePoint() + 1h;
  std::priority_queue<Scheduled> decision_;
  std::int64_t scheduled_ = 0;
  FakeStore store_;
  TimePoint stalled_until_;
  TimePoint disturbed_until_;
  std::size_t shared_told_ = 0;
  std::deque<Process> processes_;
  std::map<int, Process*> machines_;
  std::vector<Process*> inbox_watchers_;
  int last_port_ = 0;
  std::int64_t requests_ = 0;
  std::map<std::pair<int, std::int64_t>, StatePtr> rosters_;  ///< By epoch and generation.
};

}  // namespace convoy::simulation
