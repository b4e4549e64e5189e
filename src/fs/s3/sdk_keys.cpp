#include "fs/s3/sdk_keys.h"

#include <unistd.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <thread>

#include "base/error.h"
#include "base/interrupt.h"
#include "base/programs.h"
#include "base/system.h"
#include "fs/command.h"
#include "fs/retry.h"
#include "fs/task_group.h"

namespace convoy::fs {
namespace {

constexpr std::string_view kPrintKeysScript =
#include "print_keys.inc"
    ;

constexpr std::size_t kMaxAnswerBytes = std::size_t{1} << 20;
/// An instance's role offers new keys at least this long before the old ones expire.
constexpr Duration kRenewalMargin = 5min;
/// Keys that name no expiry, or a later one, are fetched anew after this long.
constexpr Duration kLongestLife = 12h;
constexpr Duration kLongestFetch = 60s;
constexpr std::string_view kAnswerStart = "{\"";

struct Answer {
  AwsKeys keys;
  Duration life;
};

Command command_for(const Environment& environment, const AwsSettings& settings) {
  Command command{.environment = environment};
  try {
    command.arguments = {find_python(environment), "-"};
  } catch (const Error& error) {
    throw Fault(false, concat("roles, SSO and credential_process need Python with botocore: ",
                              error.what()));
  }
  // botocore must see the profile and the region that Convoy does. It takes an empty variable for a
  // value, and reads only the older name for the region.
  command.environment["AWS_PROFILE"] = settings.profile;
  std::erase_if(command.environment, [](const auto& variable) {
    const auto& [name, value] = variable;
    return (name.starts_with("AWS_") && value.empty()) || name == "AWS_DEFAULT_PROFILE" ||
           (name == "AWS_PROFILE" && value == "default");
  });
  command.environment["AWS_DEFAULT_REGION"] = settings.region;
  return command;
}

/// The script's line of JSON. Python's start-up files may print other lines before it.
std::string run_script(Command command, Duration limit) {
  MemorySource script(kPrintKeysScript);
  std::string line;
  command.input = &script;
  command.output = [&](std::string_view bytes) {
    for (const char c : bytes) {
      if (c == '\n' && line.starts_with(kAnswerStart)) return false;
      if (c == '\n')
        line.clear();
      else
        line += c;
    }
    if (line.size() > kMaxAnswerBytes) throw Fault(false, "botocore's answer is larger than 1 MiB");
    return true;
  };
  const Ending ending = run_command(command, std::min(limit, kLongestFetch));
  if (line.starts_with(kAnswerStart)) return line;
  // A signal that was meant for the job may have ended it.
  throw Fault(shell_exit_code(ending.wait_status) > 128,
              concat(command.arguments[0], ' ', describe_exit(ending.wait_status),
                     " and printed no keys", last_error_line(ending.errors)));
}

Answer ask_botocore(const Environment& environment, const AwsSettings& settings, Duration limit) {
  const std::string line = run_script(command_for(environment, settings), limit);
  try {
    const nlohmann::json json = nlohmann::json::parse(line);
    if (json.contains("error"))
      throw Fault(json.value("may_pass", false),
                  std::string(trim(json["error"].get<std::string>())));
    Answer answer{{json.at("access_key"), json.at("secret_key"), json.at("session_token")},
                  kLongestLife};
    check_keys(answer.keys);
    if (const nlohmann::json& expiry = json.at("expiry"); !expiry.is_null()) {
      const double left = expiry.get<double>() - static_cast<double>(wall_microseconds()) / 1e6;
      answer.life =
          from_seconds(std::clamp(left, 0.0, std::chrono::duration<double>(kLongestLife).count()));
    }
    return answer;
  } catch (const nlohmann::json::exception&) {  // Its message could quote a key.
    throw Fault(false, "botocore's answer holds no keys");
  }
}

}  // namespace

SdkKeys& SdkKeys::shared(const Environment& environment) {
  static std::mutex mutex;
  static auto& all = *new std::map<Environment, SdkKeys>;  // Savers may outlive static objects.
  Environment chosen = environment;
  std::erase_if(chosen, [](const auto& variable) {
    return !variable.first.starts_with("AWS_") && variable.first != "HOME";
  });
  const std::scoped_lock lock(mutex);
  return all[chosen];
}

SdkKeys::Found SdkKeys::get(const Environment& environment, const AwsSettings& settings,
                            Duration limit) {
  for (const TimePoint deadline = Clock::now() + limit; Clock::now() < deadline;) {
    std::unique_lock lock(mutex_);
    const bool is_being_renewed = renewing_process_ == ::getpid();
    if (WallClock::now() < (is_being_renewed ? expiry_ : renewal_)) return {keys_};
    if (!is_being_renewed) {
      renewing_process_ = ::getpid();
      lock.unlock();
      return renew(environment, settings, limit);
    }
    lock.unlock();
    check_cancelled();
    std::this_thread::sleep_for(kWaitSlice);
  }
  throw Fault(true, "the credentials are still being renewed", limit);
}

SdkKeys::Found SdkKeys::renew(const Environment& environment, const AwsSettings& settings,
                              Duration limit) {
  try {
    const Answer answer = ask_botocore(environment, settings, limit);
    const std::scoped_lock lock(mutex_);
    renewing_process_ = 0;
    keys_ = answer.keys;
    expiry_ = WallClock::now() + answer.life;
    schedule_renewal();
    return {keys_, true};
  } catch (const Fault& fault) {
    const std::scoped_lock lock(mutex_);
    renewing_process_ = 0;
    schedule_renewal();
    if (WallClock::now() < expiry_) return {keys_};
    // A source that has worked before is more likely down than wrongly set up.
    if (!keys_.access_key.empty()) {
      throw Fault(true, concat("the credentials could not be renewed: ", fault.what()),
                  fault.silence);
    }
    throw Fault(fault.may_pass,
                concat("there are no credentials. No keys of AWS_ACCESS_KEY_ID or of the profile '",
                       settings.profile, "' apply, and ", fault.what()),
                fault.silence);
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    renewing_process_ = 0;
    throw;
  }
}

void SdkKeys::schedule_renewal() {
  const Duration left = std::max<Duration>(expiry_ - WallClock::now(), 0s);
  renewal_ = expiry_ - std::min(left / 2, kRenewalMargin);
}

void SdkKeys::discard(const AwsKeys& keys) {
  const std::scoped_lock lock(mutex_);
  if (keys == keys_) expiry_ = renewal_ = {};
}

}  // namespace convoy::fs
