#include "launch/supervise/fork_server.h"

#include <sys/mman.h>
#include <unistd.h>

#include <csignal>

#include "base/error.h"
#include "base/json.h"
#include "base/local_socket.h"

namespace convoy::launch {
namespace {

constexpr Duration kTimeToImport = 120s;
constexpr Duration kTimeToAnswer = 5s;
constexpr const char* kRecordVariable = "CONVOY_IMPORT_RECORD";
constexpr const char* kHooksVariable = "CONVOY_INSTALL_TORCH_HOOKS";

/// Variables that the launcher sets, and that libraries may read: a worker in which one of them
/// differs from the fork server's starts cold.
constexpr std::array kCommonVariables{"OMP_NUM_THREADS",     "TORCH_NCCL_ASYNC_ERROR_HANDLING",
                                      "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE",
                                      "CONVOY_JOB_ID",       "PADDLE_LOG_DIR"};
/// Per-worker variables that the first worker's plan may lack.
constexpr std::array kFurtherVariables{protocol::kChannelVariable,
                                       kRecordVariable,
                                       kHooksVariable,
                                       "CONVOY_JOINER",
                                       "GLOO_SOCKET_IFNAME",
                                       "PADDLE_BACKUP_ENV_PATH",
                                       "CONVOY_REPLACES_A_TRAINER"};

Fd file_in_memory(const char* name, std::string_view bytes) {
  Fd file(::memfd_create(name, MFD_CLOEXEC));
  if (!file || !write_all(file.get(), bytes)) fail_errno("cannot prepare warm restarts");
  return file;
}

/// Where other processes can open one of the launcher's descriptors.
std::string path_of(const Fd& file) { return concat("/proc/", ::getpid(), "/fd/", file.get()); }

}  // namespace

ForkServer::ForkServer(net::Loop& loop, Reaper& reaper, Logs& logs, const JobSpec& spec,
                       std::function<void()> on_change)
    : loop_(loop),
      reaper_(reaper),
      logs_(logs),
      spec_(spec),
      on_change_(std::move(on_change)),
      timer_(loop) {
  command_ = as_python_command(spec.command, spec.environment);
  if (!command_) return;
  archive_ = file_in_memory("convoy-python", python_archive());
  if (!spec.has_warm_restarts) state_ = State::kGone;
  for (int count = 0; count < std::clamp(spec.workers, 1, 2); ++count)
    records_.push_back(file_in_memory("convoy-imports", ""));
}

void ForkServer::launch(const WorkerPlan& model) {
  if (!command_ || state_ != State::kNotStarted) return;
  state_ = State::kRunning;
  WorkerPlan plan{.role = Role::kForkServer,
                  .label = "fork server",
                  .log_name = "convoy/fork-server.log",
                  .command = command_->words,
                  .variables = model.variables};
  plan.command.resize(command_->script_index);
  plan.command.insert(plan.command.end(),
                      {"-c", concat("import sys; sys.path[:] = ['", path_of(archive_),
                                    "', *filter(None, sys.path)]; "
                                    "from _convoy_warm.server import main; main()")});
  // A library that joins the job at its import then fails, and does not take a worker's place.
  for (const char* name : {"RANK", "PADDLE_TRAINER_ID"}) plan.variables[name] = "-1";
  const auto start = [&](const protocol::ProcessSpec& server, const Fd& /*out*/, const Fd& err) {
    auto [ours, theirs] = local_socket_pair();
    socket_ = std::move(ours);
    const protocol::ProcessSpec worker{command_->words, server.environment};
    send_local(socket_.get(), settings_for(model), {worker.write().get()});
    return reaper_.spawn(server, theirs, err);
  };
  try {
    process_.emplace(loop_, logs_, std::move(plan), spec_.environment, start, [](auto&, auto&) {});
  } catch (const Error& error) {
    return give_up(concat("could not be started: ", error.what()));
  }
  reaper_.keep(process_->pid());
  watch_.emplace(loop_, socket_.get(), [this] { read_message(); });
}

std::string ForkServer::settings_for(const WorkerPlan& model) const {
  std::vector<std::string> per_worker(kFurtherVariables.begin(), kFurtherVariables.end());
  for (const auto& [name, value] : model.variables) {
    if (!spec_.extra.contains(name) && std::ranges::count(kCommonVariables, name) == 0)
      per_worker.push_back(name);
  }
  const nlohmann::json settings{{"records", {path_of(records_.front()), path_of(records_.back())}},
                                {"preload", spec_.preload},
                                {"launcher", ::getpid()},
                                {"per_worker", per_worker},
                                {"script_index", command_->script_index}};
  return json_text(settings);
}

void ForkServer::read_message() {
  if (!is_readable(socket_.get())) return;
  const std::optional<LocalMessage> message = receive_local(socket_.get());
  if (!message) {
    process_->catch_up();
    const std::string evidence = process_->failure("").evidence;
    return give_up("has ended" + (evidence.empty() ? "" : ":\n" + evidence));
  }
  // Anything else is what a wrapper around Python has printed.
  const std::string& text = message->bytes;
  if (text == "hurrying" && state_ == State::kHurrying)
    timer_.after(kTimeToImport, [this] { set_ready(); });
  if (text == "ready" && state_ == State::kHurrying) set_ready();
  if (text.starts_with("debug ")) logs_.say(LogLevel::kDebug, "the fork server" + text.substr(5));
  if (text.starts_with("warning "))
    logs_.say(LogLevel::kWarning, "warning: the fork server" + text.substr(7));
}

bool ForkServer::prepare() {
  if (state_ == State::kRunning) {
    state_ = State::kHurrying;
    send_local(socket_.get(), "hurry");  // If the server is gone, the watch reports that.
    timer_.after(kTimeToAnswer, [this] { kill_silent_server(); });
  }
  return state_ != State::kHurrying;
}

void ForkServer::set_ready() {
  timer_.cancel();
  state_ = State::kReady;
  on_change_();
  if (state_ == State::kReady) state_ = State::kRunning;
}

void ForkServer::kill_silent_server() {
  ::kill(-process_->pid(), SIGKILL);
  give_up("does not answer");
}

void ForkServer::give_up(const std::string& reason) {
  state_ = State::kGone;
  watch_.reset();
  socket_.reset();
  reaper_.keep(0);
  logs_.say(LogLevel::kWarning,
            "warning: workers will start cold, since the fork server " + reason);
  timer_.after(0s, on_change_);
}

Worker::Starter ForkServer::starter_for(const WorkerPlan& plan) {
  was_last_warm_ = false;
  if (!command_ || (plan.role != Role::kWorker && plan.role != Role::kServer))
    return Worker::by_exec(reaper_);
  const bool is_recorded = plan.role == Role::kWorker && state_ != State::kGone &&
                           (plan.local_index == 0 || plan.local_index == spec_.workers - 1);
  const std::string record = is_recorded ? path_of(records_[plan.local_index == 0 ? 0 : 1]) : "";
  const bool has_hooks = plan.role == Role::kWorker && spec_.has_torch_hooks;
  return [this, record, has_hooks](protocol::ProcessSpec spec, const Fd& out, const Fd& err) {
    if (!record.empty()) spec.environment[kRecordVariable] = record;
    if (has_hooks) spec.environment[kHooksVariable] = "1";
    if (const auto pid = state_ == State::kReady ? fork(spec, out, err) : std::nullopt) {
      was_last_warm_ = true;
      return *pid;
    }
    if (!record.empty() || has_hooks) {
      std::string& path = spec.environment["PYTHONPATH"];
      path = path_of(archive_) + (path.empty() ? "" : ':' + path);
    }
    return reaper_.spawn(spec, out, err);
  };
}

std::optional<pid_t> ForkServer::fork(protocol::ProcessSpec spec, const Fd& out, const Fd& err) {
  const std::optional<PythonCommand> command = as_python_command(spec.command, spec_.environment);
  if (!command || command->script_index != command_->script_index) return std::nullopt;
  spec.command = command->words;
  // A parameter server lacks torchrun's variables, which the imported libraries may have read.
  const Environment& imported_with = process_->plan().variables;
  for (const char* name : kCommonVariables) {
    if (const auto found = imported_with.find(name); found != imported_with.end())
      spec.environment.insert(*found);
  }
  auto [child, theirs] = local_socket_pair();
  send_local(socket_.get(), "fork", {theirs.get(), spec.write().get(), out.get(), err.get()});
  theirs.reset();
  if (!wait_readable(child.get(), Clock::now() + kTimeToAnswer)) {
    kill_silent_server();
    return std::nullopt;
  }
  const std::optional<LocalMessage> answer = receive_local(child.get());
  const auto pid = static_cast<pid_t>(parse_integer(answer ? answer->bytes : "").value_or(0));
  if (!reaper_.adopt(pid)) {
    logs_.say(LogLevel::kDebug,
              "a worker starts cold, since its variables differ from the fork server's, or a file "
              "beside its script has the name of a library");
    return std::nullopt;
  }
  send_local(child.get(), "!");  // If the child has died just now, its exit is the worker's.
  return pid;
}

}  // namespace convoy::launch
