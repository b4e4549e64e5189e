#pragma once

#include <string>
#include <vector>

#include "launch/spec/job_spec.h"

namespace convoy::launch {

/// Keeps the environment's secrets out of what the launcher itself writes. It never writes
/// inherited variables, but a secret may have been expanded into an argument or a traceback.
class Secrets {
 public:
  /// A variable is secret if its name suggests so. Values under 6 bytes are not hidden, since they
  /// would match other text by chance.
  Secrets(const Environment& environment, const StoreSpec& store);

  [[nodiscard]] std::string hide(std::string text) const;

 private:
  std::vector<std::string> values_;
};

}  // namespace convoy::launch
