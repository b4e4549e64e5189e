#include "ps/table_snapshot.h"

#include <algorithm>
#include <thread>

#include "base/check.h"

namespace convoy::ps {
namespace {

constexpr std::size_t kLeastQueueBytes = std::size_t{128} << 20;
/// Between two slices of a scan, so that the pushes that wait for its locks get them.
constexpr Duration kScanPause = 20us;

}  // namespace

TableSnapshot::TableSnapshot(const std::vector<Table*>& tables, bool only_unsaved,
                             const SnapshotLimits& limits) {
  std::size_t widest = 0;
  for (Table* table : tables) {
    for (SavedRows* rows : {&table->rows, &table->candidates}) {
      const std::size_t count = rows->begin_save(only_unsaved);
      sources_.push_back({tables_.size(), table, rows, count});
      bytes_left_ += count * rows->stride();
      widest = std::max(widest, rows->stride());
      if (rows == &table->rows) row_count_ += count;
    }
    tables_.push_back({table->spec(), table->steps, table->declared_lr});
  }
  file_count_ = static_cast<int>(bytes_left_ / limits.file_bytes) + 1;
  buffer_bytes_ = bytes_left_ / file_count_ + widest + 1;
  queue_limit_ = limits.queue_bytes.value_or(
      std::min<std::size_t>(std::max(bytes_left_ / 4, kLeastQueueBytes), available_memory() / 2));
}

double TableSnapshot::queue_load() const {
  std::size_t bytes = 0;
  for (const Source& source : sources_) bytes += source.rows->queued_bytes();
  return static_cast<double>(bytes) / static_cast<double>(std::max<std::size_t>(queue_limit_, 1));
}

void TableSnapshot::drain(Source& source, std::byte* out, std::size_t count) {
  SavedRows& rows = *source.rows;
  for (std::size_t done = 0; done < count;) {
    // A row is queued before the scan can pass it, so this order misses none.
    const bool was_scanned = rows.is_scanned();
    const std::size_t queued = rows.dequeue(out + done * rows.stride(), count - done);
    done += queued;
    if (queued > 0) continue;
    CONVOY_CHECK(!was_scanned);
    done += source.table->scan(rows, out + done * rows.stride(), count - done);
    if (done < count) std::this_thread::sleep_for(kScanPause);
  }
  source.left -= count;
}

std::vector<RawBlock> TableSnapshot::fill_buffer(int files_left) {
  if (!buffer_) buffer_ = map_anonymous(buffer_bytes_);
  const std::size_t wanted = (bytes_left_ + files_left - 1) / files_left;
  // The longest queues go first, since they hold up the pushes.
  std::vector<std::pair<std::size_t, Source*>> order;
  for (Source& source : sources_) {
    if (source.left > 0) order.emplace_back(source.rows->queued_bytes(), &source);
  }
  std::ranges::stable_sort(order, std::greater(), &std::pair<std::size_t, Source*>::first);
  std::vector<RawBlock> blocks;
  std::size_t used = 0;
  for (const auto& [queued, source] : order) {
    if (used >= wanted) break;
    const std::size_t stride = source->rows->stride();
    const std::size_t count = std::min(source->left, (wanted - used + stride - 1) / stride);
    drain(*source, buffer_.get() + used, count);
    blocks.push_back(
        {source->index, source->rows != &source->table->rows, buffer_.get() + used, count});
    used += count * stride;
    bytes_left_ -= count * stride;
  }
  return blocks;
}

checkpoint::Manifest TableSnapshot::write(const checkpoint::Directory& directory,
                                          checkpoint::Label label, Partition partition) {
  std::vector<checkpoint::Manifest> receipts;
  for (int file = 0; file < file_count_; ++file, ++label.rank) {
    const std::vector<RawBlock> blocks = fill_buffer(file_count_ - file);
    receipts.push_back(write_part(directory, label, partition, tables_, blocks, file == 0));
  }
  discard();  // An incremental save has yet to scan the unchanged rows after its last one.
  return merge_receipts(std::move(receipts));
}

void TableSnapshot::discard() {
  if (!buffer_) buffer_ = map_anonymous(buffer_bytes_);
  for (const Source& source : sources_) {
    SavedRows& rows = *source.rows;
    const std::size_t most = buffer_bytes_ / rows.stride();
    for (bool is_scanned = false; !is_scanned;) {
      source.table->scan(rows, buffer_.get(), most);
      while (rows.dequeue(buffer_.get(), most) > 0) {
      }
      is_scanned = rows.is_scanned();
      if (!is_scanned) std::this_thread::sleep_for(kScanPause);
    }
  }
  buffer_.reset();
}

}  // namespace convoy::ps
