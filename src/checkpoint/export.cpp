#include "checkpoint/export.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/json.h"
#include "checkpoint/model_entries.h"
#include "checkpoint/piece_source.h"

namespace convoy::checkpoint {
namespace {

/// Tensors are fetched this many bytes at a time, or one if it is larger.
constexpr std::uint64_t kWindow = std::uint64_t{512} << 20;

constexpr const char* kWeights = "model.safetensors";
constexpr const char* kIndex = "model.safetensors.index.json";
constexpr const char* kAdapterWeights = "adapter_model.safetensors";
constexpr const char* kAdapterConfig = "adapter_config.json";

/// Describes the tensor that rank 0 would load for a reference.
const Piece& about(const Reading& reading, const std::string& reference) {
  return reading.about(reading.resolve(reference, 0));
}

class ModelSource : public PieceSource {
 public:
  using Progress = std::function<void(std::uint64_t, std::uint64_t)>;

  ModelSource(const Reading& reading, const TensorsByKey& tensors, Progress progress)
      : PieceSource(pieces_of(reading, tensors)),
        reading_(reading),
        progress_(std::move(progress)),
        references_(tensors.begin(), tensors.end()) {}

  std::string_view read(std::uint64_t offset) override {
    progress_(offset, size());
    return PieceSource::read(offset);
  }

 private:
  static std::vector<Piece> pieces_of(const Reading& reading, const TensorsByKey& tensors) {
    std::vector<Piece> pieces;
    for (const auto& [key, reference] : tensors) {
      const Piece& piece = about(reading, reference);
      pieces.push_back({key, piece.dtype, piece.whole, Box::all_of(piece.whole)});
    }
    return pieces;
  }

  std::string_view read_piece(std::size_t index, std::uint64_t offset) override {
    if (index < first_ || index >= first_ + window_.size()) move_window(index);
    const std::string_view bytes(reinterpret_cast<const char*>(window_[index - first_].get()),
                                 header().pieces[index].bytes());
    return bytes.substr(offset);
  }

  void move_window(std::size_t first) {
    const std::vector<Piece>& pieces = header().pieces;
    std::vector<Request> requests;
    std::uint64_t bytes = 0;
    for (std::size_t index = first; index < pieces.size(); ++index) {
      bytes += pieces[index].bytes();
      if (index > first && bytes > kWindow) break;
      requests.push_back({reading_.resolve(references_.at(pieces[index].name), 0)});
    }
    window_.clear();
    window_ = reading_.fetch(requests);
    first_ = first;
  }

  const Reading& reading_;
  Progress progress_;
  std::map<std::string, std::string> references_;  ///< By key.
  std::size_t first_ = 0;
  std::vector<Memory> window_;
};

std::vector<std::string> export_warnings(const Reading& reading, const ModelEntries& entries) {
  std::vector<std::string> as_bytes;
  std::vector<std::string> differing;
  for (const auto& [key, name] : entries.tensors) {
    if (!is_safetensors_type(about(reading, name).dtype)) as_bytes.push_back(concat('"', key, '"'));
    if (reading.has_own_values(name)) differing.push_back(concat('"', key, '"'));
  }
  std::vector<std::string> warnings;
  const auto warn = [&](const std::vector<std::string>& keys, const char* fault) {
    if (keys.empty()) return;
    warnings.push_back(
        concat(fault, keys[0], keys.size() > 1 ? concat(" and ", keys.size() - 1, " more") : ""));
  };
  warn(entries.others, "the file lacks what is no dense tensor: ");
  warn(as_bytes, "the file has plain bytes where safetensors lacks the type: ");
  warn(differing, "the file has rank 0's values where each rank saved its own: ");
  if (!entries.inner_models.empty())
    warnings.push_back("from_pretrained needs the export of --key " + entries.inner_models[0]);
  return warnings;
}

std::uint64_t bytes_of(const Reading& reading, const std::string& name) {
  const Piece& piece = about(reading, name);
  return volume_of(piece.whole) * size_of(piece.dtype);
}

bool has_lora_layers(const ModelEntries& entries) {
  return std::ranges::any_of(entries.tensors, [](const auto& entry) {
    return entry.first.find(".lora_A.") != std::string::npos;
  });
}

class FolderWriter {
 public:
  FolderWriter(const Reading& reading, const fs::Location& folder, const ExportOptions& options)
      : reading_(reading), folder_(folder), options_(options) {
    for (const fs::Entry& entry : folder.storage->list(folder.path, false))
      earlier_.insert(entry.path);
  }

  [[nodiscard]] bool had(const std::string& name) const { return earlier_.contains(name); }
  [[nodiscard]] const std::vector<std::string>& written() const { return written_; }

  void write_tensors(const std::string& name, const TensorsByKey& tensors) {
    ModelSource source(reading_, tensors, options_.progress);
    write(name, source);
  }

  void write_text(const std::string& name, const std::string& text) {
    fs::MemorySource source(text);
    write(name, source);
  }

