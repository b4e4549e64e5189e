#include "cli/checkpoint_commands.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <ctime>

#include "base/argv.h"
#include "base/error.h"
#include "base/programs.h"
#include "checkpoint/export.h"
#include "checkpoint/import.h"
#include "checkpoint/json.h"
#include "checkpoint/loader.h"
#include "checkpoint/retention.h"
#include "cli/arguments.h"
#include "cli/meter.h"
#include "cli/table_export_command.h"
#include "ps/lineage.h"

namespace convoy {
namespace {

using checkpoint::Damage;
using checkpoint::Directory;
using checkpoint::Id;
using checkpoint::Manifest;
using checkpoint::Reading;

constexpr std::string_view kCheckpointHelp = R"(Usage:
  convoy checkpoint list DIR                 the checkpoints, the newest first
  convoy checkpoint show DIR [--step N]      the tensors of the newest, or of one step
  convoy checkpoint verify DIR [--step N]    check every byte; exits with 1 if any is damaged
  convoy checkpoint prune DIR --keep N [--dry-run]
                                             delete all but the last N; one that is whole stays
  convoy checkpoint pin DIR [--step N]       keep the newest, or one step, from every deletion
  convoy checkpoint unpin DIR [--step N]     undo that
  convoy checkpoint export DIR [OUTPUT] [--step N] [--key NAME] [--max-shard-mb N]
                                             write the model as a folder for from_pretrained
  convoy checkpoint export DIR OUTPUT --format dcp [--step N]
                                             write the whole state as a checkpoint of torch's DCP
  convoy checkpoint export DIR FILE --table NAME [--step N] [--since STEP|DIR]
                                             write a parameter-server table, or its changes
  convoy checkpoint import SOURCE DIR        begin DIR with another tool's checkpoint

DIR and OUTPUT are local paths or s3://, hdfs:// or webhdfs:// URLs. OUTPUT is the current
directory by default, and may also be one file whose name ends in .safetensors. --key names the
model in the saved state ("model"). Weights above --max-shard-mb (5000) are cut into shards.
SOURCE is a folder of DCP or of Hugging Face, a safetensors file, or a file of torch.save. It is
local, and so is the OUTPUT for DCP. Those two commands need Python with torch.
)";

constexpr const char* kOnlyShared = "  no checkpoint, but later ones share its tensors";

void print_line(const std::string& line) { print(line + '\n'); }

std::string time_text(std::int64_t microseconds) {
  const std::time_t seconds = microseconds / 1'000'000;
  std::tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%F %T UTC", ::gmtime_r(&seconds, &parts));
  return text.data();
}

std::string author_of(const Manifest& manifest) {
  if (ps::is_save_of_tables(manifest)) return "tables";
  const bool is_imported = checkpoint::read_json(
      manifest.position, "the position",
      [](const checkpoint::Json& json) { return json.contains(checkpoint::kImportedKey); });
  return is_imported ? "imported" : counted(manifest.world_size, "rank");
}

/// Names the largest such tensor, since a small one may be only a best score or a mask.
std::string non_finite_note(const Manifest& manifest) {
  const checkpoint::Piece* largest = nullptr;
  for (std::size_t file = 0; file < manifest.file_count(); ++file) {
    for (const checkpoint::Piece& piece : manifest.file(file).pieces) {
      if (!piece.is_finite && (largest == nullptr || piece.bytes() > largest->bytes()))
        largest = &piece;
    }
  }
  return largest == nullptr ? "" : concat("  has NaN or infinity in '", largest->name, '\'');
}

std::string summary_of(const Id& id, const Manifest& manifest) {
  std::uint64_t shared = 0;
  for (const checkpoint::Part& file : manifest.shared) shared += file.piece_bytes();
  return concat(id.name(), "  step ", id.step, "  ", time_text(manifest.time), "  ",
                size_text(manifest.bytes()),
                shared > 0 ? concat(" and ", size_text(shared), " shared") : "", "  ",
                author_of(manifest), non_finite_note(manifest));
}

/// The other tools' formats hold pickles, which only Python can read and write.
[[noreturn]] void become_converter(std::vector<std::string> arguments) {
  const std::string python = find_python(current_environment());
  arguments.insert(arguments.begin(), {python, "-m", "convoy._convert"});
  // The current directory may be a download, whose files must not be imported.
  ::setenv("PYTHONSAFEPATH", "1", 1);  // NOLINT(concurrency-mt-unsafe): there is one thread.
  ::execv(python.c_str(), null_terminated(arguments).data());
  fail_errno("cannot run ", python);
}

class Inspection {
 public:
  explicit Inspection(const Arguments& arguments)
      : arguments_(arguments),
        directory_(arguments.positional[0], current_environment()),
        listing_(directory_.list()) {
    if (listing_.folders.empty() && !directory_.storage().stat(directory_.path_of("", ""))) {
      fail(ErrorKind::kSystem, directory_.url(), " does not exist");
    }
  }

