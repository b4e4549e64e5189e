#include "launch/cluster/local_jobs.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "base/error.h"
#include "base/local_socket.h"
#include "base/wire.h"

namespace convoy::launch {
namespace {

/// A stopped launcher must not use up the time of a command that means another job.
constexpr Duration kTimeToGreet = 3s;
constexpr int kLocalVersion = 1;
constexpr std::size_t kMostCallers = 64;

std::string socket_prefix() { return concat("convoy-job-", ::geteuid(), '-'); }

std::string encode_store(const StoreSpec& store) {
  WireWriter writer;
  writer.integer(static_cast<int>(store.kind)).count(store.endpoints.size());
  for (const net::Endpoint& endpoint : store.endpoints)
    writer.text(endpoint.host).integer(endpoint.port);
  writer.text(store.token).text(store.user).text(store.password).flag(store.tls.has_value());
  if (store.tls) {
    for (const std::string& file : {store.tls->authority, store.tls->certificate, store.tls->key})
      writer.text(file.empty() ? "" : std::filesystem::absolute(file).string());
  }
  return writer.bytes();
}

StoreSpec decode_store(std::string_view bytes) {
  WireReader reader(bytes);
  StoreSpec store{.kind = static_cast<StoreSpec::Kind>(reader.integer())};
  for (auto left = reader.count(); left > 0; --left)
    store.endpoints.push_back({reader.text(), static_cast<int>(reader.integer())});
  for (std::string* text : {&store.token, &store.user, &store.password}) *text = reader.text();
  if (reader.flag()) {
    net::TlsFiles& tls = store.tls.emplace();
    for (std::string* file : {&tls.authority, &tls.certificate, &tls.key}) *file = reader.text();
  }
  return store;
}

std::set<std::string> listening_launchers() {
  std::set<std::string> names;
  const std::string mark = " @" + socket_prefix();
  std::ifstream sockets("/proc/net/unix");
  for (std::string line; std::getline(sockets, line);) {
    if (const std::size_t at = line.find(mark); at != std::string::npos)
      names.insert(line.substr(at + 2));
  }
  return names;
}

bool is_same_directory(const std::string& one, const std::string& other) {
  std::error_code missing;
  return std::filesystem::equivalent(one, other, missing);
}

}  // namespace

LocalJobServer::LocalJobServer(net::Loop& loop, const JobSpec& spec, const std::string& node_id,
                               std::function<StoreSpec()> open_store)
    : loop_(loop),
      open_store_(std::move(open_store)),
      greeting_(WireWriter()
                    .integer(kLocalVersion)
                    .text(spec.terms.job_id)
                    .text(spec.logs.directory)
                    .text(spec.store.endpoints.empty() ? node_id
                                                       : net::to_string(spec.store.endpoints[0]))
                    .bytes()),
      listener_(listen_local(socket_prefix() + random_hex(16))),
      listener_watch_(loop, listener_.get(), [this] { greet(); }) {}

void LocalJobServer::greet() {
  while (Fd socket = accept_local(listener_.get())) {
    if (callers_.size() >= kMostCallers) callers_.pop_front();
    send_local(socket.get(), greeting_);
    const auto caller = callers_.emplace(callers_.end());
    caller->socket = std::move(socket);
    caller->watch.emplace(loop_, caller->socket.get(), [this, caller] {
      if (!is_readable(caller->socket.get())) return;
      if (receive_local(caller->socket.get())) send_store(caller->socket);
      callers_.erase(caller);
    });
  }
}

void LocalJobServer::send_store(const Fd& caller) {
  try {
    send_local(caller.get(), encode_store(open_store_()));
  } catch (const Error&) {
    return;  // The command reports that no answer came. The job must go on.
  }
}

std::vector<LocalJob> find_local_jobs(const std::string& job_id, const std::string& log_directory) {
  std::vector<Fd> sockets;
  for (const std::string& name : listening_launchers()) {
    if (Fd socket = connect_local(name)) sockets.push_back(std::move(socket));
  }
  const TimePoint deadline = Clock::now() + kTimeToGreet;
  std::vector<LocalJob> jobs;
  for (Fd& socket : sockets) {
    const int pid = process_behind(socket.get());
    if (!wait_readable(socket.get(), deadline)) {
      // It may be the job that the user means, so the command must not take another for the only
      // one.
      if (job_id.empty() && log_directory.empty())
        jobs.push_back({.pid = pid, .store = concat(pid)});
      continue;
    }
    const std::optional<LocalMessage> greeting = receive_local(socket.get());
    if (!greeting) continue;
    WireReader reader(greeting->bytes);
    if (reader.integer() != kLocalVersion) continue;
    LocalJob job{std::move(socket), pid, reader.text(), reader.text(), reader.text()};
    const bool is_known = std::ranges::any_of(jobs, [&job](const LocalJob& other) {
      return other.store == job.store && other.job_id == job.job_id;
    });
    if (!is_known && (job_id.empty() || job_id == job.job_id) &&
        (log_directory.empty() || is_same_directory(log_directory, job.log_directory)))
      jobs.push_back(std::move(job));
  }
  return jobs;
}

StoreSpec store_of(const LocalJob& job, TimePoint deadline) {
  if (job.socket && send_local(job.socket.get(), "?") &&
      wait_readable(job.socket.get(), deadline)) {
    if (const auto answer = receive_local(job.socket.get())) return decode_store(answer->bytes);
  }
  fail(ErrorKind::kTimeout, "the job's launcher, process ", job.pid, ", does not answer");
}

}  // namespace convoy::launch
