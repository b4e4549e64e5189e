#include "train/state/position.h"

#include "base/error.h"
#include "checkpoint/import.h"
#include "checkpoint/json.h"

namespace convoy::train {

std::string encode_position(const Position& position) { return json_text(position); }

std::string skip_notice(std::int64_t loop, std::int64_t saved_loop) {
  return concat("skipping the script's loop ", loop, ", since the checkpoint is from its loop ",
                saved_loop, ". The tracked state is restored only there");
}

bool is_imported(const Position& position) { return position.contains(checkpoint::kImportedKey); }

Position decode_position(const std::string& text) {
  if (text == "null") {
    fail(ErrorKind::kMismatch,
         "the newest checkpoint was saved by a Checkpointer, so it does not say ",
         "where a loop stood. Load it with a Checkpointer, and give the job another directory");
  }
  return checkpoint::read_json(text, "the position", [](const checkpoint::Json& json) {
    Position position;
    for (const auto& [name, value] : json.items()) position[name] = checkpoint::integer_of(value);
    return position;
  });
}

}  // namespace convoy::train