  [[nodiscard]] int list() const {
    std::map<Id, std::string> marks;
    const std::set<Id> shared = listing_.shared_without({});
    bool is_newest = true;
    for (auto folder = listing_.folders.rbegin(); folder != listing_.folders.rend(); ++folder) {
      const Id& id = folder->first;
      try {
        if (!listing_.is_committed(id)) {
          print_line(id.name() + (shared.contains(id) ? kOnlyShared : "  unfinished"));
          continue;
        }
        const Manifest manifest = directory_.read_manifest(id);
        if (std::exchange(is_newest, false)) {
          for (const auto& [name, kept] : kept_by(manifest.position, listing_))
            marks[kept] += "  kept as " + name;
        }
        print_line(
            concat(summary_of(id, manifest), listing_.is_pinned(id) ? "  pinned" : "", marks[id]));
      } catch (const Damage& damage) {
        print_line(concat(id.name(), "  damaged: ", damage.what()));
      }
    }
    if (listing_.folders.empty()) print_line(directory_.url() + " has no checkpoint");
    return 0;
  }

  [[nodiscard]] int show() const {
    const Id id = chosen()[0];
    const Reading reading(directory_, id);
    print_line(summary_of(id, reading.manifest()));
    if (reading.manifest().position != "null")
      print_line("position: " + reading.manifest().position);
    for (const std::string& name : reading.names()) {
      const checkpoint::Piece& piece = reading.about(name);
      print_line(concat("  ", name, "  ", piece.dtype, ' ', checkpoint::shape_text(piece.whole)));
    }
    for (const auto& [name, other] : reading.manifest().ties)
      print_line(concat("  ", name, "  tied to ", other));
    return 0;
  }

  [[nodiscard]] int verify() const {
    int code = 0;
    for (const Id& id : chosen()) {
      if (is_whole(id)) {
        print_line(id.name() + "  whole");
      } else {
        code = 1;
      }
    }
    return code;
  }

  [[nodiscard]] int prune() const {
    const auto keep = arguments_.integer("keep", 1);
    if (!keep) fail_invalid("convoy checkpoint prune needs --keep N");
    const std::vector<Id> ids = chosen();
    const auto good = std::ranges::find_if(ids, [this](const Id& id) { return is_whole(id); });
    if (good == ids.end()) fail(ErrorKind::kSystem, "no checkpoint is whole, so none is deleted");
    const Manifest newest = directory_.read_manifest(*good);
    if (ps::is_save_of_tables(newest))
      fail_invalid("saves of tables build on each other, and their job deletes the old ones");
    const checkpoint::Retention retention =
        plan_retention(directory_, listing_, *good, newest,
                       static_cast<int>(std::min<std::int64_t>(*keep, INT32_MAX)), {});
    if (!arguments_.has("dry-run")) directory_.erase(listing_, retention.to_delete);
    const std::set<Id> shared = listing_.shared_without(retention.to_delete);
    for (const Id& id : retention.to_delete) {
      if (shared.contains(id) && !listing_.is_committed(id)) continue;
      print_line(concat(arguments_.has("dry-run") ? "would delete " : "deleted ", id.name(),
                        shared.contains(id) ? ", except the parts that later ones share" : ""));
    }
    std::set<Id> told;
    for (const auto& [name, id] : retention.not_finite) {
      if (id && told.insert(*id).second)
        print_line(concat("kept ", id->name(), ", the last in which '", name, "' is finite"));
    }
    for (const Id& id : listing_.linked)
      print_line(concat("kept ", id.name(), ", which is linked"));
    for (const Id& id : ids) {
      if (listing_.is_pinned(id)) print_line(concat("kept ", id.name(), ", which is pinned"));
    }
    for (const auto& [name, id] : kept_by(newest.position, listing_))
      print_line(concat("kept ", id.name(), ", which the job keeps as ", name));
    return 0;
  }

