#include "train/embedding/embedding_session.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/embedding_bag.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include "base/system.h"
#include "base/warn_once.h"
#include "ps/client_state.h"
#include "ps/role.h"
#include "ps/server.h"
#include "telemetry/time_accounting.h"
#include "train/comm/group_membership.h"
#include "train/comm/placement.h"
#include "train/compat/autograd_hooks.h"
#include "train/embedding/table_saves.h"
#include "train/reduce/reducer.h"

namespace convoy::train {
namespace {

// Never destroyed: hooks and threads may use it to the very end.
std::atomic<EmbeddingSession*> the_session = nullptr;

EmbeddingSession& open_session(const ps::ClientOptions& options) {
  the_session = new EmbeddingSession(options);
  std::atexit([] { leave_servers(); });
  ::pthread_atfork(nullptr, nullptr, [] { the_session.load()->client().state().links.abandon(); });
  return *the_session;
}

bool is_under_float16_autocast() {
  return std::ranges::any_of(std::array{at::kCPU, at::kCUDA, at::kXPU, at::kPrivateUse1},
                             [](at::DeviceType device) {
                               return at::autocast::is_autocast_enabled(device) &&
                                      at::autocast::get_autocast_dtype(device) == at::kHalf;
                             });
}

}  // namespace

void join_servers(std::chrono::milliseconds timeout) {
  const Environment environment = current_environment();
  const std::vector<std::string> servers = ps::listed_servers(environment);
  if (the_session != nullptr || servers.empty() || ps::is_server(environment)) return;
  const Placement placement = read_placement(environment);
  open_session({servers, std::nullopt, timeout, placement.world_size, placement.rank});
}

void leave_servers(bool has_failed) {
  EmbeddingSession* session = EmbeddingSession::find();
  if (session == nullptr || !session->client().state().links.is_owner()) return;
  try {
    if (has_failed) {
      const auto turn = session->client().state().turn();
      session->client().state().links.abandon();
    }
    session->client().close();
  } catch (const Error& error) {
    notify(concat("the last steps did not reach the servers: ", error.what()));
  }
}

void run_server(const ps::ServerOptions& options) {
  const Environment environment = current_environment();
  if (!ps::is_server(environment))
    fail_invalid("this process is a trainer. Call run_server only where job.is_server");
  ps::serve(ps::own_endpoint(environment), ps::token_in(environment), options);
}

bool meet_at_servers() {
  EmbeddingSession* session = EmbeddingSession::find();
  if (session == nullptr) return false;
  const telemetry::CommunicationScope waiting;
  session->client().barrier();
  session->note_change();
  return true;
}

EmbeddingSession* EmbeddingSession::find() { return the_session; }

EmbeddingSession& EmbeddingSession::get() {
  if (EmbeddingSession* session = find()) return *session;
  const Environment environment = current_environment();
  if (ps::is_server(environment)) {
    fail_invalid("this process is a parameter server. Before it builds a model, the script needs: ",
                 "if job.is_server, call job.run_server() and return");
  }
  if (read_placement(environment).world_size > 1) {
    fail_invalid("this job has no parameter servers. Start it with `convoy run --server_num N ",
                 "--trainer_num M`");
  }
  if (is_saving_loop_running())
    fail_invalid("make the first table before job.epochs, which could not save it otherwise");
  const std::string token = random_hex(32);
  const auto* server = new ps::Server({"127.0.0.1", 0}, token);
  return open_session({.servers = {concat("127.0.0.1:", server->port())}, .token = token});
}

at::Tensor keys_on_host(const at::Tensor& keys) {
  if (!at::isIntegralType(keys.scalar_type(), false))
    fail_invalid("keys must be integers, not ", c10::toString(keys.scalar_type()));
  const bool is_unsigned = keys.scalar_type() == at::kUInt64;
  return (is_unsigned ? keys.view(at::kLong) : keys).to(at::kCPU, at::kLong).contiguous();
}

at::Tensor floats_on_host(const at::Tensor& values) {
  return (values.is_sparse() ? values.to_dense() : values)
      .detach()
      .to(at::kCPU, at::kFloat)
      .contiguous();
}

void EmbeddingSession::create_table(const std::string& table, std::int64_t dim,
                                    const ps::TableOptions& options) {
  const std::string spec = ps::Spec(table, dim, 0, options).encode();
  note_optimizer(table, options);
  const std::scoped_lock lock(mutex_);
  const auto earlier = specs_.find(table);
  if (earlier == specs_.end()) {
    client_.create_table(table, dim, options);
    specs_[table] = spec;
  } else if (earlier->second != spec) {
    fail_invalid("modules named '", table,
                 "' share one table, so they need the same options, but the first had ",
                 earlier->second, " and this has ", spec);
  }
}

void EmbeddingSession::note_optimizer(const std::string& table, const ps::TableOptions& options) {
  const std::scoped_lock lock(mutex_);
  if (lower_case(options.optimizer) != "sgd") adaptive_tables_.insert(table);
}

std::int64_t EmbeddingSession::version() const { return version_ + client_.state().changes; }

void EmbeddingSession::while_resuming(const std::function<void()>& load) {
  is_resuming_ = true;
  const auto end = c10::make_scope_exit([this] { is_resuming_ = false; });
  load();
}

at::Tensor EmbeddingSession::fetch(const Pull& pull) const {
  std::vector<std::int64_t> shape = pull.keys.sizes().vec();
  shape.push_back(pull.dim);
  at::Tensor rows = at::empty(shape, at::TensorOptions(at::kCPU).dtype(at::kFloat));
  client_.pull(pull.table, span_of<ps::Key>(pull.keys), span_of<float>(rows), pull.create);
  return rows;
}

void EmbeddingSession::start(Pull& pull) const {
  const auto copy = std::make_shared<Pull>(Pull{pull.table, pull.dim, pull.keys, pull.create});
  pull.changes = client_.state().changes;
  pull.rows = std::async(std::launch::async, [this, copy] { return fetch(*copy); });
}

/// Only the asynchronous mode may use rows from before this trainer's own last push.
bool EmbeddingSession::needs_fresh_rows() const { return client_.state().kind != ps::Mode::kAsync; }

bool EmbeddingSession::begin_forward(bool training) {
  if (!training || !c10::GradMode::is_enabled()) return false;
  if (GroupMembership::current() != nullptr) {
    fail_invalid("job.steps cannot repeat or drop a push to parameter servers. Use job.epochs");
  }
  if (is_under_float16_autocast()) {
    warn_once(
        "a parameter-server table is trained under float16 autocast. The servers do not undo a "
        "GradScaler's loss scale, so use bfloat16 and no scale");
  }
  const std::scoped_lock lock(mutex_);
  is_in_step_ = true;
  if (!inside_backward()) {  // Drop what a failed backward pass has left.
    sparse_.clear();
    dense_.clear();
  }
  return true;
}

void EmbeddingSession::prefetch(const std::string& table, std::int64_t dim, const at::Tensor& keys,
                                bool training) {
  Pull pull{table, dim, keys_on_host(keys).clone(), training && c10::GradMode::is_enabled()};
  const std::scoped_lock lock(mutex_);
  const auto is_of_table = [&](const Pull& other) { return other.table == table; };
  if (std::cmp_greater_equal(std::ranges::count_if(prefetches_, is_of_table), kMaxPrefetches))
    prefetches_.erase(std::ranges::find_if(prefetches_, is_of_table));
  if (!pull.create || !is_in_step_ || !needs_fresh_rows()) start(pull);
  prefetches_.push_back(std::move(pull));
}

at::Tensor EmbeddingSession::lookup(const std::string& table, std::int64_t dim,
                                    const at::Tensor& keys, bool training) {
  const telemetry::CommunicationScope waiting;
  // A copy, since the caller may change its keys before the backward pass.
  Pull pull{table, dim, keys_on_host(keys).clone(), begin_forward(training)};
  {
    const std::scoped_lock lock(mutex_);
    const auto ready = std::ranges::find_if(prefetches_, [&](const Pull& other) {
      return other.table == table && other.create == pull.create && other.keys.equal(pull.keys);
    });
    if (ready != prefetches_.end()) {
      if (ready->changes == client_.state().changes) pull.rows = std::move(ready->rows);
      prefetches_.erase(ready);
    }
  }
  const at::Tensor rows = pull.rows.valid() ? pull.rows.get() : fetch(pull);
  if (!pull.create) return rows.to(keys.device());
  rows.requires_grad_().register_hook([this, table, own = pull.keys](const at::Tensor& gradient) {
    if (!gradient.defined()) return;
    const std::scoped_lock lock(mutex_);
    sparse_.push_back({table, own, floats_on_host(gradient)});
    push_after_backward();
  });
  // Return a non-leaf copy, so that the caller may change it in place.
  return rows.to(keys.device(), at::kFloat, false, true);
}

void EmbeddingSession::add_dense(const std::string& table, std::function<at::Tensor()> gradient) {
  const std::scoped_lock lock(mutex_);
  dense_[table] = std::move(gradient);
  push_after_backward();
}

/// A callback that another callback queues runs after all that were queued during the pass. So a
/// DataParallel around a dense table's module has finished with the gradients by then.
void EmbeddingSession::push_after_backward() {
  at_end_of_backward([this] { at_end_of_backward([this] { finish_step(); }); });
}

void EmbeddingSession::refuse_pushes_from(const at::Tensor& scaled_loss) {
  if (!scaled_loss.requires_grad()) return;
  scaled_loss.register_hook([this](const at::Tensor&) { scaled_backward_ = backward_id(); });
}

void EmbeddingSession::check_push(const std::string& table) const {
  if (scaled_backward_ == backward_id() && adaptive_tables_.contains(table)) {
    warn_once("amp scales the gradients of the parameter-server table '", table,
              "'. Its optimizer cancels only a scale that stays the same, and cannot skip an "
              "overflow. Use bfloat16 with no loss scale");
  } else if (scaled_backward_ == backward_id()) {
    fail_invalid("amp scales the loss, but the parameter-server table '", table,
                 "' would take the scaled gradient as it is. Use bfloat16 with amp_configs "
                 "use_loss_scaling false, or freeze the table");
  }
  if (Reducer::is_any_accumulating()) {
    warn_once("no_sync does not hold back the parameter-server table '", table,
              "': each backward pass updates it");
  }
}

std::int64_t EmbeddingSession::pushes_so_far() {
  const EmbeddingSession* session = find();
  return session != nullptr ? session->pushes_.load() : 0;
}

void EmbeddingSession::add_module(const std::string& table, ListTensors list) {
  const std::scoped_lock lock(mutex_);
  modules_[table].push_back(std::move(list));
}

std::vector<NamedTensor> EmbeddingSession::module_tensors() {
  std::unique_lock lock(mutex_);
  const auto modules = modules_;
  lock.unlock();
  std::vector<NamedTensor> all;
  for (const auto& [table, lists] : modules) {
    for (std::size_t index = 0; index < lists.size(); ++index) {
      for (const NamedTensor& own : lists[index]())
        all.push_back({concat(table, '.', index, '.', own.name), own.tensor});
    }
  }
  return all;
}

void EmbeddingSession::finish_step() {
  std::unique_lock lock(mutex_);
  std::vector<Sparse> all = std::exchange(sparse_, {});
  const auto dense = std::exchange(dense_, {});
  if (all.empty() && dense.empty()) return;
  is_in_step_ = false;
  lock.unlock();

  all.reserve(all.size() + dense.size());
  for (const auto& [table, gradient] : dense) all.push_back({table, {}, gradient()});
  for (const Sparse& each : all) check_push(each.table);
  std::vector<ps::Client::Gradient> gradients;
  gradients.reserve(all.size());
  for (const auto& [table, keys, gradient] : all) {
    gradients.push_back(
        {table, keys.defined() ? span_of<ps::Key>(keys) : ps::Keys(), span_of<float>(gradient)});
  }
  {
    const telemetry::CommunicationScope waiting;
    client_.push(gradients);
  }
  telemetry::own_time_accounting().note_update(this);
  ++pushes_;
  ++version_;
  lock.lock();
  for (Pull& pull : prefetches_) {
    if (!pull.rows.valid() || needs_fresh_rows()) start(pull);
  }
}

void EmbeddingSession::note_change() {
  ++version_;
  const std::scoped_lock lock(mutex_);
  for (Pull& pull : prefetches_) start(pull);
}

void check_bag_mode(const std::string& mode) {
  if (mode != "sum" && mode != "mean" && mode != "max")
    fail_invalid("a bag's mode must be sum, mean or max, not '", mode, '\'');
}

at::Tensor reduce_bags(const at::Tensor& rows, const std::optional<at::Tensor>& offsets,
                       const std::optional<at::Tensor>& weights, const std::string& mode) {
  if (rows.dim() != (offsets ? 2 : 3))
    fail_invalid("bags are the rows of a matrix of keys, or a vector of keys with offsets");
  if (weights && mode != "sum") fail_invalid("per_sample_weights need the mode sum");
  if (weights && weights->sizes() != rows.sizes().slice(0, rows.dim() - 1))
    fail_invalid("per_sample_weights need the shape of the keys");
  const at::Tensor flat = rows.flatten(0, -2);
  const at::TensorOptions integers = rows.options().dtype(at::kLong);
  const at::Tensor starts =
      offsets ? offsets->to(integers) : at::arange(rows.size(0), integers).mul(rows.size(1));
  return std::get<0>(at::embedding_bag(flat, at::arange(flat.size(0), integers), starts, false,
                                       mode == "sum"    ? 0
                                       : mode == "mean" ? 1
                                                        : 2,
                                       false,
                                       weights ? std::optional(weights->flatten()) : std::nullopt));
}

}  // namespace convoy::train
