#include "train/comm/process_group.h"

#include <dlfcn.h>

#include "base/error.h"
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

Backend* ElasticProcessGroup::backend_of(const GroupPtr& group) {
  const auto* own = dynamic_cast<const ElasticProcessGroup*>(group.get());
  return own != nullptr ? own->backend_ : nullptr;
}

GroupPtr make_process_group(const StorePtr& store, int rank, int size,
                            std::chrono::milliseconds timeout) {
  if (size > 1) refuse_new_groups();
  return c10::make_intrusive<ElasticProcessGroup>(store, rank, size, timeout);
}

void add_nccl(c10d::ProcessGroup& group, std::chrono::milliseconds timeout) {
  void* library = ::dlopen("libconvoy_nccl.so", RTLD_NOW);
  void* entry = library != nullptr ? ::dlsym(library, "convoy_add_nccl") : nullptr;
  if (entry == nullptr) {
    fail(ErrorKind::kSystem, "cannot use NCCL: ", ::dlerror(),
         ". Build Convoy against a CUDA build of torch, where CUDA's headers are installed");
  }
  reinterpret_cast<decltype(&convoy_add_nccl)>(entry)(group, timeout);
}

}  // namespace convoy::train
