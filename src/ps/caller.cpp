#include "ps/caller.h"

#include "base/system.h"
#include "protocol/channel.h"

namespace convoy::ps {
namespace {

constexpr std::int64_t kMaxTimeoutMilliseconds = std::int64_t{1} << 40;
constexpr std::int64_t kMaxSteps = std::int64_t{1} << 60;
constexpr Duration kLeastTimeToRead = 30s;

checkpoint::Id read_id(Reader& in) {
  const std::optional<checkpoint::Id> id = checkpoint::Id::parse(in.text());
  if (!id) fail_invalid("a message is malformed: it names no save");
  return *id;
}

double read_factor(Reader& in) {
  const double factor = in.real();
  const bool is_in_range = factor >= 0 && factor <= 1e30;
  if (!is_in_range) fail_invalid("a step's learning rate or scale is negative or not finite");
  return factor;
}

/// A request is read to its end before anything is done about it.
template <typename Field>
Field last(const Reader& in, Field field) {
  in.expect_end();
  return field;
}

void no_fields(Writer /*out*/) {}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): the rank was checked when it connected.
Caller::~Caller() {
  if (rank_) service_.sync_.disconnect(*rank_, greeting_);
}

void Caller::answer(const CallPtr& call) {
  attempt(call, [&] {
    Reader in(call->request);
    const Op op = in.choice(Op::kGoodbye);
    const std::int64_t sequence = in.integer();
    if ((op == Op::kHello) != (session_ == nullptr))
      fail_invalid("a message is malformed: a connection begins with one greeting");
    if (op == Op::kHello) return conclude(call, [&](Writer out) { handshake(in, out); });
    if (op == Op::kPull) return conclude(call, [&](Writer out) { pull(in, out); });
    if (op == Op::kRestore) return restore(in, call);
    // It does not wait for the client's previous request, which Ctrl-C may have abandoned.
    if (op == Op::kGoodbye) return conclude(call, [&](Writer) { leave(in); });
    if (take_turn(call, sequence)) perform(op, in, call);
  });
}

void Caller::attempt(const CallPtr& call, const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception&) {
    conclude(call, [](Writer) { throw; });
  }
}

bool Caller::take_turn(const CallPtr& call, std::int64_t sequence) {
  std::unique_lock lock(session_->mutex);
  // The same request may still be at work for a connection that has broken.
  if (session_->is_busy) {
    session_->queued.emplace_back(
        [this, call] { call->after(0s, [this, call] { answer(call); }); });
    return false;
  }
  if (sequence < session_->sequence || sequence < 1)
    fail_invalid("request ", sequence, " comes after request ", session_->sequence);
  if (sequence == session_->sequence) {
    call->reply.resize(session_->reply.size());
    std::ranges::copy(session_->reply, call->reply.data());
    lock.unlock();
    call->respond(std::max(timeout_, kLeastTimeToRead));
    return false;
  }
  session_->sequence = sequence;
  return session_->is_busy = has_turn_ = true;
}

void Caller::conclude(const CallPtr& call, const Fill& fill) {
  try {
    call->reply.resize(0);
    fill(Writer(call->reply).integer(kSucceeded));
  } catch (const std::exception& error) {
    write_failure(call->reply, error);
  }
  if (std::exchange(has_turn_, false)) {
    std::unique_lock lock(session_->mutex);
    session_->reply = call->reply.view();
    session_->is_busy = false;
    const auto queued = std::exchange(session_->queued, {});
    lock.unlock();
    for (const auto& retry : queued) retry();
  }
  call->respond(std::max(timeout_, kLeastTimeToRead));
}

void Caller::conclude_aside(const CallPtr& call, Fill fill) {
  service_.run_aside([this, call, fill = std::move(fill)] { conclude(call, fill); });
}

bool Caller::may_change() {
  if (!greeting_.keeps_log) service_.note_unlogged_change();
  return !rank_ || !service_.sync_.is_repeat(*rank_);
}

void Caller::handshake(Reader& in, Writer out) {
  if (const std::int64_t version = in.integer(); version != kProtocolVersion) {
    fail(ErrorKind::kMismatch, "the client speaks version ", version, ", and the server ",
         kProtocolVersion, ". Install the same Convoy on all nodes");
  }
  client_ = in.integer();
  const auto server = static_cast<int>(in.integer(0, kMaxServers - 1));
  partition_ = {server, static_cast<int>(in.integer(server + 1, kMaxServers))};
  const auto rank = static_cast<int>(in.integer(0, kMaxTrainers - 1));
  trainers_ = static_cast<int>(in.integer(rank > 0 ? rank + 1 : 0, kMaxTrainers));
  timeout_ = std::chrono::milliseconds(in.integer(0, kMaxTimeoutMilliseconds));
  greeting_ = last(in, Greeting{in.flag(), in.flag(), in.flag()});
  auto session = service_.admit(client_, partition_);
  if (trainers_ > 0) {
    service_.sync_.connect(rank, trainers_, greeting_);
    rank_ = rank;
  }
  session_ = std::move(session);
  out.text(service_.incarnation_);
}

