#include "train/embedding/table_saves.h"

#include <ATen/ops/zeros.h>

#include "base/system.h"
#include "ps/client_state.h"
#include "ps/saves.h"
#include "train/embedding/embedding_session.h"
#include "train/embedding/module_saves.h"

namespace convoy::train {
namespace {

using checkpoint::Id;

struct TableSaver {
  std::string directory;

  [[nodiscard]] ps::Saves saves(ps::Client::State& state) const {
    return {state.links, fs::join_path(directory, ps::kTablesFolder)};
  }

  /// The saves that a checkpoint names, and all after the newest of them. Those later ones may be
  /// named by checkpoints that are still being stored.
  [[nodiscard]] std::vector<Id> still_needed(std::vector<Id> ids) const {
    const checkpoint::Directory own(directory, current_environment());
    std::set<Id> named;
    for (const Id& id : own.list().committed()) {
      try {
        if (const std::optional<Id> save = ps::save_named_by(checkpoint::Reading(own, id)))
          named.insert(*save);
      } catch (const checkpoint::Damage&) {  // NOLINT(bugprone-empty-catch): it needs nothing.
      }
    }
    if (!named.empty())
      std::erase_if(ids, [&](const Id& id) { return id < *named.rbegin() && !named.contains(id); });
    return ids;
  }

  void capture(Captured& captured) const {
    if (are_trained_by_others && !has_loaded) {
      fail(ErrorKind::kMismatch, "the servers hold what earlier trainers have trained, but ",
           directory, " has no checkpoint to go back to. Restart the servers too");
    }
    const at::Tensor name = at::zeros({3}, at::kLong);
    captured.add(ps::kTablesName, name, checkpoint::Sharing::kReplicated);  // Rank 0's is stored.
    capture_modules(captured);
    captured.before_save = [saver = *this, name](std::int64_t step) {
      const ps::Client& client = EmbeddingSession::get().client();
      client.barrier();
      ps::Client::State& state = client.state();
      const auto turn = state.turn();
      if (state.links.options().rank != 0) return;
      const auto needed = [&](std::vector<Id> ids) { return saver.still_needed(std::move(ids)); };
      const Id id = saver.saves(state).save(step, true, needed).id;
      std::ranges::copy(std::array{id.claim, id.sequence, id.step}, name.data_ptr<std::int64_t>());
    };
  }

  /// `apply` changes the trainer's own state.
  [[nodiscard]] std::function<void()> stage(const Stored& stored,
                                            const std::function<void()>& apply) {
    const std::optional<Id> id = ps::save_named_by(stored.reading());
    if (!id)
      fail(ErrorKind::kMismatch, "the checkpoint was saved by a job without parameter servers");
    const std::function<void()> fill_modules = stage_modules(stored);
    ps::Client::State& state = EmbeddingSession::get().client().state();
    const bool leads = state.links.options().rank == 0;
    ps::Saves::Staged staged;
    if (leads) {
      const auto turn = state.turn();
      staged = saves(state).stage(*id, has_loaded);
    }
    const auto age = std::chrono::microseconds(wall_microseconds() - stored.manifest().time);
    return [=, this, &state] {
      EmbeddingSession::get().while_resuming(apply);
      fill_modules();
      {
        const auto turn = state.turn();
        if (leads) saves(state).adopt();
        state.forget_tables();
      }
      meet_at_servers();
      if (std::exchange(has_loaded, true) || !leads) return;
      notify(concat("the servers' tables are rolled back to step ", id->step, ": ",
                    counted(staged.rows, "row"), " as they were ", age / 1s, " s ago"));
      if (!staged.unsaved_tables.empty())
        notify("warning: the checkpoint lacks these tables, so they are as new: " +
               staged.unsaved_tables);
      if (!staged.undeclared_tables.empty())
        notify("warning: the checkpoint has tables that the script has not made: " +
               staged.undeclared_tables);
    };
  }

  bool are_trained_by_others = false;  ///< Known to rank 0.
  bool has_loaded = false;
};

void wait_at_servers() {
  ps::Client::State& state = EmbeddingSession::get().client().state();
  const auto turn = state.turn();
  state.links.ask_all(ps::Op::kBarrier);
}

/// Returns whether the servers have outlived the trainers of an earlier loop.
bool announce_loop(const std::string& directory) {
  ps::Client::State& state = EmbeddingSession::get().client().state();
  const auto turn = state.turn();
  if (state.links.options().rank != 0) return false;
  std::vector<ps::Reader> replies =
      state.links.ask_all(ps::Op::kResumes, [&](ps::Writer out) { out.text(directory); });
  return std::ranges::any_of(replies, &ps::Reader::flag);
}

std::weak_ptr<TableSaver> running_saver;

}  // namespace

bool is_saving_loop_running() { return !running_saver.expired(); }

StateAdapter with_tables(StateAdapter adapter, const SavePolicy& policy) {
  if (policy.directory.empty()) return adapter;
  const auto saver = std::make_shared<TableSaver>(TableSaver{policy.directory});
  running_saver = saver;
  const bool has_tables = meet_at_servers();
  adapter.capture = [=, inner = adapter.capture](Captured* captured) {
    inner(captured);
    if (has_tables) saver->capture(*captured);
  };
  adapter.stage = [=, inner = adapter.stage](const Stored* stored) -> std::function<void()> {
    const std::function<void()> apply = inner(stored);
    return has_tables ? saver->stage(*stored, apply) : apply;
  };
  if (!has_tables) return adapter;
  adapter.allows_snapshots = false;
  saver->are_trained_by_others = announce_loop(policy.directory);
  // Wait at the servers first, since they cannot see a trainer waiting in the loop's next
  // collective.
  adapter.is_settled = [inner = adapter.is_settled] {
    wait_at_servers();
    return inner();
  };
  return adapter;
}

}  // namespace convoy::train
