#include "simulation/world.h"

#include <cstdio>
#include <set>
#include <utility>

#include "base/overloaded.h"
#include "base/text.h"

namespace convoy::simulation {
namespace {

constexpr Duration kRequestTimeout = 1s;
constexpr Duration kTick = 500ms;  // How often etcd looks for leases that have run out.

}  // namespace

World::World(std::uint64_t seed, Setup setup)
    : random_(seed), setup_(setup), store_(setup.policy.lease) {
  tick();
}

void World::after(Duration delay, std::function<void()> action) {
  decision_.push({now_ + delay, ++scheduled_, std::move(action)});
}

void World::on(Process& process, Duration delay, std::function<void()> action) {
  after(delay, [this, &process, action = std::move(action)]() mutable {
    if (!process.node) return;
    process.paused_until > now_ ? on(process, process.paused_until - now_, std::move(action))
                                : action();
  });
}

void World::run_for(Duration duration) {
  const TimePoint end = now_ + duration;
  while (!decision_.empty() && decision_.top().time <= end) {
    now_ = decision_.top().time;
    const auto action = std::move(const_cast<Scheduled&>(decision_.top()).action);
    decision_.pop();
    action();
  }
  now_ = end;
}

Duration World::latency() { return 200us + up_to(by_chance(setup_.unreliability) ? 3s : 2ms); }

const Process* World::process_on(int machine) const {
  return machines_.contains(machine) ? machines_.at(machine) : nullptr;
}

bool World::store_is_up() const {
  const Process* host = setup_.embedded ? process_on(0) : nullptr;
  return now_ >= stalled_until_ &&
         (!setup_.embedded || (host != nullptr && host->node && host->paused_until <= now_));
}

bool World::reaches_store(const Process& process) const {
  if (!store_is_up()) return false;
  if (!setup_.embedded) return process.cut_until <= now_;
  return process.machine == 0 || std::max(process.cut_until, process_on(0)->cut_until) <= now_;
}

void World::note(const Process& process, const std::string& text) const {
  if (!setup_.trace) return;
  std::printf("%9.3f %s: %s\n", std::chrono::duration<double>(now_ - TimePoint() - 1h).count(),
              process.id.c_str(), text.c_str());
}

void World::start(int machine) {
  if (process_on(machine) != nullptr && process_on(machine)->node) return;
  Process& process = processes_.emplace_back();
  process.machine = machine;
  process.id = concat('m', machine, '.', processes_.size());
  const bool hosts = setup_.embedded && machine == 0;
  if (hosts) store_.wipe();
  const NodeRecord record{
      .member = {.id = process.id, .name = concat('m', machine), .workers = setup_.workers},
      .terms = {"job", "collective", setup_.nodes},
      .hosts_store = hosts};
  process.node = std::make_unique<Node>(record, setup_.policy, hosts || !setup_.embedded, now_);
  machines_[machine] = &process;
  note(process, "starts");
  poll(process);
  schedule_catch_up(process);
}

void World::crash(int machine) {
  if (process_on(machine) == nullptr || !process_on(machine)->node) return;
  note(*machines_[machine], "crashes");
  end(*machines_[machine]);
}

void World::end(Process& process) {
  // The embedded store sees the connection close.
  if (setup_.embedded && process.machine != 0 && reaches_store(process))
    store_.revoke(process.lease);
  process.node.reset();
  on_end(process);
  lose_workers(process);
  notify_watchers();
}

void World::lose_workers(Process& process) {
  const StatePtr roster = std::exchange(process.running, nullptr);
  if (!roster || !setup_.workers_need_peers) return;
  for (const auto& entry : machines_) {
    Process& peer = *entry.second;
    on(peer, 2s, [this, &peer, roster] {
      if (!peer.running || peer.running->generation != roster->generation) return;
      deliver(peer, event::WorkersFailed{{.summary = "lost a peer", .bystander = true}});
    });
  }
}

void World::send(int machine, Event event) {
  if (process_on(machine) == nullptr) return;
  Process& process = *machines_[machine];
  on(process, 0s, [this, &process, event = std::move(event)] {
    if (!process.running && !std::holds_alternative<event::Signalled>(event)) return;
    note(process, concat("gets event ", event.index()));
    deliver(process, event);
  });
}

void World::pause(int machine, Duration duration) {
  if (process_on(machine) == nullptr) return;
  note(*machines_[machine], "pauses for " + seconds_text(duration));
  disturbed_until_ = std::max(disturbed_until_, now_ + duration);
  machines_[machine]->paused_until = std::max(machines_[machine]->paused_until, now_ + duration);
}

void World::cut_off(int machine, Duration duration) {
  if (process_on(machine) == nullptr) return;
  note(*machines_[machine], "is cut off for " + seconds_text(duration));
  disturbed_until_ = std::max(disturbed_until_, now_ + duration);
  machines_[machine]->cut_until = now_ + duration;
}

void World::stall_store(Duration duration, bool extend_leases) {
  note({.id = "store"}, "stalls for " + seconds_text(duration));
  disturbed_until_ = std::max(disturbed_until_, now_ + duration);
  stalled_until_ = std::max(stalled_until_, now_ + duration);
  if (extend_leases) store_.extend_leases(stalled_until_);
}

void World::command(Command command) {
  if (!store_.state.state || !store_is_up()) return;
  note({.id = "user"}, concat("sends command ", static_cast<int>(command.kind), ' ',
                              command.node_id, ' ', to_string(command.nodes)));
  command.run = store_.state.state->run;
  store_.add_command(command);
  notify_watchers();
}

void World::tick() {
  if (store_is_up()) store_.expire(now_);
  notify_watchers();
  after(kTick, [this] { tick(); });
}

void World::deliver(Process& process, Event event) {
  process.node->handle(std::move(event), now_);
  if (std::exchange(process.poll_is_due, true)) return;
  // A leader that is busy takes many events at once.
  on(process, process.watches_inbox ? 1ms : 0ms, [this, &process] { poll(process); });
}

void World::poll(Process& process) {
  process.poll_is_due = false;
  for (const Effect& effect : process.node->poll(now_)) {
    perform(process, effect);
    on_effect(process, effect);
  }
  if (!process.node) return;
  const TimePoint wake = process.node->wake_time();
  require(wake > now_, "a node asks to be polled again at once, for ever");
  if (wake >= process.wake && process.wake > now_) return;
  process.wake = wake;
  if (wake == TimePoint::max()) return;
  on(process, wake - now_, [this, &process, wake] {
    if (process.wake == wake) poll(process);
  });
}

void World::perform(Process& process, const Effect& any) {
  const auto soon = [&](Duration delay, Event event) {
    on(process, delay, [this, &process, event = std::move(event)] { deliver(process, event); });
  };
  std::visit(Overloaded{[&](const effect::Grant&) { request(process, any, Request::kGrant); },
                        [&](const effect::Refresh&) { request(process, any, Request::kRefresh); },
                        [&](const effect::Publish&) { request(process, any, Request::kPublish); },
                        [&](const effect::Campaign&) { request(process, any, Request::kCampaign); },
                        [&](const effect::Propose&) { request(process, any, Request::kPropose); },
                        [&](const effect::Release&) { request(process, any, Request::kRelease); },
                        [&](const effect::WatchInbox& watch) {
                          process.watches_inbox = watch.on;
                          process.inbox_read.reset();
                          std::erase(inbox_watchers_, &process);
                          if (watch.on) inbox_watchers_.push_back(&process);
                          schedule_catch_up(process);
                        },
                        [&](const effect::Prepare& prepare) {
                          require(!process.running, "a node prepares while its workers run");
                          ++process.preparations;
                          soon(latency() + (process.keeps_workers ? 0s : setup_.newcomer_check),
                               event::Prepared{{++last_port_},
                                               by_chance(setup_.unreliability) ? "ill" : "",
                                               offer_workers(process, prepare.is_live)});
                        },
                        [&](const effect::StartWorkers& start) {
                          check_start(process, start);
                          if (setup_.enters_loop && !start.state->is_live)
                            soon(latency(), event::WorkersInLoop{});
                          if (setup_.workers_relaunch && start.state->is_live)
                            soon(latency(), event::RegroupNeeded{});
                        },
                        [&](const effect::CancelJoiners&) {
                          require(process.keeps_workers, "a node has no joiners to cancel");
                        },
                        [&](const effect::StopWorkers& stop) {
                          require(process.running != nullptr || process.keeps_workers,
                                  "a node stops workers that it does not have");
                          process.keeps_workers = stop.keep;
                          lose_workers(process);
                          soon(latency(), event::WorkersStopped{});
                        },
                        [&](const effect::Say& say) { note(process, say.text); },
                        [&](const effect::Exit& exit) {
                          require(!process.running && !process.keeps_workers,
                                  "a node exits while its workers run");
                          note(process, concat("exits with ", exit.code));
                          process.exit_code = exit.code;
                          end(process);
                        }},
             any);
}

/// A request may be lost, carried out late or twice, or carried out with its answer lost.
void World::request(Process& process, const Effect& effect, Request kind) {
  if (kind != Request::kRefresh) ++requests_;
  const auto answered = std::make_shared<bool>(false);
  const auto answer = [this, &process, answered](Duration delay, event::Answered outcome) {
    on(process, delay, [this, &process, answered, outcome] {
      if (std::exchange(*answered, true)) return;
      if (outcome.request == Request::kGrant && outcome.answer == Answer::kDone)
        process.lease = outcome.value;
      if (outcome.answer == Answer::kUnknown) deliver(process, event::StoreTrouble{"the store"});
      deliver(process, outcome);
    });
  };
  answer(kRequestTimeout, {kind, Answer::kUnknown});
  for (int copies = by_chance(setup_.unreliability) ? below(3) : 1; copies > 0; --copies) {
    after(latency(), [this, &process, effect, answer, epoch = store_.epoch] {
      if (!reaches_store(process) || epoch != store_.epoch) return;
      const StatePtr before = store_.state.state;
      const event::Answered outcome = store_.apply(process.id, effect, now_);
      check_commit(before, store_.state.state);
      if (!by_chance(setup_.unreliability)) answer(latency(), outcome);
      notify_watchers();
    });
  }
}

void World::notify_watchers() {
  for (Process* leader : inbox_watchers_) {
    if (leader->inbox_read != store_.inbox_history.size()) schedule_catch_up(*leader);
  }
  const std::size_t news = store_.shared_history.size() + store_.epoch;
  if (std::exchange(shared_told_, news) == news) return;
  for (const auto& [machine, process] : machines_) schedule_catch_up(*process);
}

void World::schedule_catch_up(Process& process) {
  if (!process.node || std::exchange(process.catch_up_is_due, true)) return;
  on(process, reaches_store(process) ? latency() : 250ms, [this, &process] {
    process.catch_up_is_due = false;
    reaches_store(process) ? catch_up(process) : schedule_catch_up(process);
  });
}

void World::catch_up(Process& process) {
  // The embedded store keeps no history, and etcd's may be compacted.
  if (std::exchange(process.epoch, store_.epoch) != store_.epoch ||
      by_chance(setup_.unreliability)) {
    deliver(process, store_.state);
    deliver(process, store_.leader);
    process.shared_read = store_.shared_history.size();
    process.inbox_read.reset();
  }
  while (process.shared_read < store_.shared_history.size()) {
    std::visit([&](const auto& seen) { deliver(process, seen); },
               store_.shared_history[process.shared_read++]);
  }
  if (!process.watches_inbox) return;
  if (!process.inbox_read) {
    deliver(process, store_.inbox_snapshot());
    process.inbox_read = store_.inbox_history.size();
  }
  while (*process.inbox_read < store_.inbox_history.size())
    deliver(process, store_.inbox_history[(*process.inbox_read)++]);
}

void World::check_start(Process& process, const effect::StartWorkers& start) {
  const JobState& state = *start.state;
  const Member& self = state.roster.at(start.rank);
  require(self.id == process.id, "a node starts at another's rank");
  require(!process.running, "a node starts workers beside its old ones");
  require(state.generation > process.last_generation,
          "a node runs a generation twice, or goes back");
  require(self.ports != process.last_ports, "a node uses its ports twice");
  require(state.is_live || !process.keeps_workers, "a node starts afresh beside kept workers");
  process.keeps_workers = state.is_live;
  process.running = start.state;
  process.last_generation = state.generation;
  process.last_ports = self.ports;
}

void World::check_commit(const StatePtr& before, const StatePtr& after) {
  if (!after) rosters_.clear();  // The job id is free again.
  if (!after || after == before) return;
  note({.id = "store"}, concat("run ", after->run, " generation ", after->generation, " phase ",
                               static_cast<int>(after->phase), ": ", after->reason));
  if (after->phase != Phase::kRunning) return;
  const auto [known, is_new] = rosters_.emplace(std::pair(store_.epoch, after->generation), after);
  require(known->second->roster == after->roster, "two rosters share a number");
  if (!is_new) return;

  const auto size = std::ssize(after->roster);
  require(size >= (after->is_live ? 1 : after->nodes.min) && size <= after->nodes.max,
          "a roster is outside the range");
  std::set<std::string> ids;
  for (const Member& member : after->roster)
    require(ids.insert(member.id).second, "a node has two ranks");
  if (!before || before->run != after->run) return;
  for (int rank = 0; rank < std::min(size, std::ssize(before->roster)); ++rank) {
    const std::string& id = before->roster[rank].id;
    require(!ids.contains(id) || after->roster[rank].id == id, "a survivor has lost its rank");
  }
}

}  // namespace convoy::simulation
