#include "train/embedding/table_saves.h"

#include <ATen/ops/zeros.h>

#include "base/system.h"
#include "ps/client_state.h"
#include "ps/saves.h"
#include "train/embedding/embedding_session.h"
#include "train/embedding/module_saves.h"
#include "train/embedding/trainer_role.h"

namespace convoy::train {
namespace {

using checkpoint::Id;

ps::Client::State& client_state() { return EmbeddingSession::get().client().state(); }

std::string tables_in(const std::string& directory) {
  return fs::join_path(directory, ps::kTablesFolder);
}

/// The saves that a checkpoint names, and all after the newest of them. Those later ones may be
/// named by checkpoints that are still being stored.
std::vector<Id> still_needed(const std::string& directory, std::vector<Id> ids) {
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

struct TableSaver : std::enable_shared_from_this<TableSaver> {
  explicit TableSaver(std::string url) : directory(std::move(url)) {}

  void capture(Captured& captured) {
    if (are_trained_by_others && !has_loaded) {
      fail(ErrorKind::kMismatch, "the servers hold what earlier trainers have trained, but ",
           directory, " has no checkpoint to go back to. Restart the servers too");
    }
    const at::Tensor name = at::zeros({3}, at::kLong);
    captured.add(ps::kTablesName, name, checkpoint::Sharing::kReplicated);  // Rank 0's is stored.
    capture_modules(captured);
    captured.before_save = [self = shared_from_this(), name](std::int64_t step) {
      return self->begin_save(step, name);
    };
  }

  /// All trainers wait only while the servers fix the save's contents.
  checkpoint::OutsidePart begin_save(std::int64_t step, const at::Tensor& name) {
    ps::Client::State& state = client_state();
    const auto turn = state.turn();
    state.flush();
    state.barrier();
    const std::int64_t invalidations = state.links.invalidations();
    std::string stamp;
    std::exception_ptr failure;
    try {
      if (state.links.options().rank == 0) stamp = lead_save(step, name);
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kPeerLost) throw;
      failure = std::current_exception();
    }
    stamp = state.barrier(stamp);
    if (failure) std::rethrow_exception(failure);
    // Another client's change between the barriers may be missing from the save.
    if (!stamp.empty() && invalidations == state.links.invalidations())
      state.links.mark_save(stamp);
    checkpoint::OutsidePart part{.after_commit =
                                     state.links.on_stored(tables_in(directory), stamp)};
    if (storing.valid()) part.await = [result = storing] { return result.get(); };
    return part;
  }

  /// Returns the stamp.
  std::string lead_save(std::int64_t step, const at::Tensor& name) {
    if (storing.valid()) storing.wait();
    if (!saves) saves = std::make_shared<ps::Saves>(client_state().links, tables_in(directory));
    const ps::Saves::Begun save = saves->begin(step, true);
    std::ranges::copy(std::array{save.id.claim, save.id.sequence, save.id.step},
                      name.data_ptr<std::int64_t>());
    storing = std::async(std::launch::async, [saves = saves, save, url = directory]() mutable {
      try {
        std::exchange(saves, nullptr)->store(save, [&](std::vector<Id> ids) {
          return still_needed(url, std::move(ids));
        });
        return true;
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::kPeerLost) throw;
        notify(concat("warning: ", error.what(), ". They are saved again"));
        return false;
      }
    });
    return save.lineage.stamp;
  }

