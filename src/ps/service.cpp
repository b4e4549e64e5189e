#include "ps/service.h"

#include <pthread.h>

#include "base/system.h"
#include "protocol/channel.h"
#include "ps/lineage.h"

namespace convoy::ps {

Service::Service(ServiceOptions options, Parallel parallel)
    : options_(std::move(options)),
      incarnation_(random_hex(16)),
      parallel_(std::move(parallel)),
      registry_(options_.memory_limit, parallel_, options_.snapshot_limits),
      sync_(options_.grace, registry_) {}

void Service::tick() {
  sync_.tick();
  restoration_.tick();
  const std::scoped_lock lock(mutex_);
  tasks_.remove_if([](const auto& task) { return task.wait_for(0s) == std::future_status::ready; });
}

void Service::stop() {
  std::unique_lock lock(mutex_);
  std::list<std::future<void>> tasks = std::move(tasks_);
  const auto sessions = std::move(sessions_);
  lock.unlock();
  for (const std::future<void>& task : tasks) {
    while (registry_.expire_unwritten_save(), task.wait_for(10ms) != std::future_status::ready) {
    }
  }
  tasks.clear();
  sync_.stop();
  restoration_.stop();
  for (const auto& [client, session] : sessions) session->queued.clear();
}

std::shared_ptr<Service::Session> Service::admit(std::int64_t client, Partition partition) {
  const std::scoped_lock lock(mutex_);
  if (partition_.value_or(partition) != partition) {
    fail(ErrorKind::kMismatch, "this is server ", partition_->server, " of ", partition_->servers,
         " to earlier clients, not ", partition.server, " of ", partition.servers,
         ". Give all clients the same list of servers");
  }
  partition_ = partition;
  if (sessions_.size() >= kMaxSessions && !sessions_.contains(client))
    std::erase_if(sessions_, [](const auto& entry) { return entry.second.use_count() == 1; });
  std::shared_ptr<Session>& session = sessions_[client];
  if (!session) session = std::make_shared<Session>();
  return session;
}

void Service::forget(std::int64_t client) {
  const std::scoped_lock lock(mutex_);
  sessions_.erase(client);
}

bool Service::begin_loop(std::int64_t client, const std::string& directory) {
  protocol::report(protocol::Checkpointing{});  // For a launcher that has no trainers.
  const std::scoped_lock lock(mutex_);
  const auto [earlier, earlier_directory] = std::exchange(last_loop_, {client, directory});
  return earlier != client && earlier_directory == directory;
}

void Service::run_aside(std::function<void()> task) {
  auto running = std::async(std::launch::async, [task = std::move(task)]() mutable {
    ::pthread_setname_np(::pthread_self(), "convoy-aside");
    std::exchange(task, nullptr)();  // The task owns a connection, which must not wait for a tick.
  });
  const std::scoped_lock lock(mutex_);
  tasks_.push_back(std::move(running));
}

void Service::note_unlogged_change() {
  const std::scoped_lock lock(offer_mutex_);
  ++unlogged_changes_;
  if (is_offered_.exchange(false)) protocol::report(protocol::Replaceable{false});
}

void Service::offer_replacement(std::int64_t changes_heard) {
  if (is_offered_) return;
  const std::scoped_lock lock(offer_mutex_);
  if (changes_heard == unlogged_changes_ && !is_offered_.exchange(true))
    protocol::report(protocol::Replaceable{true});
}

void Service::restore(const ReplayOffer& offer, Partition partition) {
  if (offer.stored.empty()) return;
  const checkpoint::Directory directory = options_.open(offer.directory);
  const std::optional<checkpoint::Id> id = save_with_stamp(directory, offer.stored);
  if (!id) fail(ErrorKind::kSystem, "the last save is no longer in ", offer.directory);
  const std::size_t rows =
      registry_.stage(directory, chain_of(directory, *id), offer.stored, false, partition).rows;
  registry_.adopt(Adoption::kRestore);
  notify(concat("this server has loaded its ", counted(static_cast<std::int64_t>(rows), "row"),
                " of step ", id->step, ", and the trainers send it the steps since"));
}

}  // namespace convoy::ps
