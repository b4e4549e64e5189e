#include "checkpoint/deduplicator.h"

#include <algorithm>

#include "base/checksum.h"
#include "checkpoint/commit.h"
#include "checkpoint/piece_source.h"
#include "checkpoint/reading.h"

namespace convoy::checkpoint {
namespace {

/// To save less than this is not worth making one checkpoint depend on another.
constexpr std::uint64_t kLeastSharedBytes = std::uint64_t{256} << 10;
constexpr std::uint64_t kMostBytesHeldForEachShared = 4;
constexpr std::uint64_t kBeginningBytes = 4096;

using PiecesByName = std::map<std::string, const Piece*>;

bool is_worth_sharing(const Part& file) {
  const std::uint64_t bytes = file.piece_bytes();
  return bytes >= kLeastSharedBytes && bytes * kMostBytesHeldForEachShared >= file.size;
}

/// Without this check, damage to a shared file would pass into every later checkpoint.
bool is_intact(const Directory& directory, const Part& file) {
  try {
    read_and_check(directory.storage(), directory.path_of(file.checkpoint, part_name(file.rank)),
                   file, [](std::string_view) {});
    return true;
  } catch (const Damage&) {
    return false;
  }
}

/// The bytes of a part without some of its pieces.
class ReducedSource : public PieceSource {
 public:
  ReducedSource(const Header& whole, fs::Source& source, const std::set<std::string>& left_out)
      : PieceSource(without(whole.pieces, left_out), whole.ties), source_(source) {
    for (const Piece& piece : whole.pieces) origins_[piece.name] = whole.size + piece.begin;
  }

 private:
  static std::vector<Piece> without(std::vector<Piece> pieces, const std::set<std::string>& names) {
    std::erase_if(pieces, [&](const Piece& piece) { return names.contains(piece.name); });
    return pieces;
  }

  std::string_view read_piece(std::size_t index, std::uint64_t offset) override {
    return source_.read(origins_.at(header().pieces[index].name) + offset);
  }

  fs::Source& source_;
  std::map<std::string, std::uint64_t> origins_;  ///< Where each piece begins in `source_`.
};

/// Returns `file` with only those pieces that the new part has with the same bytes. `candidates`
/// are the new pieces that may be unchanged.
Part unchanged_in(Part file, const PiecesByName& candidates, const Header& header,
                  fs::Source& source) {
  std::erase_if(file.pieces, [&](const Piece& old) {
    const auto found = candidates.find(old.name);
    return found == candidates.end() || found->second->dtype != old.dtype ||
           found->second->whole != old.whole || found->second->box != old.box;
  });
  if (!is_worth_sharing(file)) return file;
  std::erase_if(file.pieces, [&](const Piece& old) {
    Piece piece = *candidates.at(old.name);
    inspect(source, header.size + piece.begin, piece);
    return piece.checksum != old.checksum || piece.is_finite != old.is_finite;
  });
  return file;
}

}  // namespace

void Deduplicator::find_earlier_files(const Directory& directory, const Label& label,
                                      const std::set<Id>& damaged) {
  files_.clear();
  beginnings_.clear();
  const std::vector<Id> ids = directory.list().committed();
  const auto newest = std::ranges::find_if(
      ids, [&](const Id& id) { return id < label.id && !damaged.contains(id); });
  try {
    if (newest != ids.end()) {
      const Manifest manifest = directory.read_manifest(*newest);
      for (std::size_t index = 0; index < manifest.file_count(); ++index) {
        if (manifest.file(index).rank != label.rank) continue;
        Part& file = files_.emplace_back(manifest.file(index));
        if (file.checkpoint.empty()) file.checkpoint = newest->name();
      }
    }
  } catch (const Damage&) {  // NOLINT(bugprone-empty-catch): then all pieces are stored.
  }
  rank_ = label.rank;
}

Manifest Deduplicator::write(const Directory& directory, const Label& label, const Header& header,
                             fs::Source& source, bool is_in_memory, const std::set<Id>& damaged) {
  if (header.file_size() < kLeastSharedBytes)
    return write_part(directory, label, header, source, is_in_memory);
  if (rank_ != label.rank) find_earlier_files(directory, label, damaged);

  PiecesByName candidates;
  std::map<std::string, std::uint64_t> beginnings;
  for (const Piece& piece : header.pieces) {
    if (piece.bytes() == 0) continue;
    const std::uint64_t beginning = beginnings[piece.name] = checksum_of(
        source.read(header.size + piece.begin).substr(0, std::min(piece.bytes(), kBeginningBytes)));
    const auto last = beginnings_.find(piece.name);
    if (last == beginnings_.end() || last->second == beginning) candidates[piece.name] = &piece;
  }

  std::vector<Part> shared;
  std::set<std::string> left_out;
  for (const Part& earlier : files_) {
    if (damaged.contains(Id::parse(earlier.checkpoint).value())) continue;
    Part file = unchanged_in(earlier, candidates, header, source);
    if (!is_worth_sharing(file) || !is_intact(directory, file)) continue;
    for (const Piece& piece : file.pieces) left_out.insert(piece.name);
    shared.push_back(std::move(file));
  }

  Manifest receipt;
  if (shared.empty()) {
    receipt = write_part(directory, label, header, source, is_in_memory);
  } else {
    ReducedSource reduced(header, source, left_out);
    receipt = write_part(directory, label, reduced.header(), reduced, is_in_memory);
  }
  files_ = receipt.shared = std::move(shared);
  files_.emplace_back(receipt.parts[0]).checkpoint = label.id.name();
  beginnings_ = std::move(beginnings);
  return receipt;
}

}  // namespace convoy::checkpoint
