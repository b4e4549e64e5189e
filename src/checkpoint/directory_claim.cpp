#include "checkpoint/directory_claim.h"

#include "base/error.h"
#include "base/interrupt.h"

namespace convoy::checkpoint {

DirectoryClaim::DirectoryClaim(Directory directory, Holder self, Notes notes,
                               std::int64_t least_number, bool in_background)
    : directory_(std::move(directory)),
      self_(std::move(self)),
      notes_(std::move(notes)),
      number_(least_number) {
  if (!in_background) {
    take_lock();
    return;
  }
  first_try_ = std::async(std::launch::async, [this] {
    const InterruptScope scope([this] {
      if (is_closing_) fail(ErrorKind::kSystem, "the saver has closed");
    });
    try {
      take_lock();
    } catch (const Error& error) {
      if (!is_closing_)
        notes_(
            concat("warning: ", error.what(), ". Training goes on, and the next save tries again"));
    }
  });
}

void DirectoryClaim::take_lock() {
  number_ = lock_.emplace(directory_, self_, notes_, DirectoryLock::kLease, number_).number();
}

std::int64_t DirectoryClaim::ensure() {
  if (first_try_.valid()) first_try_.get();
  if (!lock_) take_lock();
  return number_;
}

}  // namespace convoy::checkpoint
