#include "train/ps/table_saves.h"

#include <ATen/ops/zeros.h>

#include "ps/client_state.h"
#include "ps/saves.h"
#include "train/ps/session.h"
#include "train/state/launcher_link.h"

namespace convoy::train {
namespace {

using checkpoint::Id;

/// The tensor in the trainers' checkpoint that holds the claim, sequence and step of the save.
constexpr const char* kTablesName = "convoy.tables";

struct TableKeeper {
  std::string directory;

  [[nodiscard]] ps::Saves saves(ps::Client::State& state) const {
    return {state.links, fs::join_path(directory, "tables")};
  }

  /// Every save from the oldest that a checkpoint names. The later ones may be named by checkpoints
  /// that are still being stored.
  [[nodiscard]] std::vector<Id> still_needed(std::vector<Id> ids) const {
    const checkpoint::Directory own(directory, current_environment());
    std::optional<Id> oldest;
    for (const Id& id : own.list().committed()) {
      try {
        const Id named = id_in(checkpoint::Reading(own, id).fetch({{kTablesName}})[0].get());
        oldest = std::min(oldest.value_or(named), named);
      } catch (const checkpoint::Damage&) {  // NOLINT(bugprone-empty-catch): it needs nothing.
      }
    }
    if (oldest) std::erase_if(ids, [&](const Id& id) { return id < *oldest; });
    return ids;
  }

  static Id id_in(const void* data) {
    std::array<std::int64_t, 3> numbers{};
    std::memcpy(numbers.data(), data, sizeof numbers);
    return {numbers[0], numbers[1], numbers[2]};
  }

  void capture(Captured& captured) const {
    const at::Tensor name = at::zeros({3}, at::kLong);
    captured.add(kTablesName, name, checkpoint::Sharing::kReplicated);  // Rank 0's is stored.
    captured.before_save = [keeper = *this, name](std::int64_t step) {
      const ps::Client& client = Session::get().client();
      client.barrier();
      ps::Client::State& state = client.state();
      const auto turn = state.turn();
      if (state.links.options().rank != 0) return;
      const auto needed = [&](std::vector<Id> ids) { return keeper.still_needed(std::move(ids)); };
      const Id id = keeper.saves(state).save(step, true, needed).id;
      std::ranges::copy(std::array{id.claim, id.sequence, id.step}, name.data_ptr<std::int64_t>());
    };
  }

  [[nodiscard]] std::function<void()> stage(const Stored& stored) const {
    const std::vector<checkpoint::Piece>& pieces = stored.manifest().parts.at(0).pieces;
    if (std::ranges::find(pieces, kTablesName, &checkpoint::Piece::name) == pieces.end())
      fail(ErrorKind::kMismatch, "the checkpoint was saved by a job without parameter servers");
    const Id id = id_in(stored.fetch({{kTablesName}})[0].data_ptr());
    ps::Client::State& state = Session::get().client().state();
    const bool leads = state.links.options().rank == 0;
    std::int64_t rows = 0;
    if (leads) {
      const auto turn = state.turn();
      rows = saves(state).stage(id);
    }
    const auto age = std::chrono::microseconds(wall_microseconds() - stored.manifest().time);
    return [=, this, &state] {
      {
        const auto turn = state.turn();
        if (leads) saves(state).adopt();
        state.forget_tables();
      }
      meet_at_servers();
      if (!leads || std::exchange(has_told, true)) return;
      notify(concat("the servers' tables are rolled back to step ", id.step, ": ",
                    counted(rows, "row"), " as they were ", age / 1s, " s ago"));
    };
  }

  mutable bool has_told = false;
};

void ask_servers(ps::Op op) {
  ps::Client::State& state = Session::get().client().state();
  const auto turn = state.turn();
  state.links.ask_all(op);
}

std::weak_ptr<TableKeeper> running_keeper;

}  // namespace

bool is_saving_loop_running() { return !running_keeper.expired(); }

void meet_between_epochs() {
  if (is_saving_loop_running()) meet_at_servers();
}

Front with_tables(Front front, const SavePolicy& policy) {
  if (policy.directory.empty()) return front;
  const auto keeper = std::make_shared<TableKeeper>(TableKeeper{policy.directory});
  running_keeper = keeper;
  const bool has_tables = meet_at_servers();
  front.capture = [=, inner = front.capture](Captured* captured) {
    inner(captured);
    if (has_tables) keeper->capture(*captured);
  };
  front.stage = [=, inner = front.stage](const Stored* stored) -> std::function<void()> {
    std::function<void()> apply = inner(stored);
    if (!has_tables) return apply;
    return [apply, adopt = keeper->stage(*stored)] {
      apply();
      adopt();
    };
  };
  if (!has_tables) return front;
  ask_servers(ps::Op::kResumes);
  // The loop's own collective follows, in which the servers could not see a trainer wait.
  front.is_settled = [inner = front.is_settled] {
    ask_servers(ps::Op::kBarrier);
    return inner();
  };
  return front;
}

}  // namespace convoy::train
