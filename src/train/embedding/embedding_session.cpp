#include "train/embedding/embedding_session.h"

#include <ATen/autocast_mode.h>
#include <ATen/ops/zeros.h>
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
#include "train/embedding/trainer_role.h"
#include "train/reduce/reducer.h"

namespace convoy::train {
namespace {

// Never destroyed: hooks and threads may use it to the very end.
std::atomic<EmbeddingSession*> the_session = nullptr;

bool is_under_float16_autocast() {
  return std::ranges::any_of(std::array{at::kCPU, at::kCUDA, at::kXPU, at::kPrivateUse1},
                             [](at::DeviceType device) {
                               return at::autocast::is_autocast_enabled(device) &&
                                      at::autocast::get_autocast_dtype(device) == at::kHalf;
                             });
}

/// Leaves out the padding. It copies the keys, since the caller may change them before the backward
/// pass.
Pull pull_for(const TableUse& use, const at::Tensor& host_keys, bool create) {
  return {
      use.table, use.dim,
      use.padding_idx ? host_keys.masked_select(host_keys.ne(*use.padding_idx)) : host_keys.clone(),
      create};
}

}  // namespace

EmbeddingSession& EmbeddingSession::open(const ps::ClientOptions& options,
                                         const ps::RecoveryOptions& recovery) {
  the_session =
      new EmbeddingSession(ps::Client(std::make_shared<ps::Client::State>(options, recovery)));
  std::atexit([] { leave_servers(); });
  ::pthread_atfork(nullptr, nullptr, [] { the_session.load()->client().state().links.abandon(); });
  return *the_session;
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
  return open({.servers = {concat("127.0.0.1:", server->port())}, .token = token}, {});
}

void EmbeddingSession::create_table(const std::string& table, std::int64_t dim,
                                    ps::TableOptions options) {
  options.padding_idx.reset();  // Each module has its own.
  const std::string spec = ps::Spec(table, dim, 0, options).encode();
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

std::int64_t EmbeddingSession::version() const { return version_ + client_.state().changes; }

void EmbeddingSession::while_resuming(const std::function<void()>& load, bool is_new_run) {
  is_resuming_ = true;
  is_new_run_ = is_new_run;
  const auto end = c10::make_scope_exit([this] { is_resuming_ = false; });
  load();
}

/// Only the asynchronous mode may use rows from before this trainer's own last push.
bool EmbeddingSession::needs_fresh_rows() const { return client_.state().kind != ps::Mode::kAsync; }

bool EmbeddingSession::begin_forward(bool training) {
  if (!training || !c10::GradMode::is_enabled()) return false;
  if (GroupMembership::current() != nullptr) {
    fail_invalid("job.steps cannot repeat or drop a push to parameter servers. Use job.epochs");
  }
  const std::scoped_lock lock(mutex_);
  is_in_step_ = true;
  is_under_float16_ |= is_under_float16_autocast();
  if (!inside_backward()) {  // Drop what a failed backward pass has left.
    sparse_.clear();
    dense_.clear();
    drop_cleared_gradients();
  }
  return true;
}

void EmbeddingSession::prefetch(const std::vector<std::pair<TableUse, at::Tensor>>& batches) {
  std::vector<Pull> pulls;
  pulls.reserve(batches.size());
  for (const auto& [use, keys] : batches)
    pulls.push_back(pull_for(use, keys_on_host(keys), use.training && c10::GradMode::is_enabled()));
  const std::scoped_lock lock(mutex_);
  prefetches_.add(std::move(pulls), is_in_step_ && needs_fresh_rows());
}

at::Tensor EmbeddingSession::lookup(const TableUse& use, const at::Tensor& keys) {
  const telemetry::CommunicationScope waiting;
  const at::Tensor host_keys = keys_on_host(keys);
  const Pull pull = pull_for(use, host_keys, begin_forward(use.training));
  std::unique_lock lock(mutex_);
  const std::function<at::Tensor()> fetch = prefetches_.take(pull);
  lock.unlock();
  const at::Tensor rows = fetch();
  if (pull.create) {
    rows.requires_grad_().register_hook(
        [this, table = use.table, own = pull.keys](const at::Tensor& gradient) {
          if (!gradient.defined()) return;
          const std::scoped_lock in_backward(mutex_);
          sparse_.push_back({table, own, floats_on_host(gradient)});
          finish_after_backward();
        });
  }
  // With gradients it returns a non-leaf copy, so that the caller may change it in place.
  if (!use.padding_idx) return rows.to(keys.device(), at::kFloat, false, pull.create);
  std::vector<std::int64_t> shape = keys.sizes().vec();
  shape.push_back(use.dim);
  const at::Tensor is_key = host_keys.ne(*use.padding_idx).unsqueeze(-1);
  return at::zeros(shape, rows.options()).masked_scatter(is_key, rows).to(keys.device());
}

void EmbeddingSession::add_dense(const std::string& table, std::function<at::Tensor()> gradient) {
  const std::scoped_lock lock(mutex_);
  dense_[table] = std::move(gradient);
  finish_after_backward();
}

/// A callback that another callback queues runs after all that were queued during the pass. So a
/// DataParallel around a dense table's module has finished with the gradients by then.
void EmbeddingSession::finish_after_backward() {
  at_end_of_backward([this] { at_end_of_backward([this] { finish_backward(); }); });
}

void EmbeddingSession::add_holder(const std::shared_ptr<HeldGradients>& holder) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(holders_, [](const auto& weak) { return weak.expired(); });
  if (std::ranges::none_of(holders_, [&](const auto& weak) { return weak.lock() == holder; }))
    holders_.insert(holders_.begin(), holder);
}

void EmbeddingSession::hold_backward_of(const at::Tensor& loss,
                                        const std::shared_ptr<HeldGradients>& holder,
                                        const at::Tensor& scale) {
  add_holder(holder);
  const double factor = scale.defined() ? scale.item<double>() : 1;
  loss.register_hook([this, weak = std::weak_ptr(holder), factor](const at::Tensor&) {
    const std::scoped_lock lock(mutex_);
    held_backward_ = {backward_id(), weak, factor};
  });
}

void EmbeddingSession::drop_cleared_gradients() {
  for (const auto& weak : holders_) {
    if (const auto holder = weak.lock()) holder->drop_if_cleared();
  }
}

std::vector<std::shared_ptr<HeldGradients>> EmbeddingSession::live_holders() {
  drop_cleared_gradients();
  std::vector<std::shared_ptr<HeldGradients>> live;
  for (const auto& weak : holders_) {
    if (auto holder = weak.lock()) live.push_back(std::move(holder));
  }
  return live;
}

void EmbeddingSession::collect_for(HeldGradients& holder) {
  const std::scoped_lock lock(mutex_);
  for (const auto& other : live_holders()) {
    if (other.get() == &holder) continue;
    if (auto own = other->give_up(holder.tables); !own.empty()) holder.add(std::move(own));
  }
}

bool EmbeddingSession::holds_gradients() {
  const std::scoped_lock lock(mutex_);
  return !std::ranges::all_of(live_holders(), &HeldGradients::is_empty);
}

std::int64_t EmbeddingSession::direct_pushes_so_far() {
  const EmbeddingSession* session = find();
  return session != nullptr ? session->direct_pushes_.load() : 0;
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

std::vector<TableGradient> EmbeddingSession::hand_to_holders(std::vector<TableGradient> gradients) {
  const std::scoped_lock lock(mutex_);
  const bool was_under_float16 = std::exchange(is_under_float16_, false);
  if (const auto holder = held_backward_.holder.lock();
      holder && held_backward_.id == backward_id()) {
    for (TableGradient& gradient : gradients) {
      if (held_backward_.scale != 1) gradient.values = gradient.values.div(held_backward_.scale);
    }
    holder->add(std::move(gradients));
    holder->is_from_own_backward = true;
    return {};
  }
  if (was_under_float16) {
    warn_once(
        "a parameter-server table is trained under float16 autocast, and nothing undoes a "
        "GradScaler's loss scale for it. Use a DistributedOptimizer's amp and its minimize");
  }
  for (const auto& holder : live_holders()) {
    if (auto own = split_off(gradients, holder->tables); !own.empty()) holder->add(std::move(own));
  }
  return gradients;
}

void EmbeddingSession::finish_backward() {
  std::unique_lock lock(mutex_);
  std::vector<TableGradient> all = std::exchange(sparse_, {});
  const auto dense = std::exchange(dense_, {});
  lock.unlock();
  if (all.empty() && dense.empty()) return;

  all.reserve(all.size() + dense.size());
  for (const auto& [table, gradient] : dense) all.push_back({table, {}, gradient()});
  all = hand_to_holders(std::move(all));
  if (all.empty()) return;
  if (Reducer::is_any_accumulating()) {
    warn_once("no_sync does not hold back the parameter-server table '", all[0].table,
              "': each backward pass updates it. Give a DistributedOptimizer the model");
  }
  push({}, all);
  telemetry::own_time_accounting().note_update(this);
  ++direct_pushes_;
}

double EmbeddingSession::push(const ps::PushHeader& header,
                              const std::vector<TableGradient>& gradients) {
  std::vector<ps::Client::Gradient> spans;
  spans.reserve(gradients.size());
  for (const auto& [table, keys, values] : gradients) {
    spans.push_back(
        {table, keys.defined() ? span_of<ps::Key>(keys) : ps::Keys(), span_of<float>(values)});
  }
  double squares = 0;
  {
    const telemetry::CommunicationScope waiting;
    const auto turn = client_.state().turn();
    squares = client_.state().push(header, spans);
  }
  if (header.change == ps::Change::kMeasure) return squares;
  ++pushes_;
  ++version_;
  const std::scoped_lock lock(mutex_);
  is_in_step_ = false;
  prefetches_.start(needs_fresh_rows());
  return squares;
}

void EmbeddingSession::note_change() {
  ++version_;
  const std::scoped_lock lock(mutex_);
  prefetches_.start(true);
}

}  // namespace convoy::train
