#include "checkpoint/model_entries.h"

#include "base/error.h"
#include "checkpoint/json.h"

namespace convoy::checkpoint {
namespace {

using Nodes = std::map<std::string, const Json*>;

/// The pairs of a dict of any kind, or null.
const Json* pairs_of(const Json& node) {
  for (const char* kind : {"dict", "ordered_dict"}) {
    if (node.contains(kind)) return &node.at(kind);
  }
  return nullptr;
}

/// Every dict that holds tensors, by its path.
void find_tensor_dicts(const Json& node, const std::string& path, Nodes& found) {
  const Json* pairs = pairs_of(node);
  // Such a dict holds the parts of one tensor, as of a sparse one.
  if (pairs == nullptr || node.value("kind", "").ends_with("_tensor")) return;
  for (const Json& pair : *pairs) {
    if (!pair.at(0).is_string()) continue;
    if (pair.at(1).contains("tensor")) found.emplace(path, &node);
    const auto& key = pair.at(0).get_ref<const std::string&>();
    find_tensor_dicts(pair.at(1), path.empty() ? key : concat(path, '.', key), found);
  }
}

/// Takes the entries whose keys begin with `prefix`, without it.
ModelEntries entries_of(const Json& node, const std::string& path, const std::string& prefix) {
  ModelEntries entries;
  for (const Json& pair : *pairs_of(node)) {
    const std::string key = pair.at(0).is_string() ? pair.at(0).get<std::string>() : "";
    const std::string bare = replace_all(key, "_orig_mod.", "");  // Of torch.compile's wrappers.
    if (!bare.starts_with(prefix)) continue;
    if (pair.at(0).is_string() && pair.at(1).contains("tensor"))
      entries.tensors.emplace_back(bare.substr(prefix.size()), pair.at(1).at("tensor"));
    else
      entries.others.push_back(json_text(pair.at(0)));
  }
  const std::map<std::string, std::string> stored(entries.tensors.begin(), entries.tensors.end());
  const auto renamed = [&](const Json& facts, const char* name) {
    TensorsByKey tensors;
    for (const auto& [key, own] : facts.value(name, std::map<std::string, std::string>())) {
      if (const auto found = stored.find(own); found != stored.end())
        tensors.emplace_back(key, found->second);
    }
    return tensors;
  };
  for (const auto& [submodule, facts] : node.value("pretrained", Json::object_t())) {
    if ((submodule.empty() ? "" : submodule + '.') == prefix) {
      entries.files = facts.at("files");
      entries.base = renamed(facts, "base");
      entries.adapter = renamed(facts, "adapter");
      entries.adapter_fault = facts.value("fault", "");
    } else if (submodule.starts_with(prefix)) {
      entries.inner_models.push_back(concat(path, '.', submodule));
    }
  }
  return entries;
}

}  // namespace

ModelEntries entries_under(const std::string& state, const std::string& path) {
  return read_json(state, "the state", [&](const Json& json) {
    Nodes dicts;
    find_tensor_dicts(json, "", dicts);
    const std::string wanted = path.empty() ? "model" : path;
    auto chosen = dicts.find(wanted);
    if (chosen == dicts.end() && path.empty() && dicts.size() == 1) chosen = dicts.begin();
    if (chosen != dicts.end()) return entries_of(*chosen->second, chosen->first, "");

    std::vector<std::string> paths;
    for (const auto& [known, node] : dicts) {
      paths.push_back(concat('\'', known, '\''));
      if (!wanted.starts_with(known + '.')) continue;
      ModelEntries entries = entries_of(*node, known, wanted.substr(known.size() + 1) + '.');
      if (!entries.tensors.empty()) return entries;
    }
    fail_invalid("the checkpoint has no model named '", wanted, "'. ",
                 paths.empty() ? "It holds none" : "Give --key, one of " + join(paths, ", "));
  });
}

}  // namespace convoy::checkpoint
