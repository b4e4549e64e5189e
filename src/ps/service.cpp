#include "ps/service.h"

#include "base/system.h"
#include "protocol/channel.h"

namespace convoy::ps {
namespace {

constexpr std::int64_t kMaxTimeoutMilliseconds = std::int64_t{1} << 40;
constexpr std::int64_t kMaxSteps = std::int64_t{1} << 60;

checkpoint::Id read_id(Reader& in) {
  const std::optional<checkpoint::Id> id = checkpoint::Id::parse(in.text());
  if (!id) fail_invalid("a message is malformed: it names no save");
  return *id;
}

}  // namespace

Service::Service(ServiceOptions options)
    : options_(std::move(options)),
      incarnation_(random_hex(16)),
      registry_(options_.memory_limit),
      sync_(options_.grace) {}

std::shared_ptr<Service::Caller::Session> Service::admit(std::int64_t client, Partition partition) {
  const std::scoped_lock lock(mutex_);
  if (partition_.value_or(partition) != partition) {
    fail(ErrorKind::kMismatch, "this is server ", partition_->server, " of ", partition_->servers,
         " to earlier clients, not ", partition.server, " of ", partition.servers,
         ". Give all clients the same list of servers");
  }
  partition_ = partition;
  if (sessions_.size() >= kMaxSessions && !sessions_.contains(client))
    std::erase_if(sessions_, [](const auto& entry) { return entry.second.use_count() == 1; });
  std::shared_ptr<Caller::Session>& session = sessions_[client];
  if (!session) session = std::make_shared<Caller::Session>();
  return session;
}

bool Service::begin_loop(std::int64_t client, const std::string& directory) {
  protocol::report(protocol::Checkpointing{});  // For a launcher that has no trainers.
  const std::scoped_lock lock(mutex_);
  const auto [earlier, earlier_directory] = std::exchange(last_loop_, {client, directory});
  return earlier != client && earlier_directory == directory;
}

// NOLINTNEXTLINE(bugprone-exception-escape): the rank was checked when it connected.
Service::Caller::~Caller() {
  if (rank_) service_.sync_.disconnect(*rank_);
}

void Service::Caller::answer(const net::Frame& request, net::Frame& reply) {
  std::unique_lock<std::mutex> turn;
  reply.resize(0);
  Writer out = Writer(reply).integer(kSucceeded);
  try {
    Reader in(request);
    const Op op = in.choice(Op::kGoodbye);
    const std::int64_t sequence = in.integer();
    if ((op == Op::kHello) != (session_ == nullptr))
      fail_invalid("a message is malformed: a connection begins with one greeting");
    if (op == Op::kHello) return handshake(in, out);
    if (op == Op::kPull) return pull(in, out);
    if (op == Op::kGoodbye) return leave(in);

    // The same request may still be at work for a connection that has broken.
    std::unique_lock lock(session_->mutex);
    if (sequence < session_->sequence || sequence < 1)
      fail_invalid("request ", sequence, " comes after request ", session_->sequence);
    if (sequence == session_->sequence) {
      reply.resize(session_->reply.size());
      std::copy(session_->reply.begin(), session_->reply.end(), reply.data());
      return;
    }
    session_->sequence = sequence;
    turn = std::move(lock);
    perform(op, in, out);
  } catch (const std::exception& error) {
    write_failure(reply, error);
  }
  if (turn) session_->reply = reply.view();
}

void Service::Caller::handshake(Reader& in, Writer out) {
  if (const std::int64_t version = in.integer(); version != kProtocolVersion) {
    fail(ErrorKind::kMismatch, "the client speaks version ", version, ", and the server ",
         kProtocolVersion, ". Install the same Convoy on all nodes");
  }
  client_ = in.integer();
  const auto server = static_cast<int>(in.integer(0, kMaxServers - 1));
  partition_ = {server, static_cast<int>(in.integer(server + 1, kMaxServers))};
  const auto rank = static_cast<int>(in.integer(0, kMaxTrainers - 1));
  const auto trainers = static_cast<int>(in.integer(rank > 0 ? rank + 1 : 0, kMaxTrainers));
  timeout_ = std::chrono::milliseconds(in.integer(0, kMaxTimeoutMilliseconds));
  in.expect_end();
  auto session = service_.admit(client_, partition_);
  if (trainers > 0) {
    service_.sync_.connect(rank, trainers);
    rank_ = rank;
  }
  session_ = std::move(session);
  out.text(service_.incarnation_);
}

void Service::Caller::perform(Op op, Reader& in, Writer out) {
  TableRegistry& registry = service_.registry_;
  // A request is read to its end before anything is done about it.
  const auto last = [&in](auto field) {
    in.expect_end();
    return field;
  };
  switch (op) {
    case Op::kDeclare: {
      const Spec spec = Spec::decode(in.text());
      return registry.declare(spec, last(in.flag()));
    }
    case Op::kDescribe:
      return registry.use(last(in.text()), [&](const Table& table) {
        out.text(table.spec().encode()).integer(table.rows.size());
        out.integer(table.rows.bytes() + table.candidates.bytes()).integer(table.steps);
      });
    case Op::kPush:
      return push(in);
    case Op::kShrink: {
      const std::string table = in.text();
      const auto idle = static_cast<int>(in.integer(0, kMaxCount));
      const ShrinkOptions options{idle > 0 ? std::optional(idle) : std::nullopt,
                                  static_cast<int>(in.integer(0, kMaxCount)), last(in.real())};
      const bool is_fraction = options.decay >= 0 && options.decay <= 1;
      if (!is_fraction) fail_invalid("decay must be from 0 to 1");
      out.integer(registry.shrink(table, options));
      return;
    }
    case Op::kBarrier:
      if (last(rank_)) service_.sync_.barrier(*rank_, timeout_);
      return;
    case Op::kStatus: {
      const TableRegistry::Status status = last(&registry)->status();
      out.text(status.base).integer(status.rows).integer(status.unsaved_rows);
      return;
    }
    case Op::kSave:
      return save(in, out);
    case Op::kStage:
      return stage(in, out);
    case Op::kAdopt:
      return registry.adopt(last(in.flag()));
    default:  // kResumes. The others need no turn, and have been answered.
      out.integer(service_.begin_loop(client_, last(in.text())));
  }
}

/// It does not wait for the session's previous request, which Ctrl-C may have abandoned.
void Service::Caller::leave(const Reader& in) {
  in.expect_end();
  if (rank_) service_.sync_.finish(*rank_);
  const std::scoped_lock lock(service_.mutex_);
  service_.sessions_.erase(client_);
}

void Service::Caller::pull(Reader& in, Writer out) {
  const std::string name = in.text();
  const Columns columns = in.choice(Columns::kBoth);
  const bool create = in.flag();
  const Keys keys = in.array<Key>();
  in.expect_end();
  service_.registry_.use(name, [&](Table& table) {
    table.pull(keys, columns, create,
               out.room_for<float>(keys.size() * table.spec().width(columns)));
  });
}

void Service::Caller::push(Reader& in) {
  const Change change = in.choice(Change::kAssignIfAbsent);
  const Pace pace = in.choice(Pace::kSlowest);
  const std::int64_t staleness = in.integer(0, INT32_MAX);
  std::vector<Update> updates;
  while (!in.is_at_end()) {
    Update update{in.text(), in.integer(0, kMaxSteps), in.array<Key>(), in.array<float>()};
    // The order is also the one in which tables are locked.
    if (updates.size() == kMaxTables || (!updates.empty() && update.table <= updates.back().table))
      fail_invalid("a message is malformed: its tables are too many or out of order");
    updates.push_back(std::move(update));
  }
  TableRegistry& registry = service_.registry_;
  const auto apply = [&] { registry.apply(change, updates); };
  if (!rank_ || pace == Pace::kNobody) return apply();
  if (pace == Pace::kSlowest) return service_.sync_.advance(*rank_, apply, staleness, timeout_);
  if (change != Change::kGradient)
    fail_invalid("a message is malformed: only gradients have a mean");
  registry.check(updates);
  service_.sync_.round(*rank_, updates, registry, timeout_);
}

void Service::Caller::save(Reader& in, Writer out) {
  const std::string url = in.text();
  const checkpoint::Id id = read_id(in);
  const std::string stamp = in.text();
  const std::string parent = in.text();
  in.expect_end();
  const Written written =
      service_.registry_.save(service_.options_.open(url), id, stamp, parent, partition_);
  protocol::report(protocol::TablesStored{id.step});
  out.text(written.receipt).integer(written.rows);
}

void Service::Caller::stage(Reader& in, Writer out) {
  const std::string url = in.text();
  const std::string stamp = in.text();
  const bool is_again = in.flag();
  std::vector chain{read_id(in)};
  while (!in.is_at_end()) chain.push_back(read_id(in));
  const checkpoint::Directory directory = service_.options_.open(url);
  const TableRegistry::Staged staged =
      service_.registry_.stage(directory, chain, stamp, is_again, partition_);
  out.integer(staged.rows).text(join(staged.unsaved, ", ")).text(join(staged.undeclared, ", "));
}

}  // namespace convoy::ps