  [[nodiscard]] int pin() const {
    const Id id = chosen()[0];
    directory_.pin(id);
    if (!directory_.list().is_pinned(id))
      fail(ErrorKind::kSystem, "the job has deleted ", id.name(), " in this very moment");
    print_line("pinned " + id.name());
    return 0;
  }

  [[nodiscard]] int unpin() const {
    const std::vector<Id> ids = chosen();
    const auto id =
        std::ranges::find_if(ids, [this](const Id& each) { return listing_.is_pinned(each); });
    if (id == ids.end())
      fail(ErrorKind::kSystem, directory_.url(), " has no such pinned checkpoint");
    directory_.storage().remove({directory_.path_of(id->name(), checkpoint::kPinName)});
    print_line("unpinned " + id->name());
    return 0;
  }

  [[nodiscard]] int export_model() const {
    std::string output = arguments_.positional.size() > 1 ? arguments_.positional[1] : "";
    const auto step = arguments_.integer("step", 0);
    if (arguments_.has("table") || arguments_.has("since")) return run_table_export(arguments_);
    if (const std::string format = arguments_.text("format").value_or("safetensors");
        format == "dcp") {
      if (output.empty() || arguments_.has("key") || arguments_.has("max-shard-mb"))
        fail_invalid("--format dcp needs an OUTPUT, and takes neither --key nor --max-shard-mb");
      become_converter({"export", arguments_.positional[0], output, step ? concat(*step) : ""});
    } else if (format != "safetensors") {
      fail_invalid("--format is safetensors or dcp, not '", format, '\'');
    }
    const bool is_file = output.ends_with(".safetensors");
    const fs::Location place =
        fs::open_location(output.empty() ? "." : output, current_environment());
    checkpoint::ExportOptions options{.key = arguments_.text("key").value_or("")};
    if (const auto megabytes = arguments_.integer("max-shard-mb", 1))
      options.max_shard_bytes = std::min<std::uint64_t>(*megabytes, INT32_MAX) * 1'000'000;
    checkpoint::Peers alone;
    std::vector<std::string> files;
    const checkpoint::LoadOptions load{.step = step, .notes = complain};
    const auto loaded = load_newest(alone, directory_, load, [&](const Reading& reading) {
      Meter meter("exporting");
      options.progress = [&](std::uint64_t bytes, std::uint64_t total) {
        meter.show(bytes, total);
      };
      checkpoint::Exported exported =
          is_file ? export_file(reading, place, options) : export_folder(reading, place, options);
      files = std::move(exported.files);
      std::vector<std::string>& warnings = exported.warnings;
      if (ps::save_named_by(reading)) {
        warnings.emplace_back(
            "the file lacks the parameter servers' tables. Export each with --table");
      }
      return [warnings] {
        for (const std::string& warning : warnings) complain("warning: " + warning);
      };
    });
    if (!loaded.id) fail(ErrorKind::kSystem, directory_.url(), " has no checkpoint");
    for (const std::string& file : is_file ? std::vector{output} : files)
      print_line(concat("wrote step ", loaded.id->step, " to ",
                        is_file ? file : fs::join_path(output, file)));
    return 0;
  }

