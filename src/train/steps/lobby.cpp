#include "train/steps/lobby.h"

#include <convoy/steps.h>

#include <thread>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/local_socket.h"
#include "base/system.h"
#include "events/channel.h"
#include "events/progress.h"
#include "train/backend/backend.h"
#include "train/job/placement.h"
#include "train/steps/doing_scope.h"

namespace convoy::train {
namespace {

/// How long a wait goes on after news. A team that only grows finishes its step in that time.
constexpr Duration kGraceAfterNews = 100ms;
constexpr std::size_t kUsualText = 504;

struct Superseded : std::exception {};

Place place_of(const events::Event& event) {
  const auto number = [&](const char* name) { return static_cast<int>(event.integer(name)); };
  return {event.integer("generation"),
          number("rank"),
          number("size"),
          number("one_machine") != 0,
          event.text("name"),
          {event.text("store_host"), number("store_port")},
          {event.text("host"), number("port")},
          event.text("token")};
}

const char* describe(Meeting meeting) {
  if (meeting == Meeting::kCommit) return "step.commit";
  return meeting == Meeting::kReduce ? "job.all_reduce or job.barrier" : "the start of a step";
}

/// While it lives, the launcher takes this worker to be waiting for others.
class Waiting {
  DoingScope doing_{events::Doing::kWaiting};
  InterruptScope ticking_{[] { events::own_progress().tick(); }};
};

}  // namespace

Lobby::Lobby(GroupPtr group, at::Device device, Duration timeout)
    : group_(std::move(group)), device_(device), timeout_(timeout) {
  const Placement placement = read_placement(current_environment());
  place_.rank = placement.stands_for ? placement.stands_for->first : group_->getRank();
  place_.size = placement.stands_for ? placement.stands_for->second : group_->getSize();
  if (placement.stands_for) last_loop_held = -1;
  events::own_progress();
  if (placement.can_regroup) launcher_ = events::ask({events::kEntered});
  if (placement.stands_for && !launcher_)
    fail(ErrorKind::kSystem, "this worker is to join a team, but cannot reach its launcher");
}

bool Lobby::has_news() {
  while (launcher_ && is_readable(launcher_.get())) {
    const std::optional<LocalMessage> message = receive_local(launcher_.get());
    if (!message) fail(ErrorKind::kSystem, "the launcher has gone");
    const std::optional<events::Event> event = events::decode(message->bytes);
    if (!event || event->type != events::kTeam) continue;
    if (!news_) news_since_ = Clock::now();
    news_ = place_of(*event);
    has_news_of_loss_ |= event->integer("has_shrunk") != 0;
  }
  return news_.has_value();
}

bool Lobby::attempt(const std::function<void()>& action, bool is_patient) {
  if (!is_linked()) return false;
  const Waiting waiting;
  const events::Spending spending(events::Use::kCommunication);
  const TimePoint start = Clock::now();
  const InterruptScope scope([&] {
    // A load waits for no peer, and the next team needs its result too.
    if (events::own_progress().doing == events::Doing::kStoring) return;
    if (has_news() && (has_news_of_loss_ || !is_patient) &&
        Clock::now() - std::max(start, news_since_) > kGraceAfterNews)
      throw Superseded();
  });
  try {
    action();
    return true;
  } catch (const Superseded&) {
    is_broken_ = true;
  } catch (const Error& error) {
    if (!can_regroup() ||
        (error.kind() != ErrorKind::kPeerLost && error.kind() != ErrorKind::kTimeout))
      throw;
    note_break(place_.generation, error.what());
  }
  return false;
}

void Lobby::note_break(std::int64_t generation, const std::string& cause) {
  is_broken_ = true;
  if (!has_news())
    events::report({events::kBroken, {{"generation", concat(generation)}, {"cause", cause}}});
}

void Lobby::close() {
  if (before_unlinking) before_unlinking();
  link_.reset();
  is_broken_ = false;
}

void Lobby::open_link(const StorePtr& store) {
  link_ = place_.one_machine && device_.is_cpu()
              ? link_by_memory(place_, timeout_)
              : link_by_network(place_, store, device_, timeout_);
}

void Lobby::regroup(const std::function<void()>& check) {
  close();
  if (!can_regroup()) return link_fixed_team();
  const Waiting waiting;
  const InterruptScope scope(check);
  while (!link_) {
    if (!has_news() && !wait_readable(launcher_.get(), Clock::now() + timeout_)) {
      fail(ErrorKind::kTimeout, "no team was named within ", seconds_text(timeout_),
           ". All workers must enter job.steps");
    }
    if (!has_news()) continue;
    place_ = *std::exchange(news_, std::nullopt);
    has_news_of_loss_ = false;
    const InterruptScope newer([this] {
      if (has_news()) throw Superseded();
    });
    try {
      open_link({});
    } catch (const Superseded&) {
      continue;
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kInvalidArgument) throw;
      note_break(place_.generation, error.what());
    }
  }
  is_broken_ = false;
}

void Lobby::link_fixed_team() {
  const StorePtr store = c10::make_intrusive<c10d::PrefixStore>(
      concat("convoy_steps/", ++place_.generation), group_->getStore());
  const auto* backend = dynamic_cast<Backend*>(group_->getBackend(at::kCPU).get());
  place_.one_machine = place_.size == 1 || (backend != nullptr && backend->on_one_machine());
  if (place_.rank == 0) store->set("name", random_hex(24));
  place_.name = store->get_to_str("name");
  open_link(store);
}

void Lobby::all_reduce(const at::Tensor& tensor, const c10d::ReduceOp& op) {
  const at::NoGradGuard no_grad;
  const auto reduce = [&] {
    meet(*link_, Meeting::kReduce, "");
    link_->all_reduce(tensor, op);
  };
  // Unlike a step, this is not done again, so a worker that only joins must not end it.
  if (is_catching_up || attempt(reduce, true)) return;
  throw TeamChanged(
      "lost a peer: a worker was lost before job.all_reduce was done. Inside job.steps, catch "
      "TeamChanged and the loop goes on");
}

std::vector<std::string> meet(Link& link, Meeting meeting, const std::string& text) {
  std::vector<std::string> texts = link.gather(static_cast<char>(meeting) + text, kUsualText);
  for (std::size_t rank = 0; rank < texts.size(); ++rank) {
    if (texts[rank].at(0) == texts[0].at(0)) continue;
    fail(ErrorKind::kMismatch, "rank 0 is in ", describe(static_cast<Meeting>(texts[0][0])),
         ", but rank ", rank, " in ", describe(static_cast<Meeting>(texts[rank][0])),
         ". All workers must make the same calls");
  }
  for (std::string& each : texts) each.erase(0, 1);
  return texts;
}

}  // namespace convoy::train
