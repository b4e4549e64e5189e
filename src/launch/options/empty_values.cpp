#include "launch/options/empty_values.h"

#include <set>

namespace convoy::launch {

void refuse_empty(const Settings& settings, const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (const Setting* empty = settings.find_empty(name))
      fail_invalid(empty->origin, " is empty. Give it a value, or leave it out");
  }
}

void check_empty_values(const Settings& settings, JobSpec& spec) {
  static const std::set<std::string> kJobShape{"ips", "nnodes", "servers", "trainers"};
  for (const Flag& flag : all_flags()) {
    const Setting* empty = settings.find_empty(flag.name());
    if (empty == nullptr) continue;
    // To empty a variable is also the usual way to unset it for one command.
    const bool is_variable = empty->source == Setting::Source::kEnvironment;
    const bool shapes_job = kJobShape.contains(flag.name());
    if (shapes_job && !is_variable) refuse_empty(settings, {flag.name()});
    if (shapes_job || !is_variable || flag.name() == "checkpoint-dir")
      spec.notes.push_back(empty->origin + " is empty, so it has no effect");
  }
}

}  // namespace convoy::launch
