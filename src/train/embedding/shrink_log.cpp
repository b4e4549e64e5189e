#include "train/embedding/shrink_log.h"

#include <iomanip>
#include <sstream>

#include "base/system.h"
#include "checkpoint/directory.h"
#include "ps/client_state.h"
#include "train/embedding/embedding_session.h"
#include "train/embedding/trainer_role.h"

namespace convoy::train {
namespace {

constexpr const char* kShrinksFolder = "shrinks";
constexpr std::string_view kShrinkLogHeader = "convoy-shrinks 1\n";
constexpr std::size_t kLongestShrinkLog = std::size_t{16} << 20;

std::string shrink_log_prefix(std::int64_t step) { return concat("step-", step, ".rank-"); }

/// "TABLE MAX_IDLE MIN_COUNT DECAY". A max_idle of 0 stands for none.
std::string shrink_line(const std::string& table, const ps::ShrinkOptions& options) {
  std::ostringstream line;
  line << table << ' ' << options.max_idle.value_or(0) << ' ' << options.min_count << ' '
       << std::setprecision(17) << options.decay << '\n';
  return line.str();
}

void repeat_shrink(const ps::Client& client, const std::string& line, const std::string& path) {
  std::istringstream fields(line);
  std::string table;
  int max_idle = 0;
  ps::ShrinkOptions options;
  if (!(fields >> table >> max_idle >> options.min_count >> options.decay))
    fail(ErrorKind::kSystem, path, " is damaged. Delete it to resume without those shrinks");
  if (max_idle > 0) options.max_idle = max_idle;
  try {
    notify(concat("repeated the shrink of '", table, "' that followed the checkpoint, which drops ",
                  counted(client.shrink(table, options), "row")));
  } catch (const Error& error) {
    // A table that the script made after its loop does not exist yet.
    if (error.kind() != ErrorKind::kInvalidArgument) throw;
    notify(concat("warning: a shrink that followed the checkpoint is left out: ", error.what()));
  }
}

}  // namespace

void log_shrinks(const std::string& directory, std::int64_t step) {
  EmbeddingSession* session = EmbeddingSession::find();
  if (session == nullptr) return;
  ps::Client::State& state = session->client().state();
  const auto turn = state.turn();
  const checkpoint::Directory folder(directory, current_environment());
  const std::string name = concat(shrink_log_prefix(step), state.links.options().rank);
  // This run has the tables from before an earlier run's shrinks, so those no longer count.
  if (folder.storage().stat(folder.path_of(kShrinksFolder, name)))
    folder.storage().remove({folder.path_of(kShrinksFolder, name)});
  state.after_shrink = [folder, name, text = std::string(kShrinkLogHeader)](
                           const std::string& table, const ps::ShrinkOptions& options) mutable {
    text += shrink_line(table, options);
    fs::MemorySource source(text);
    folder.storage().write(folder.path_of(kShrinksFolder, name), source);
  };
}

void stop_logging_shrinks() {
  EmbeddingSession* session = EmbeddingSession::find();
  if (session == nullptr) return;
  const auto turn = session->client().state().turn();
  session->client().state().after_shrink = nullptr;
}

void repeat_logged_shrinks(const std::string& directory, std::int64_t step) {
  EmbeddingSession* session = EmbeddingSession::find();
  if (session == nullptr) return;
  if (session->client().state().links.options().rank == 0) {
    const checkpoint::Directory folder(directory, current_environment());
    for (const fs::Entry& file : folder.storage().list(folder.path_of(kShrinksFolder, ""), false)) {
      if (!file.path.starts_with(shrink_log_prefix(step))) continue;
      const std::string path = folder.path_of(kShrinksFolder, file.path);
      const std::string text =
          fs::read_whole(folder.storage(), path, kLongestShrinkLog).value_or("");
      if (!text.starts_with(kShrinkLogHeader))
        fail(ErrorKind::kMismatch, path, " is damaged, or is from a later version of Convoy");
      for (const std::string& line : split(trim(text).substr(kShrinkLogHeader.size()), '\n'))
        repeat_shrink(session->client(), line, path);
    }
  }
  meet_at_servers();
}

}  // namespace convoy::train
