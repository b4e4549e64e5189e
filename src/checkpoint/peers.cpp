#include "checkpoint/peers.h"

#include "base/error.h"
#include "checkpoint/piece.h"

namespace convoy::checkpoint {
namespace {

// An outcome's first letter. For an error it is kFirstKind plus the ErrorKind.
constexpr char kDone = '.';
constexpr char kDamaged = '!';
constexpr char kFirstKind = 'a';

char letter_of(ErrorKind kind) { return static_cast<char>(kFirstKind + static_cast<int>(kind)); }

}  // namespace

std::vector<std::string> Peers::together(const std::function<std::string()>& action) {
  std::string outcome;
  std::exception_ptr own;
  try {
    outcome = kDone + action();
  } catch (const Damage& damage) {
    outcome = concat(kDamaged, damage.what());
  } catch (const Error& error) {
    outcome = concat(letter_of(error.kind()), error.what());
    own = std::current_exception();
  } catch (const std::exception& error) {
    outcome = concat(letter_of(ErrorKind::kInvalidArgument), error.what());
    own = std::current_exception();
  }
  std::vector<std::string> outcomes = gather(outcome);
  if (own) std::rethrow_exception(own);
  for (std::size_t rank = 0; rank < outcomes.size(); ++rank) {
    if (const char letter = outcomes[rank].at(0); letter >= kFirstKind) {
      fail(static_cast<ErrorKind>(letter - kFirstKind), "on rank ", rank, ": ",
           outcomes[rank].substr(1));
    }
  }
  for (std::string& text : outcomes) {
    if (text[0] == kDamaged) throw Damage(text.substr(1));
    text.erase(0, 1);
  }
  return outcomes;
}

}  // namespace convoy::checkpoint
