#include "checkpoint/import.h"

#include "base/error.h"
#include "checkpoint/json.h"

namespace convoy::checkpoint {

Importer::Importer(Directory directory, int parts, Notes notes)
    : directory_(std::move(directory)),
      notes_(std::move(notes)),
      lock_(directory_, Holder::self("", 0), notes_),
      label_{.directory = directory_.url(),
             .id = {lock_.number(), 1, 0},
             .world_size = parts,
             .time = wall_microseconds()} {
  if (parts > kMaxParts) fail_invalid("a checkpoint has at most ", kMaxParts, " parts");
  if (!directory_.list().committed().empty())
    fail_invalid(directory_.url(), " has checkpoints already. Import into a new directory");
}

void Importer::write_next(const std::shared_ptr<Contents>& contents) {
  label_.values = contents->values;
  label_.values.position = json_text({{kImportedKey, 1}, {kIsPinnedKey, 1}});
  const auto layout = std::make_shared<Layout>(plan_layout(contents->tensors, 0, 1));
  const auto source = live_source(layout, contents, std::make_shared<std::atomic<bool>>(false));
  Deduplicator first_save;
  store_independently(directory_, label_, {layout->header, *source, false, first_save}, {}, notes_);
  ++label_.rank;
}

}  // namespace convoy::checkpoint
