#include "train/steps/replica_state.h"

#include <ATen/Version.h>
#include <torch/version.h>

#include "base/checksum.h"
#include "base/error.h"
#include "base/system.h"
#include "base/wire.h"
#include "train/steps/doing_scope.h"
#include "train/steps/transfer.h"

namespace convoy::train {
namespace {

using events::Doing;

/// What the bits of a result depend on, beside the script.
std::string describe_conditions(at::Device device) {
  std::string text =
      concat("torch ", TORCH_VERSION, " on ", c10::DeviceTypeName(device.type(), true), " with ",
             at::get_cpu_capability());
  for (const std::string& line : split(read_file("/proc/cpuinfo", 4096).value_or(""), '\n')) {
    if (line.starts_with("vendor_id") && device.is_cpu())
      return concat(text, " of ", trim(line.substr(line.find(':') + 1)));
  }
  return text;
}

std::int64_t mark_of(const std::string& conditions) {
  return static_cast<std::int64_t>(checksum_of(conditions) >> 32);
}

}  // namespace

ReplicaState::ReplicaState(Lobby& lobby, Front front, SavePolicy policy, Position run,
                           at::Device device)
    : lobby_(lobby),
      front_(std::move(front)),
      policy_(std::move(policy)),
      run_(std::move(run)),
      conditions_(describe_conditions(device)) {}

void ReplicaState::capture(Captured* captured) const {
  front_.capture(captured);
  if (captured->values.own != "{}")
    fail_invalid("job.steps cannot track a PerRank, since ranks come and go");
  for (const checkpoint::TensorInfo& tensor : captured->tensors) {
    if (is_shard(tensor.sharing)) {
      fail_invalid("job.steps needs a whole model on each worker, but '", tensor.name,
                   "' is sharded. Use job.batches");
    }
  }
  Position position = run_;
  position["step"] = step_;
  position["conditions"] = mark_of(conditions_);
  captured->values.position = encode_position(position);
}

std::vector<ReplicaState::Hello> ReplicaState::greet(bool with_checksum) {
  std::uint64_t checksum = 0;
  std::string entries;
  if (with_checksum) {
    const DoingScope storing(Doing::kStoring);
    Captured captured(0);
    capture(&captured);
    checksum = captured.checksum();
    for (const auto& [key, sum] : checkpoint::entry_checksums(captured.values.state))
      entries += concat(key, ' ', checksum_text(sum), '\n');
  }
  WireWriter out;
  out.integer(run_["loop"])
      .integer(step_)
      .flag(is_saver_)
      .flag(lobby_.last_loop_held >= run_["loop"] - 1)
      .count(checksum)
      .text(encode_position(run_))
      .text(conditions_)
      .text(host_name())
      .text(entries);
  std::vector<Hello> hellos;
  for (const std::string& text : meet(lobby_.link(), Meeting::kHello, out.bytes())) {
    WireReader in(text);
    hellos.push_back({in.integer(), in.integer(), in.flag(), in.flag(),
                      static_cast<std::uint64_t>(in.integer()), in.text(), in.text(), in.text(),
                      in.text()});
  }
  return hellos;
}

void ReplicaState::synchronize(bool compare) {
  const int rank = lobby_.place().rank;
  std::vector<Hello> hellos;
  // A worker that is in an earlier loop leaves it, and comes back here from the next.
  for (bool all_here = false; !all_here;) {
    hellos = greet(compare);
    const auto [first, last] = std::ranges::minmax(hellos, {}, &Hello::loop);
    lobby_.is_catching_up = is_passed_ = run_["loop"] < last.loop;
    if (is_passed_) return;
    all_here = first.loop == last.loop;
  }
  const auto highest = [&] {
    return static_cast<int>(std::ranges::max_element(hellos, {}, &Hello::step) - hellos.begin());
  };
  check_settings(decode_position(hellos[highest()].run), "another worker has");

  const bool is_start = hellos[highest()].step < 0;
  if (is_start) {
    const auto first =
        static_cast<int>(std::ranges::max_element(hellos, {}, &Hello::can_begin) - hellos.begin());
    choose_saver(hellos, first);
    if (rank == first) begin(hellos[first].can_begin);
    is_passed_ =
        meet(lobby_.link(), Meeting::kState, is_passed_ ? "passed" : "")[first] == "passed";
    if (is_passed_) return;
    hellos = greet(true);
  }
  int donor = highest();
  const auto votes = [&](int r) {
    return std::ranges::count(hellos, hellos[r].checksum, &Hello::checksum);
  };
  for (int r = 0; compare && !is_start && r < std::ssize(hellos); ++r) {
    if (hellos[r].step == hellos[donor].step && votes(r) > votes(donor)) donor = r;
  }
  check_conditions(hellos, donor);
  if (!is_start && rank == donor) check_plain_values(hellos, donor);

  std::vector<bool> needy;
  for (const Hello& hello : hellos) {
    const bool differs = hello.checksum != hellos[donor].checksum;
    needy.push_back(differs || hello.step != hellos[donor].step);
    if (!differs || is_start || hello.step != hellos[donor].step || rank != donor) continue;
    notify(concat("warning: rank ", needy.size() - 1, " on ", hello.host, " has drifted by step ",
                  step_, ". It gets the state of rank ", donor, ", which ", votes(donor), " of ",
                  hellos.size(), " workers have"));
  }
  if (std::ranges::count(needy, true) > 0) {
    if (const auto image = transfer_state(lobby_, donor, needy,
                                          [this](Captured* captured) { capture(captured); })) {
      const DoingScope storing(Doing::kStoring);
      const checkpoint::Reading reading({*image});
      stage(Stored(reading, 0))();
    }
  }
  lobby_.last_loop_held = run_["loop"];
  choose_saver(hellos, donor);
}

/// The saver stays the same for as long as it keeps up, since its snapshots are warm.
void ReplicaState::choose_saver(const std::vector<Hello>& hellos, int donor) {
  const auto keeps_up = [&](const Hello& hello) {
    return hello.is_saver && hello.step == hellos[donor].step;
  };
  const auto found = std::ranges::find_if(hellos, keeps_up);
  const bool was_saver = is_saver_;
  is_saver_ =
      !policy_.directory.empty() &&
      lobby_.place().rank ==
          (found == hellos.end() || hellos[donor].step < 0 ? donor : found - hellos.begin());
  if (was_saver && !is_saver_) close();
  if (is_saver_ && !was_saver && has_state()) saved_step_ = -1;  // The last one's save may be lost.
}

void ReplicaState::check_settings(const Position& other, const char* whose) const {
  for (const auto& [name, value] : run_) {
    const auto found = other.find(name);
    if (found == other.end())
      fail(ErrorKind::kMismatch,
           "the checkpoint was saved by job.epochs, and this loop is job.steps");
    if (found->second == value) continue;
    fail(ErrorKind::kMismatch, "job.steps has ", name, ' ', value, ", but ", whose, ' ', name, ' ',
         found->second,
         ". Samples would be missed or repeated, or the bits would differ. Go back to that, or "
         "start in another checkpoint directory");
  }
}

void ReplicaState::check_conditions(const std::vector<Hello>& hellos, int donor) {
  if (conditions_ == hellos[donor].conditions || std::exchange(has_told_of_conditions_, true))
    return;
  notify(concat("warning: rank ", lobby_.place().rank, " on ", host_name(), " has ", conditions_,
                ", but rank ", donor, " has ", hellos[donor].conditions,
                ". The result's bits may now depend on which workers run"));
}

/// A difference is not healed, since a script may track timings or what only rank 0 works out.
void ReplicaState::check_plain_values(const std::vector<Hello>& hellos, int donor) {
  const std::vector<std::string> own = split(hellos[donor].entries, '\n');
  for (std::size_t rank = 0; rank < hellos.size() && !has_told_of_values_; ++rank) {
    if (hellos[rank].step != step_ || hellos[rank].checksum != hellos[donor].checksum) continue;
    const auto line = std::ranges::mismatch(own, split(hellos[rank].entries, '\n')).in1;
    if (line == own.end()) continue;
    has_told_of_values_ = true;
    notify(concat("warning: at step ", step_, " the tracked ", line->substr(0, line->rfind(' ')),
                  " differs between ranks ", donor, " and ", rank,
                  ". A checkpoint and a worker that joins get one worker's values. Change tracked "
                  "values alike on all workers, and outside the loop over the shards"));
  }
}

Checkpoints& ReplicaState::checkpoints() {
  if (!checkpoints_) checkpoints_.emplace(policy_.directory, policy_.options, GroupPtr());
  checkpoints_->claim(lobby_.can_regroup() ? lobby_.place().generation : 0);
  return *checkpoints_;
}

void ReplicaState::begin(bool can_begin) {
  const DoingScope storing(Doing::kStoring);
  bool is_stored = false;
  if (!policy_.directory.empty()) {
    const checkpoint::Loaded loaded =
        checkpoints().load({.stage = [this](const Stored* stored) -> std::function<void()> {
          const std::int64_t loop = decode_position(stored->manifest().position)["loop"];
          if (loop == run_["loop"]) return stage(*stored);
          return [this, loop] {
            is_passed_ = loop > run_["loop"];
            if (is_passed_) notify(skip_notice(run_["loop"], loop));
          };
        }});
    is_stored = has_state() && !loaded.from_memory;
    if (has_state()) {
      notify(concat("resuming at step ", step_, " from ",
                    loaded.from_memory ? "the snapshot in memory of " : "",
                    fs::join_path(policy_.directory, loaded.id->name())));
    }
  }
  if (is_passed_) return;
  if (!has_state() && !can_begin) {
    fail(ErrorKind::kSystem,
         "every worker that had the state of the script's earlier loops is lost. Start the job "
         "again with the same command");
  }
  const bool is_handed_on = !has_state() && run_["loop"] > 0;
  step_ = std::max<std::int64_t>(step_, 0);
  saved_step_ = is_stored ? step_ : -1;
  if (is_handed_on) save(false);  // No replacement could work it out again.
}

std::function<void()> ReplicaState::stage(const Stored& stored) {
  Position position = decode_position(stored.manifest().position);
  check_settings(position, "the checkpoint has");
  if (position["conditions"] != mark_of(conditions_) &&
      !std::exchange(has_told_of_conditions_, true)) {
    notify(concat("warning: the state was trained under other conditions than ", conditions_,
                  ", so the result's bits may differ"));
  }
  return [this, step = position["step"], apply = front_.stage(&stored)] {
    apply();
    step_ = step;
  };
}

void ReplicaState::save(bool wait) {
  last_save_ = Clock::now();
  if (!is_saver_ || !has_state()) return;
  const DoingScope storing(Doing::kStoring);
  const Front front{.capture = [this](Captured* captured) { capture(captured); }};
  const auto warn = [](const Error& error) {
    if (error.kind() == ErrorKind::kInvalidArgument) throw error;
    notify(concat("warning: ", error.what(), ". Training goes on, and the next save tries again"));
  };
  try {
    if (checkpoints_ && checkpoints_->has_failed()) {
      saved_step_ = -1;
      checkpoints_->wait();
    }
  } catch (const Error& error) {
    warn(error);
  }
  try {
    if (saved_step_ != step_) checkpoints().save(step_, front);
    saved_step_ = step_;
    if (wait && checkpoints_) checkpoints_->wait();
  } catch (const Error& error) {
    if (wait) throw;
    warn(error);
  }
}

void ReplicaState::prepare() {
  if (!is_saver_) return;
  const DoingScope storing(Doing::kStoring);
  checkpoints().prepare({.capture = [this](Captured* captured) { capture(captured); }});
}

void ReplicaState::close() {
  const DoingScope storing(Doing::kStoring);
  checkpoints_.reset();
}

}  // namespace convoy::train
