#include "train/comm/process_group.h"

#include <dlfcn.h>

#include "base/error.h"
#include "train/comm/backend.h"

namespace convoy::train {

GroupPtr make_process_group(const StorePtr& store, int rank, int size,
                            std::chrono::milliseconds timeout) {
  auto group = c10::make_intrusive<c10d::ProcessGroup>(store, rank, size);
  group->setBackend(c10::kCPU, c10d::ProcessGroup::CUSTOM,
                    c10::make_intrusive<Backend>(store, rank, size, timeout));
  group->setDefaultBackend(c10d::ProcessGroup::CUSTOM);
  return group;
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