void Caller::perform(Op op, Reader& in, const CallPtr& call) {
  TableRegistry& registry = service_.registry_;
  switch (op) {
    case Op::kDeclare: {
      const Spec spec = Spec::decode(in.text());
      const bool is_new_rate = last(in, in.flag());
      // A client that only reads the tables may declare them too.
      const bool counts = rank_ || is_new_rate;
      if (!counts || may_change()) registry.declare(spec, is_new_rate);
      return conclude(call, no_fields);
    }
    case Op::kDescribe:
      return conclude(call, [&](Writer out) {
        registry.inspect(last(in, in.text()), [&](const Table& table) {
          out.text(table.spec().encode()).integer(table.rows.size());
          out.integer(table.rows.bytes() + table.candidates.bytes()).integer(table.steps.load());
        });
      });
    case Op::kPush:
      return push(in, call);
    case Op::kShrink:
      return shrink(in, call);
    case Op::kBarrier:
      return barrier(in, call);
    case Op::kStatus:
      return conclude(call, [status = last(in, &registry)->status()](Writer out) {
        out.text(status.base).integer(status.rows).integer(status.unsaved_rows);
      });
    case Op::kBeginSave:
      return begin_save(in, call);
    case Op::kWriteSave:
      return write_save(in, call);
    case Op::kStage:
      return stage(in, call);
    case Op::kAdopt: {
      const Adoption adoption = last(in, in.choice(Adoption::kNewRun));
      if (!may_change()) return conclude(call, no_fields);
      return conclude_aside(call, [&registry, adoption](Writer) { registry.adopt(adoption); });
    }
    case Op::kBeginEpoch: {
      const std::int64_t loop = in.integer();
      const std::int64_t epoch = last(in, in.integer());
      if (rank_) service_.sync_.begin_epoch(*rank_, loop, epoch);
      return conclude(call, no_fields);
    }
    default:  // kResumes. The others need no turn, and have been answered.
      conclude(call,
               [&](Writer out) { out.integer(service_.begin_loop(client_, last(in, in.text()))); });
  }
}

void Caller::leave(const Reader& in) {
  in.expect_end();
  if (rank_) service_.sync_.finish(*rank_);
  service_.forget(client_);
}

void Caller::pull(Reader& in, Writer out) {
  std::vector<TableRegistry::Pull> pulls;
  do {
    if (pulls.size() == kMaxTables) fail_invalid("a pull has more than ", kMaxTables, " batches");
    pulls.push_back({in.text(), in.choice(Columns::kBoth), in.flag(), in.array<Key>()});
  } while (!in.is_at_end());
  out.integer(service_.registry_.pull(pulls, out, pulled_));
}

void Caller::when_save_allows(const CallPtr& call, const std::function<void()>& action) {
  const TableRegistry::Delay delay = service_.registry_.push_delay();
  if (delay.time == 0s) return action();
  call->after(delay.time, [this, call, action, delay] {
    attempt(call, [&] { delay.is_full ? when_save_allows(call, action) : action(); });
  });
}

void Caller::push(Reader& in, const CallPtr& call) {
  const auto push = std::make_shared<Push>(Push{in.choice(Change::kMeasured)});
  const Pace pace = rank_ ? in.choice(Pace::kSlowest) : (in.integer(), Pace::kNobody);
  const std::int64_t staleness = in.integer(0, INT32_MAX);
  push->pulled = &pulled_;
  push->rate_factor = read_factor(in);
  push->scale = read_factor(in);
  std::vector<Update>& updates = push->updates;
  while (!in.is_at_end()) {
    Update update{in.text(), in.integer(0, kMaxSteps), in.array<Key>(), in.array<float>()};
    if (updates.size() == kMaxTables || (!updates.empty() && update.table <= updates.back().table))
      fail_invalid("a message is malformed: its tables are too many or out of order");
    updates.push_back(std::move(update));
  }
  const bool is_clipped = push->change == Change::kMeasure || push->change == Change::kMeasured;
  if (pace == Pace::kRound ? !is_clipped && push->change != Change::kGradient : is_clipped)
    fail_invalid("a message is malformed: only gradients have a mean");
  // With one trainer, the round checks the push at once.
  if (pace == Pace::kRound && trainers_ > 1) service_.registry_.check(*push);

  const TrainerSync::Done done = [this, call](const TrainerSync::Outcome& outcome) {
    conclude(call, [&](Writer out) {
      if (outcome.failure) std::rethrow_exception(outcome.failure);
      out.real(outcome.squares).integer(changes_told_ = service_.unlogged_changes_);
    });
  };
  if (!may_change()) return done({});
  if (greeting_.keeps_log && !greeting_.is_replay) service_.offer_replacement(changes_told_);
  when_save_allows(call, [=, this] {
    if (pace == Pace::kRound) return service_.sync_.round(*rank_, push, timeout_, done);
    if (pace == Pace::kSlowest)
      return service_.sync_.advance(*rank_, *push, staleness, timeout_, done);
    service_.registry_.apply(*push);
    done({});
  });
}

