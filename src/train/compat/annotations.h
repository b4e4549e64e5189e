#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <vector>

namespace convoy::train {

/// Attaches values to torch's tensors, modules or optimizers, which have no room for data of ours.
///
/// The values belong to this object, and last until `clear` or its destruction. The index over them
/// is static, since autograd's hooks and torch's operators get only the tensor. A key is usually an
/// address, so the owner must keep the annotated object alive. Any thread may look a value up.
///
/// Each shared library gets its own copy of a template's statics. So call `add` and the lookups
/// only in libconvoy's source files. An owner may be made and destroyed anywhere.
template <typename Value, typename Key = const void*>
class Annotations {
 public:
  Annotations() = default;
  Annotations(const Annotations&) = delete;
  Annotations& operator=(const Annotations&) = delete;
  ~Annotations() { clear(); }

  void add(const Key& key, Value value) {
    index_ = &index();
    typename Entries::node_type replaced;  // Freed outside the lock, since that may take Python's.
    const std::scoped_lock lock(index().mutex);
    if (const auto found = own_.find(key); found != own_.end())
      replaced = index().entries.extract(found->second);
    own_[key] = index().entries.emplace(key, std::move(value));
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): only a lack of memory could throw.
  void clear() noexcept {
    if (own_.empty()) return;
    Entries removed;
    const std::scoped_lock lock(index_->mutex);
    for (const auto& [key, entry] : own_) removed.insert(index_->entries.extract(entry));
    own_.clear();
  }

  /// Calls `action` on each of this object's own values.
  void update(const auto& action) {
    const std::scoped_lock lock(index().mutex);
    for (const auto& [key, entry] : own_) action(entry->second);
  }

  /// Returns the value that was added last, by any owner.
  static std::optional<Value> find(const Key& key) {
    const std::scoped_lock lock(index().mutex);
    const auto [first, end] = index().entries.equal_range(key);
    return first == end ? std::nullopt : std::optional(std::prev(end)->second);
  }

  /// Calls `action` on every owner's value for the key. No owner can be destroyed meanwhile.
  static void for_each(const Key& key, const auto& action) {
    const std::scoped_lock lock(index().mutex);
    for (auto [entry, end] = index().entries.equal_range(key); entry != end; ++entry)
      action(entry->second);
  }

 private:
  using Entries = std::multimap<Key, Value>;
  struct Index {
    std::mutex mutex;
    Entries entries;
  };

  static Index& index() {
    static auto* const instance = new Index();  // Owners may outlive static objects.
    return *instance;
  }

  Index* index_ = nullptr;
  std::map<Key, typename Entries::iterator> own_;
};

}  // namespace convoy::train
