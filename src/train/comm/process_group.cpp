#include "train/comm/process_group.h"

#include "train/comm/backend.h"

namespace convoy::train {

ElasticProcessGroup::ElasticProcessGroup(const StorePtr& store, int rank, int size,
                                         std::chrono::milliseconds timeout)
    : c10d::ProcessGroup(store, rank, size) {
  const auto backend = c10::make_intrusive<Backend>(store, rank, size, timeout);
  backend_ = backend.get();
  setBackend(c10::kCPU, CUSTOM, backend);
  setDefaultBackend(CUSTOM);
}

int ElasticProcessGroup::getRank() const { return backend_->rank(); }

int ElasticProcessGroup::getSize() const { return backend_->size(); }

void ElasticProcessGroup::add_device(at::DeviceType type, const BackendPtr& backend) {
  device_ = {type, backend};
  backend_->set_device_backend(backend);
  follow_on_device(false);
}

void ElasticProcessGroup::abort_on_device() {
  if (device_ && device_->second) device_->second->abort();
}

void ElasticProcessGroup::follow_on_device(bool follows) {
  if (!device_) return;
  const auto& [type, backend] = *device_;
  if (follows || !backend) return setBackend(type, CUSTOM, getBackend(at::kCPU));
  // Torch keeps one backend for each BackendType, and a plug-in's would be CUSTOM like ours.
  const BackendType kind = strToBackendType(backend->getBackendName());
  setBackend(type, kind == CUSTOM ? UNDEFINED : kind, backend);
}

void ElasticProcessGroup::follow(const std::shared_ptr<GroupMembership>& membership) {
  backend_->follow(membership);
  const auto self = c10::intrusive_ptr<ElasticProcessGroup>::reclaim_copy(this);
  membership->after_status_change =
      [weak = c10::weak_intrusive_ptr<ElasticProcessGroup>(self)](bool follows) {
        if (const auto group = weak.lock()) group->follow_on_device(follows);
      };
}

Backend* ElasticProcessGroup::backend_of(const GroupPtr& group) {
  const auto* own = dynamic_cast<const ElasticProcessGroup*>(group.get());
  return own != nullptr ? own->backend_ : nullptr;
}

GroupPtr make_process_group(const StorePtr& store, int rank, int size,
                            std::chrono::milliseconds timeout) {
  if (size > 1) refuse_new_groups();
  return c10::make_intrusive<ElasticProcessGroup>(store, rank, size, timeout);
}

}  // namespace convoy::train
