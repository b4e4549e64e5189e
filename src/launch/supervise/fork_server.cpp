#include "launch/supervise/fork_server.h"

#include <algorithm>

#include "base/local_socket.h"
#include "base/system.h"
#include "base/text.h"

namespace convoy::launch {
namespace {

constexpr Duration kTimeToImport = 120s;
constexpr Duration kTimeToFork = 5s;

WorkerPlan fork_server_plan(const WorkerPlan& model, const JobSpec& spec) {
  WorkerPlan plan{
      .role = Role::kForkServer,
      .label = "fork server",
      .log_name = "convoy/fork-server.log",
      .command = {model.command[0], "-u", "-c", "from convoy._fork_server import serve; serve()"},
      .variables = model.variables};
  plan.command.insert(plan.command.end(), spec.preload.begin(), spec.preload.end());
  return plan;
}

}  // namespace

ForkServer::ForkServer(net::Loop& loop, Reaper& reaper, Logs& logs, const JobSpec& spec,
                       const WorkerPlan& model, std::function<void()> on_change)
    : reaper_(reaper),
      logs_(logs),
      spec_(spec),
      on_change_(std::move(on_change)),
      patience_(loop),
      process_(loop, logs, fork_server_plan(model, spec), spec.environment, Worker::by_exec(reaper),
               [this](Worker&, Report& report) { on_message(report); }) {
  patience_.after(kTimeToImport, on_change_);
}

bool ForkServer::suits(const WorkerPlan& plan) {
  const std::vector<std::string>& words = plan.command;
  return words.size() > 2 && words[1] == "-u" &&
         words[0].find("python", words[0].rfind('/') + 1) != std::string::npos &&
         (words[2] == "-m" ? words.size() > 3 : !words[2].starts_with('-'));
}

void ForkServer::on_message(Report& report) {
  if (report.is<protocol::ForkServerReady>()) {
    orders_ = std::move(report.socket);
    order_spare();
  } else if (report.is<protocol::SpareReady>()) {
    spare_ = std::move(report.socket);
    patience_.after(0s, on_change_);
  }
}

void ForkServer::order_spare() {
  if (protocol::send(orders_, protocol::Fork{})) patience_.after(kTimeToFork, on_change_);
}

std::optional<pid_t> ForkServer::start(const protocol::ProcessSpec& spec, const Fd& out,
                                       const Fd& err) {
  const Fd spare = std::move(spare_);
  if (!spare) return std::nullopt;
  const pid_t pid = process_behind(spare.get());
  const bool is_adopted = reaper_.adopt(pid);
  // If the spare has died just now, its exit is reported as the worker's.
  if (is_adopted)
    protocol::send(spare, protocol::Start{}, {spec.write().get(), out.get(), err.get()});
  order_spare();
  return is_adopted ? std::optional(pid) : std::nullopt;
}

void ForkServer::note_end(const ExitStatus& status) {
  if (status.pid != process_.pid()) return;
  process_.note_end(status);
  orders_.reset();
  patience_.after(0s, on_change_);
  // A scheduler's stop signal may reach the fork server just before it reaches the launcher.
  const bool is_stopped = spec_.is_save_signal(shell_exit_code(status.wait_status) - 128);
  logs_.say(is_stopped ? LogLevel::kDebug : LogLevel::kWarning,
            report_of(process_.failure("this node"), "replacements will start slowly"));
}

}  // namespace convoy::launch