  /// `apply` changes the trainer's own state.
  [[nodiscard]] std::function<void()> stage(const Stored& stored,
                                            const std::function<void()>& apply) {
    const std::optional<Id> id = ps::save_named_by(stored.reading());
    if (!id)
      fail(ErrorKind::kMismatch, "the checkpoint was saved by a job without parameter servers");
    const std::function<void()> fill_modules = stage_modules(stored);
    ps::Client::State& state = client_state();
    // The other trainers go on with the tables while a replacement loads.
    const bool leads = state.links.options().rank == 0 && !is_catching_up();
    const std::string source = tables_in(stored.origin.empty() ? directory : stored.origin);
    const bool is_new_run = begins_new_run(stored, directory);
    ps::Saves::Staged staged;
    if (leads) {
      const auto turn = state.turn();
      staged = ps::Saves(state.links, source).stage(*id, has_loaded);
    }
    const auto age = std::chrono::microseconds(wall_microseconds() - stored.manifest().time);
    return [=, this, &state] {
      EmbeddingSession::get().while_resuming(apply, is_new_run);
      fill_modules();
      {
        const auto turn = state.turn();
        if (leads)
          ps::Saves(state.links, source)
              .adopt(is_new_run ? ps::Adoption::kNewRun : ps::Adoption::kResume);
        state.forget_tables();
      }
      meet_at_servers();
      if (std::exchange(has_loaded, true) || !leads) return;
      notify(concat("the servers' tables ", is_new_run ? "begin from" : "are rolled back to",
                    " step ", id->step, ": ", counted(staged.rows, "row"), " as they were ",
                    age / 1s, " s ago"));
      if (!staged.unsaved_tables.empty()) {
        notify(concat(
            is_new_run ? "" : "warning: ",
            "the checkpoint lacks these tables, so they are as new: ", staged.unsaved_tables));
      }
      if (!staged.undeclared_tables.empty())
        notify("warning: the checkpoint has tables that the script has not made: " +
               staged.undeclared_tables);
    };
  }

  std::string directory;
  bool are_trained_by_others = false;  ///< Known to rank 0.
  bool has_loaded = false;
  // Only on rank 0.
  std::shared_ptr<ps::Saves> saves;
  std::shared_future<bool> storing;  ///< False if a server was lost before it had written its part.
};

void wait_at_servers() {
  const auto turn = client_state().turn();
  client_state().barrier();
}

/// Returns whether the servers have outlived the trainers of an earlier loop.
bool announce_loop(const std::string& directory) {
  ps::Client::State& state = client_state();
  const auto turn = state.turn();
  if (state.links.options().rank != 0) return false;
  std::vector<ps::Reader> replies =
      state.links.ask_all(ps::Op::kResumes, [&](ps::Writer out) { out.text(directory); });
  return std::ranges::any_of(replies, &ps::Reader::flag) && !is_catching_up();
}

std::weak_ptr<bool> running_loop;

}  // namespace

bool is_saving_loop_running() { return !running_loop.expired(); }

bool begins_new_run(const Stored& stored, const std::string& directory) {
  return EmbeddingSession::find() != nullptr && !stored.origin.empty() &&
         stored.origin != directory;
}

StateAdapter with_tables(StateAdapter adapter, const SavePolicy& policy) {
  if (policy.directory.empty()) return adapter;
  const auto saver = std::make_shared<TableSaver>(policy.directory);
  const auto has_tables = std::make_shared<bool>(meet_at_servers());
  running_loop = has_tables;
  adapter.capture = [=, inner = adapter.capture](Captured* captured) {
    inner(captured);
    if (*has_tables) saver->capture(*captured);
  };
  if (!*has_tables) return adapter;
  adapter.stage = [=, inner = adapter.stage,
                   note_rates = adapter.note_rates](const Stored* stored) {
    std::function<void()> apply = inner(stored);
    if (begins_new_run(*stored, saver->directory)) {
      apply = [apply, restore_rates = note_rates()] {
        apply();
        restore_rates();
      };
    }
    return saver->stage(*stored, apply);
  };
  adapter.allows_snapshots = false;
  adapter.is_storing = [saver] {
    return saver->storing.valid() && saver->storing.wait_for(0s) != std::future_status::ready;
  };
  saver->are_trained_by_others = announce_loop(policy.directory);
  // Wait at the servers first, since they cannot see a trainer waiting in the loop's next
  // collective.
  adapter.is_settled = [inner = adapter.is_settled] {
    wait_at_servers();
    return inner() && !EmbeddingSession::get().holds_gradients();
  };
  return adapter;
}

}  // namespace convoy::train
