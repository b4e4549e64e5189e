#pragma once

#include <span>

#include "launch/spec/job_spec.h"

namespace convoy {

/// `convoy doctor ...`. Returns the exit code.
int run_doctor(std::span<const std::string> words);

namespace doctor {

/// What one check has found.
struct Finding {
  enum class Level : std::uint8_t { kFine, kWarning, kFailed };

  Level level;
  std::string text;
  std::string advice;  ///< What to do, unless all is fine.
};

inline Finding fine(std::string text) { return {Finding::Level::kFine, std::move(text)}; }
inline Finding warning(std::string text, std::string advice) {
  return {Finding::Level::kWarning, std::move(text), std::move(advice)};
}
inline Finding failed(std::string text, std::string advice) {
  return {Finding::Level::kFailed, std::move(text), std::move(advice)};
}

/// What the job's Python says of itself, by name.
using Facts = std::map<std::string, std::string>;

/// `python` is empty if there is none.
Facts ask_python(const std::string& python, const Environment& environment);

Finding check_torch(Facts facts);
Finding check_devices(const launch::JobSpec& spec, Facts facts);
Finding check_shared_memory();
Finding check_logs(const launch::JobSpec& spec);
Finding check_descriptors(const launch::JobSpec& spec);

Finding check_address(const launch::JobSpec& spec);
Finding check_store(const launch::JobSpec& spec, Duration timeout);
Finding check_checkpoints(const launch::JobSpec& spec, Duration timeout);

}  // namespace doctor

}  // namespace convoy