 private:
  /// The newest first, and at least one.
  [[nodiscard]] std::vector<Id> chosen() const {
    std::vector<Id> ids = listing_.committed();
    const auto step = arguments_.integer("step", 0);
    std::erase_if(ids, [&](const Id& id) { return step.value_or(id.step) != id.step; });
    if (ids.empty())
      fail(ErrorKind::kSystem, directory_.url(), " has no checkpoint",
           step ? concat(" of step ", *step) : "");
    return ids;
  }

  [[nodiscard]] bool is_whole(const Id& id) const {
    try {
      verify_with_tables(directory_, id);
      return true;
    } catch (const Damage& damage) {
      print_line(concat(id.name(), "  damaged: ", damage.what()));
      return false;
    }
  }

  /// A checkpoint needs the save of tables that it names, and a save those that it builds on.
  void verify_with_tables(const Directory& directory, const Id& id) const {
    const std::string path = fs::join_path(directory.url(), id.name());
    if (verified_.contains(path)) return;
    const Reading reading(directory, id);
    {
      Meter meter("verifying " + id.name());
      std::uint64_t total = reading.manifest().bytes();
      for (const checkpoint::Part& file : reading.manifest().shared) total += file.size;
      std::uint64_t done = 0;
      reading.verify([&](std::uint64_t bytes) { meter.show(done += bytes, total); });
    }
    const bool is_save = ps::is_save_of_tables(reading.manifest());
    const std::vector<Id> chain = is_save ? ps::chain_of(directory, id) : std::vector<Id>();
    const std::optional<Id> needed =
        chain.size() > 1 ? std::optional(chain[chain.size() - 2]) : ps::save_named_by(reading);
    try {
      const std::string folder = fs::join_path(directory.url(), ps::kTablesFolder);
      if (needed)
        verify_with_tables(is_save ? directory : Directory(folder, current_environment()), *needed);
    } catch (const Damage& damage) {
      throw Damage(concat("it needs the tables of ", needed->name(), ": ", damage.what()));
    }
    verified_.insert(path);
  }

  mutable std::set<std::string> verified_;
  const Arguments& arguments_;
  Directory directory_;
  checkpoint::Listing listing_;
};

struct Verb {
  std::vector<std::string> flags;
  std::size_t most_paths;
  int (Inspection::*run)() const;
};

}  // namespace

int run_checkpoint_command(std::span<const std::string> words) {
  const std::map<std::string, Verb> verbs{
      {"list", {{}, 1, &Inspection::list}},
      {"show", {{"step="}, 1, &Inspection::show}},
      {"verify", {{"step="}, 1, &Inspection::verify}},
      {"prune", {{"keep=", "dry-run"}, 1, &Inspection::prune}},
      {"pin", {{"step="}, 1, &Inspection::pin}},
      {"unpin", {{"step="}, 1, &Inspection::unpin}},
      {"export",
       {{"step=", "key=", "format=", "max-shard-mb=", "table=", "since="},
        2,
        &Inspection::export_model}},
      {"import", {{}, 2, nullptr}}};
  if (!words.empty() && (words[0] == "--help" || words[0] == "-h")) return print(kCheckpointHelp);
  const auto verb = words.empty() ? verbs.end() : verbs.find(words[0]);
  if (verb == verbs.end())
    fail_invalid("convoy checkpoint needs one of its verbs\n\n", kCheckpointHelp);
  const Arguments arguments("checkpoint " + words[0], words.subspan(1), verb->second.flags);
  if (arguments.has("help")) return print(kCheckpointHelp);
  if (arguments.positional.empty() || arguments.positional.size() > verb->second.most_paths) {
    fail_invalid("convoy checkpoint ", words[0], " needs the directory of the checkpoints\n\n",
                 kCheckpointHelp);
  }
  if (words[0] == "import") {
    if (arguments.positional.size() != 2)
      fail_invalid("convoy checkpoint import needs a SOURCE and a DIR\n\n", kCheckpointHelp);
    become_converter({"import", arguments.positional[0], arguments.positional[1]});
  }
  return (Inspection(arguments).*verb->second.run)();
}

}  // namespace convoy
