#include "train/embedding/module_saves.h"

#include <set>

#include "base/system.h"
#include "base/text.h"
#include "checkpoint/layout.h"
#include "train/embedding/embedding_session.h"

namespace convoy::train {
namespace {

/// With the names that they have in a checkpoint.
std::vector<NamedTensor> saved_module_tensors() {
  std::vector<NamedTensor> all = EmbeddingSession::get().module_tensors();
  std::erase_if(all, [](const NamedTensor& own) { return own.tensor.layout() != at::kStrided; });
  for (NamedTensor& own : all) own.name.insert(0, "convoy.ps.");
  return all;
}

}  // namespace

void capture_modules(Captured& captured) {
  for (const NamedTensor& own : saved_module_tensors())
    captured.add(own.name, own.tensor, checkpoint::Sharing::kOwn);
}

std::function<void()> stage_modules(const Stored& stored) {
  const std::vector<std::string> names = stored.reading().names();
  const std::set<std::string> present(names.begin(), names.end());
  const int rank = stored.own() ? stored.rank() : 0;
  std::vector<NamedTensor> targets;
  std::vector<checkpoint::Request> requests;
  for (const NamedTensor& own : saved_module_tensors()) {
    const std::string name = stored.resolve(checkpoint::own_name(own.name, rank));
    if (!present.contains(name)) continue;
    targets.push_back(own);
    requests.push_back({name});
  }
  return [targets, values = stored.fetch(std::move(requests))] {
    for (std::size_t i = 0; i < targets.size(); ++i) {
      const auto& [name, target, is_sparse] = targets[i];
      if (name.ends_with(".is_frozen") && !target.equal(values[i])) {
        notify(concat('\'', name, "' is now ", values[i].item<bool>() ? "true" : "false",
                      ", as it was at the save"));
      }
      if (target.sizes() == values[i].sizes()) {
        target.variable_data().copy_(values[i]);
      } else {  // A buffer may change its shape in training.
        target.set_data(values[i].to(target.options(), false, true));
      }
    }
  };
}

}  // namespace convoy::train