void Caller::shrink(Reader& in, const CallPtr& call) {
  const std::string table = in.text();
  const auto idle = static_cast<int>(in.integer(0, kMaxCount));
  const ShrinkOptions options{idle > 0 ? std::optional(idle) : std::nullopt,
                              static_cast<int>(in.integer(0, kMaxCount)), last(in, in.real())};
  const bool is_fraction = options.decay >= 0 && options.decay <= 1;
  if (!is_fraction) fail_invalid("decay must be from 0 to 1");
  conclude_aside(call, [this, table, options, is_new = may_change()](Writer out) {
    out.integer(is_new ? service_.registry_.shrink(table, options) : 0);
  });
}

void Caller::barrier(Reader& in, const CallPtr& call) {
  const std::string note = last(in, in.text());
  const TrainerSync::Done done = [this, call](const TrainerSync::Outcome& outcome) {
    conclude(call, [&](Writer out) {
      if (outcome.failure) std::rethrow_exception(outcome.failure);
      out.text(outcome.note).integer(outcome.replacements);
      out.integer(changes_told_ = service_.unlogged_changes_);
    });
  };
  rank_ ? service_.sync_.barrier(*rank_, note, timeout_, done) : done({.note = note});
}

void Caller::begin_save(Reader& in, const CallPtr& call) {
  const std::string stamp = in.text();
  const std::string parent = last(in, in.text());
  if (rank_ && service_.sync_.is_repeat(*rank_)) {
    fail(ErrorKind::kPeerLost, "lost a peer: the replacement of trainer ", *rank_,
         " cannot repeat a save, since the tables have moved on. So all have to restart");
  }
  conclude_aside(call, [this, stamp, parent](Writer out) {
    const auto snapshot = service_.registry_.begin_save(stamp, parent);
    out.integer(snapshot->file_count()).integer(snapshot->row_count());
  });
}

void Caller::write_save(Reader& in, const CallPtr& call) {
  const std::string url = in.text();
  checkpoint::Label label{.id = read_id(in), .time = wall_microseconds()};
  const std::string stamp = in.text();
  label.rank = static_cast<int>(in.integer(0, checkpoint::kMaxParts));
  label.world_size = static_cast<int>(last(in, in.integer(1, checkpoint::kMaxParts)));
  conclude_aside(call, [this, url, label, stamp](Writer out) {
    const auto open = [&] { return service_.options_.open(url); };
    out.text(encode_manifest(service_.registry_.write_save(stamp, open, label, partition_)));
    protocol::report(protocol::TablesStored{label.id.step});
  });
}

void Caller::stage(Reader& in, const CallPtr& call) {
  const std::string url = in.text();
  const std::string stamp = in.text();
  const bool is_again = in.flag();
  std::vector chain{read_id(in)};
  while (!in.is_at_end()) chain.push_back(read_id(in));
  conclude_aside(call, [=, this](Writer out) {
    const TableRegistry::Staged staged =
        service_.registry_.stage(service_.options_.open(url), chain, stamp, is_again, partition_);
    out.integer(staged.rows).text(join(staged.unsaved, ", ")).text(join(staged.undeclared, ", "));
  });
}

void Caller::restore(Reader& in, const CallPtr& call) {
  ReplayOffer offer{in.text(), in.text()};
  while (!in.is_at_end()) offer.reaches.push_back(in.text());
  if (!rank_) fail_invalid("a message is malformed: only trainers restore a server");
  const auto done = [this, call](const std::string& stamp, const std::exception_ptr& failure) {
    conclude(call, [&](Writer out) {
      if (failure) std::rethrow_exception(failure);
      out.text(stamp);
    });
  };
  if (!service_.restoration_.offer(*rank_, trainers_, std::move(offer), done)) return;
  service_.run_aside([&service = service_, partition = partition_] {
    service.restoration_.load(
        [&](const ReplayOffer& chosen) { service.restore(chosen, partition); });
  });
}

}  // namespace convoy::ps
