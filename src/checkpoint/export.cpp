#include "checkpoint/export.h"

#include <algorithm>

#include "base/text.h"
#include "checkpoint/header.h"

namespace convoy::checkpoint {
namespace {

/// Tensors are fetched this many bytes at a time, or one if it is larger.
constexpr std::uint64_t kWindow = std::uint64_t{512} << 20;

class ModelSource : public fs::Source {
 public:
  using Progress = std::function<void(std::uint64_t, std::uint64_t)>;

  ModelSource(const Reading& reading, const ModelEntries& entries, Progress progress)
      : reading_(reading), progress_(std::move(progress)) {
    for (const auto& [path, reference] : entries.tensors) {
      const std::string name = replace_all(path, "_orig_mod.", "");  // Of torch.compile's wrappers.
      const Piece& piece = reading.about(stored_as_[name] = reading.resolve(reference, 0));
      header_.pieces.push_back({name, piece.dtype, piece.whole, Box::all_of(piece.whole)});
    }
    pack(header_.pieces);
    header_bytes_ = encode_header(header_.pieces, {});
    header_.size = header_bytes_.size();
  }

  [[nodiscard]] std::uint64_t size() const override { return header_.file_size(); }

  std::string_view read(std::uint64_t offset) override {
    progress_(offset, size());
    if (offset < header_.size) return std::string_view(header_bytes_).substr(offset);
    offset -= header_.size;
    const std::vector<Piece>& pieces = header_.pieces;
    const std::size_t index =
        std::ranges::upper_bound(pieces, offset, {}, &Piece::begin) - pieces.begin() - 1;
    if (index < first_ || index >= first_ + window_.size()) move_window(index);
    const std::string_view bytes(reinterpret_cast<const char*>(window_[index - first_].get()),
                                 pieces[index].bytes());
    return bytes.substr(offset - pieces[index].begin);
  }

 private:
  void move_window(std::size_t first) {
    std::vector<Request> requests;
    std::uint64_t bytes = 0;
    for (std::size_t index = first; index < header_.pieces.size(); ++index) {
      bytes += header_.pieces[index].bytes();
      if (index > first && bytes > kWindow) break;
      requests.push_back({stored_as_.at(header_.pieces[index].name)});
    }
    window_.clear();
    window_ = reading_.fetch(requests);
    first_ = first;
  }

  const Reading& reading_;
  Progress progress_;
  std::map<std::string, std::string> stored_as_;
  Header header_;
  std::string header_bytes_;
  std::size_t first_ = 0;
  std::vector<Memory> window_;
};

std::vector<std::string> export_warnings(const Reading& reading, const ModelEntries& entries) {
  std::vector<std::string> as_bytes;
  std::vector<std::string> differing;
  for (const auto& [key, name] : entries.tensors) {
    if (!is_safetensors_type(reading.about(reading.resolve(name, 0)).dtype))
      as_bytes.push_back(concat('"', key, '"'));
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
  return warnings;
}

}  // namespace

std::vector<std::string> export_model(
    const Reading& reading, const std::string& key, const fs::Location& file,
    const std::function<void(std::uint64_t, std::uint64_t)>& progress) {
  const ModelEntries entries = entries_under(reading.manifest().state, key);
  ModelSource source(reading, entries, progress);
  file.storage->write(file.path, source);
  return export_warnings(reading, entries);
}

}  // namespace convoy::checkpoint
