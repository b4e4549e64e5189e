#include "ps/restoration.h"

#include "base/error.h"

namespace convoy::ps {
namespace {

/// Each trainer has a thread that calls a new server at once.
constexpr Duration kTimeForAllOffers = 15s;

/// Returns the offer whose `stored` save all trainers reach back to, or null. A trainer forgets
/// what came before a save once it hears of its commit, which the others may not have yet.
const ReplayOffer* choose_offer(std::span<const ReplayOffer> offers) {
  const auto found = std::ranges::find_if(offers, [&](const ReplayOffer& candidate) {
    return std::ranges::all_of(offers, [&](const ReplayOffer& other) {
      return std::ranges::count(other.reaches, candidate.stored) > 0;
    });
  });
  return found == offers.end() ? nullptr : &*found;
}

}  // namespace

bool Restoration::offer(int rank, int trainers, ReplayOffer offer, Done done) {
  std::unique_lock lock(mutex_);
  waiting_.push_back(std::move(done));
  if (const auto result = result_) {
    conclude(lock, result->first, result->second);
    return false;
  }
  if (is_loading_) return false;
  if (offers_.empty()) deadline_ = Clock::now() + kTimeForAllOffers;
  offers_[rank] = std::move(offer);
  is_loading_ = std::ssize(offers_) == trainers;
  return is_loading_;
}

void Restoration::load(const std::function<void(const ReplayOffer&)>& action) {
  std::vector<ReplayOffer> offers;
  offers.reserve(offers_.size());
  for (const auto& [rank, offer] : offers_) offers.push_back(offer);
  const ReplayOffer* chosen = choose_offer(offers);
  std::exception_ptr failure;
  try {
    if (chosen == nullptr)
      fail(ErrorKind::kPeerLost, "not all trainers have kept their requests since the last save");
    action(*chosen);
  } catch (...) {
    failure = std::current_exception();
  }
  std::unique_lock lock(mutex_);
  conclude(lock, chosen != nullptr ? chosen->stored : "", failure);
}

void Restoration::tick() {
  std::unique_lock lock(mutex_);
  if (result_ || is_loading_ || Clock::now() < deadline_) return;
  int absent = 0;
  while (offers_.contains(absent)) ++absent;
  conclude(lock, "",
           std::make_exception_ptr(Error(
               ErrorKind::kPeerLost,
               concat("trainer ", absent, " has finished, or cannot send its requests again"))));
}

void Restoration::stop() {
  std::vector<Done> dropped;
  const std::scoped_lock lock(mutex_);
  dropped.swap(waiting_);
}

void Restoration::conclude(std::unique_lock<std::mutex>& lock, const std::string& stamp,
                           const std::exception_ptr& failure) {
  result_ = {stamp, failure};
  const std::vector<Done> waiting = std::exchange(waiting_, {});
  lock.unlock();
  for (const Done& done : waiting) done(stamp, failure);
}

}  // namespace convoy::ps
