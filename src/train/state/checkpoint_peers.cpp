#include "train/state/checkpoint_peers.h"

#include <ATen/ops/from_blob.h>

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include "train/comm/communicator.h"
#include "train/comm/group_membership.h"

namespace convoy::train {
namespace {

/// A rank may wait this long for another's upload. One that dies is noticed at once.
constexpr std::chrono::milliseconds kTimeout = 6h;
constexpr std::chrono::milliseconds kJoinTimeout = 30min;

class CommunicatorPeers : public checkpoint::Peers {
 public:
  CommunicatorPeers(const GroupPtr& group, const char* name)
      : rank_(group->getRank()),
        size_(group->getSize()),
        communicator_(c10::make_intrusive<c10d::PrefixStore>(name, group->getStore()), rank_, size_,
                      kJoinTimeout) {
    communicator_.set_timeout(kTimeout);
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }
  [[nodiscard]] int neighbours() const { return communicator_.neighbours(); }

  std::vector<std::string> gather(const std::string& text) override {
    return communicator_.gather(text);
  }

 private:
  int rank_;
  int size_;
  Communicator communicator_;
};

}  // namespace

CheckpointPeers connect_peers(const GroupPtr& group) {
  if (!group || group->getSize() == 1) return {};
  refuse_new_groups();
  const auto callers = std::make_shared<CommunicatorPeers>(group, "checkpoint_callers");
  return {callers, std::make_shared<CommunicatorPeers>(group, "checkpoint_writers"),
          callers->neighbours()};
}

}  // namespace convoy::train
