#include "launch/cluster/control.h"

#include <algorithm>

#include "base/error.h"
#include "base/system.h"
#include "launch/cluster/codec.h"
#include "store/remote_store.h"

namespace convoy::launch {

using store::Outcome;

namespace {

bool shows(const membership::JobState& state, const membership::Command& command,
           bool node_is_there) {
  using Kind = membership::Command::Kind;
  if (command.kind == Kind::kStop) return state.phase == membership::Phase::kFinished;
  if (command.kind == Kind::kScale) return state.nodes == command.nodes;
  return !node_is_there ||
         std::ranges::count(state.evictions, command.node_id, &membership::Eviction::id) != 0;
}

}  // namespace

Control::Control(const StoreSpec& store, const std::string& job_id, Duration timeout)
    : keys_(store, job_id.empty() ? "default" : job_id),
      timeout_(timeout),
      deadline_(Clock::now() + timeout) {
  if (store.kind == StoreSpec::Kind::kEtcd) {
    store_ = store::open_etcd(loop_, store.etcd_options(3s));
  } else {
    store_ =
        std::make_unique<store::RemoteStore>(loop_, store.endpoints.at(0), store.token, timeout);
  }
  store_->on_trouble([this](const store::Trouble& trouble) {
    trouble_ = trouble;
    loop_.stop();
  });
  watch_ = store_->watch(keys_.root, [this](const store::Update& update) {
    if (update.is_snapshot) entries_.emplace();
    for (const store::Change& change : update.changes) {
      entries_->erase(change.key);
      if (change.value) entries_->emplace(change.key, *change.value);
      if (!change.value) erased_.insert(change.key);
    }
    trouble_.reset();
    loop_.stop();
  });
  wait_until([&] { return entries_.has_value(); }, "the store");
  if (!entries_->contains(keys_.state)) {
    fail(ErrorKind::kNotFound, "there is no job ", job_id.empty() ? "default" : job_id, " at ",
         net::to_string(store.endpoints[0]), ". Check --master and --job-id");
  }
  read_view();
  if (!job_id.empty() && job_id != view_.state.terms.job_id) {
    fail_invalid("the job at that master has the id '", view_.state.terms.job_id, "', not '",
                 job_id, "'");
  }
}

void Control::read_view() {
  for (const auto& [key, value] : *entries_) {
    if (key == keys_.state) view_.state = decode_state(value);
    if (key == keys_.leader) view_.leader = value;
    if (key.starts_with(keys_.nodes))
      view_.nodes[key.substr(keys_.nodes.size())] = decode_record(value);
  }
}

void Control::wait_until(const std::function<bool()>& done, const std::string& what) {
  net::Timer timer(loop_);
  timer.at(deadline_, [&] { loop_.stop(); });
  while (!done()) {
    if (trouble_ && trouble_->kind == store::Trouble::Kind::kRejected) {
      fail(ErrorKind::kSystem, "cannot use ", trouble_->reason);
    }
    if (Clock::now() >= deadline_) {
      fail(ErrorKind::kTimeout, "gave up after ", seconds_text(timeout_), " of waiting for ",
           trouble_ ? trouble_->reason : what);
    }
    loop_.run();
  }
}

Outcome Control::ask(const std::function<void(store::Store::Done)>& request) {
  const auto answer = std::make_shared<std::optional<Outcome>>();
  request([this, answer](Outcome outcome) {
    *answer = outcome;
    loop_.stop();
  });
  wait_until([&] { return answer->has_value(); }, "the store");
  return **answer;
}

/// The lease would also expire by itself, so a store that has gone with its job is no error.
void Control::revoke(store::LeaseId lease) {
  const auto is_over = std::make_shared<bool>(false);
  const auto end = [this, is_over] {
    *is_over = true;
    loop_.stop();
  };
  store_->revoke(lease, [end](Outcome) { end(); });
  net::Timer timer(loop_);
  timer.after(1s, end);
  while (!*is_over && !trouble_) loop_.run();
}

void Control::send(membership::Command command) {
  if (view_.nodes.empty()) fail(ErrorKind::kSystem, "the job has no live node to carry that out");
  command.run = view_.state.run;
  const std::string key = concat(keys_.commands, wall_microseconds(), '-', random_hex(6));
  // Under a lease, so that a command which was given up on is not carried out much later.
  const Outcome lease = ask([&](const auto& done) { store_->grant(timeout_, done); });
  if (lease.kind != Outcome::Kind::kDone) {
    fail(ErrorKind::kSystem, "cannot send the command to ",
         trouble_ ? trouble_->reason : "the store");
  }
  const TimePoint lease_end = Clock::now() + timeout_;
  deadline_ = std::min(deadline_, lease_end - timeout_ / 10);
  ask([&](const auto& done) {
    store_->commit({.puts = {{key, encode(command), lease.value}}}, done);
  });
  wait_until([&] { return erased_.contains(key); }, "the job's leader");
  // Without a state, the job has ended.
  const bool was_taken =
      !entries_->contains(keys_.state) || shows(decode_state(entries_->at(keys_.state)), command,
                                                entries_->contains(keys_.nodes + command.node_id));
  revoke(lease.value);
  if (!was_taken) {
    fail(ErrorKind::kSystem,
         "the job was just starting or ending, and did not take the command. Try again");
  }
}

Inquiry::Answers Control::ask_nodes(NodeRequest request, Duration timeout,
                                    std::function<bool(const Inquiry::Answers&)> is_enough) {
  Inquiry::Answers found;
  bool has_ended = false;
  const Inquiry inquiry(loop_, *store_, keys_, std::move(request),
                        {.timeout = timeout,
                         .is_enough =
                             [&](const Inquiry::Answers& answers) {
                               found = answers;
                               return is_enough(answers);
                             },
                         .on_end = [&](const Inquiry::Answers&) { has_ended = true; }});
  // No update of the store may follow the inquiry's end, so a timer wakes the loop.
  net::Timer timer(loop_);
  deadline_ = Clock::now() + timeout + timeout_;
  wait_until(
      [&] {
        timer.after(10ms, [this] { loop_.stop(); });
        return inquiry.is_over() || has_job_ended();
      },
      "the store");
  if (!has_ended && !has_job_ended()) {
    fail(ErrorKind::kSystem, "cannot send the request to ",
         trouble_ ? trouble_->reason : "the store");
  }
  deadline_ = Clock::now() + timeout_;
  return found;
}

bool Control::has_job_ended() const {
  return (trouble_ && trouble_->kind == store::Trouble::Kind::kGone) ||
         !entries_->contains(keys_.state);
}

std::string Control::find_node(const std::string& name) const {
  std::vector<std::string> found;
  for (const auto& [id, node] : view_.nodes) {
    const int rank = membership::rank_in(view_.state.roster, id);
    if (name == id || name == node.member.name || name == node.member.address ||
        (rank >= 0 && name == concat(rank))) {
      found.push_back(id);
    }
  }
  if (found.empty()) fail_invalid("the job has no node '", name, "'. `convoy status` lists them");
  if (found.size() > 1)
    fail_invalid("'", name, "' fits the nodes ", join(found, ", "), ". Name one by its id");
  return found[0];
}

}  // namespace convoy::launch
