#include "cli/table_export_command.h"

#include "base/error.h"
#include "ps/lineage.h"
#include "ps/table_export.h"

namespace convoy {
namespace {

using SaveOfTables = std::pair<checkpoint::Directory, checkpoint::Id>;

/// `url` holds a job's checkpoints, or saves of tables. A save may outlive its checkpoint, since
/// later saves build on it.
SaveOfTables find_save_of_tables(const std::string& url, std::optional<std::int64_t> step) {
  const checkpoint::Directory given(url, current_environment());
  const checkpoint::Directory inside(fs::join_path(given.url(), ps::kTablesFolder),
                                     current_environment());
  std::set<std::int64_t> steps;
  for (const checkpoint::Directory* directory : {&given, &inside}) {
    for (const checkpoint::Id& id : directory->list().committed()) {
      steps.insert(id.step);
      if (step.value_or(id.step) != id.step) continue;
      const checkpoint::Reading reading(*directory, id);
      if (ps::is_save_of_tables(reading.manifest())) return {*directory, id};
      if (const std::optional<checkpoint::Id> named = ps::save_named_by(reading))
        return {inside, *named};
      fail_invalid(given.url(), " is from a job without parameter servers");
    }
  }
  if (steps.empty()) fail(ErrorKind::kSystem, given.url(), " has no checkpoint");
  fail(ErrorKind::kSystem, given.url(), " has no tables of step ", step.value_or(0),
       ", only of the steps ", join(std::vector(steps.begin(), steps.end()), ", "),
       ". To keep a step, use convoy checkpoint pin");
}

}  // namespace

int run_table_export(const Arguments& arguments) {
  const std::string output = arguments.positional.size() > 1 ? arguments.positional[1] : "";
  if (!arguments.has("table") || output.empty() || arguments.has("key") ||
      arguments.has("max-shard-mb") ||
      arguments.text("format").value_or("safetensors") != "safetensors") {
    fail_invalid("a table's export is: convoy checkpoint export DIR FILE.safetensors --table NAME ",
                 "[--step N] [--since STEP|DIR]");
  }
  if (!output.ends_with(".safetensors"))
    fail_invalid("the name of a table's export must end in .safetensors, unlike '", output, '\'');
  const std::string& url = arguments.positional[0];
  const auto [saves, id] = find_save_of_tables(url, arguments.integer("step", 0));
  ps::TableExportOptions options{.table = arguments.text("table").value()};
  if (const std::optional<std::string> since = arguments.text("since")) {
    const std::optional<std::int64_t> step = parse_integer(*since);
    if (step > id.step) fail_invalid("--since ", *step, " is after the exported step, ", id.step);
    options.since = find_save_of_tables(step ? url : *since, step);
  }
  const ps::ExportedTable exported =
      export_table(saves, id, fs::open_location(output, current_environment()), options);
  const std::string changes =
      options.since ? concat(" that differ from step ", options.since->second.step, ", and ",
                             counted(static_cast<std::int64_t>(exported.removed), "removed key"))
                    : "";
  return print(concat("wrote step ", id.step, " to ", output, ": ",
                      counted(static_cast<std::int64_t>(exported.rows), "row"), changes, '\n'));
}

}  // namespace convoy
