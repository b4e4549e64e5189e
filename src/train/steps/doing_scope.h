#pragma once

#include "events/progress.h"

namespace convoy::train {

/// While it lives, the launcher takes this worker to be doing that.
class DoingScope {
 public:
  explicit DoingScope(events::Doing doing) { events::own_progress().begin(doing); }
  DoingScope(const DoingScope&) = delete;
  DoingScope& operator=(const DoingScope&) = delete;
  ~DoingScope() { events::own_progress().begin(before_); }

 private:
  events::Doing before_ = events::own_progress().doing;
};

}  // namespace convoy::train