  void write_weights(const TensorsByKey& tensors) {
    std::vector<TensorsByKey> shards(1);
    std::uint64_t total = 0;
    std::uint64_t in_shard = 0;
    for (const auto& entry : tensors) {
      const std::uint64_t bytes = bytes_of(reading_, entry.second);
      if (in_shard > 0 && in_shard + bytes > options_.max_shard_bytes) {
        shards.emplace_back();
        in_shard = 0;
      }
      shards.back().push_back(entry);
      in_shard += bytes;
      total += bytes;
    }
    // An interrupted export must not leave an index of old and new shards.
    if (had(kIndex)) folder_.storage->remove({path_of(kIndex)});
    Json index{{"metadata", {{"total_size", total}}}};
    for (std::size_t shard = 0; shard < shards.size(); ++shard) {
      const std::string name = shards.size() == 1
                                   ? kWeights
                                   : concat("model-", padded(shard + 1, kShardDigits), "-of-",
                                            padded(shards.size(), kShardDigits), ".safetensors");
      write_tensors(name, shards[shard]);
      for (const auto& [key, stored] : shards[shard]) index["weight_map"][key] = name;
    }
    if (shards.size() == 1) return;
    write_text(kIndex, index.dump(2) + '\n');
    // from_pretrained would prefer an earlier export's single file.
    if (had(kWeights)) folder_.storage->remove({path_of(kWeights)});
  }

 private:
  static constexpr std::size_t kShardDigits = 5;

  [[nodiscard]] std::string path_of(const std::string& name) const {
    return fs::join_path(folder_.path, name);
  }

  void write(const std::string& name, fs::Source& source) {
    folder_.storage->write(path_of(name), source);
    written_.push_back(name);
  }

  const Reading& reading_;
  const fs::Location& folder_;
  const ExportOptions& options_;
  std::set<std::string> earlier_;
  std::vector<std::string> written_;
};

}  // namespace

Exported export_file(const Reading& reading, const fs::Location& file,
                     const ExportOptions& options) {
  const ModelEntries entries = entries_under(reading.manifest().state, options.key);
  ModelSource source(reading, entries.tensors, options.progress);
  file.storage->write(file.path, source);
  Exported exported{.warnings = export_warnings(reading, entries)};
  if (!entries.adapter.empty() || has_lora_layers(entries)) {
    exported.warnings.emplace_back(
        "the file has the keys of a model under PEFT, which from_pretrained does not know. Export "
        "to a folder for that");
  }
  return exported;
}

Exported export_folder(const Reading& reading, const fs::Location& folder,
                       const ExportOptions& options) {
  const ModelEntries entries = entries_under(reading.manifest().state, options.key);
  FolderWriter writer(reading, folder, options);
  const bool has_adapter = !entries.adapter.empty();
  if (!has_adapter && writer.had(kAdapterConfig) && writer.had(kAdapterWeights)) {
    fail_invalid(folder.path, " holds an adapter, which from_pretrained would put on top of this ",
                 "model. Export to another folder");
  }
  writer.write_weights(has_adapter ? entries.base : entries.tensors);
  std::vector<std::string> warnings = export_warnings(reading, entries);
  if (has_adapter) {
    writer.write_tensors(kAdapterWeights, entries.adapter);
    // Training may have changed the base model too, so the adapter names the one beside it.
    const auto with_base = [&](Json config) {
      config["base_model_name_or_path"] = folder.path;
      const std::string kind = config.value("peft_type", "");
      if ((kind != "LORA" && kind != "IA3") || config.value("use_dora", false) ||
          !config.value("target_parameters", Json()).empty()) {
        warnings.emplace_back(
            "transformers' from_pretrained may not load this kind of adapter whole. Load it with "
            "PeftModel.from_pretrained");
      }
      return config.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
    };
    const auto config = entries.files.find(kAdapterConfig);
    writer.write_text(kAdapterConfig, read_json(config != entries.files.end() ? config->second : "",
                                                kAdapterConfig, with_base));
  }
  for (const char* name : {"config.json", "generation_config.json"}) {
    const auto text = entries.files.find(name);
    if (text == entries.files.end()) continue;
    if (!writer.had(name))
      writer.write_text(name, text->second);
    else if (fs::has_bytes(*folder.storage, fs::join_path(folder.path, name), text->second) != true)
      warnings.push_back(concat("the folder keeps its ", name, ", though the model's is another"));
  }
  if (!entries.adapter_fault.empty() ||
      (!has_adapter && entries.inner_models.empty() && has_lora_layers(entries))) {
    warnings.push_back(
        concat("from_pretrained would not load the trained weights, since ",
               entries.adapter_fault.empty() ? "the checkpoint lacks the adapter's configuration"
                                             : entries.adapter_fault,
               ". Load the checkpoint into the model, and call its save_pretrained"));
  }
  return {writer.written(), std::move(warnings)};
}

}  // namespace convoy::checkpoint
