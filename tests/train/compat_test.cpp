// Holds torch to what src/train/compat assumes of its internals.

#include <gtest/gtest.h>
#include <torch/torch.h>

#include "train/compat/annotations.h"
#include "train/compat/autograd_hooks.h"
#include "train/compat/operator_watch.h"
#include "train/compat/parallel_copy.h"
#include "train/compat/scheduler.h"
#include "train/compat/tensors.h"
#include "train/compat/write_watch.h"

namespace convoy::train {

TEST(Compat, AViewSharesItsBasesStorageAndVersionButNotItsIdentity) {
  const at::Tensor base = torch::zeros({4});
  const at::Tensor view = base.narrow(0, 1, 2);
  EXPECT_EQ(identity_of(at::Tensor(base)), identity_of(base));
  EXPECT_NE(identity_of(view), identity_of(base));
  EXPECT_EQ(storage_identity_of(view), storage_identity_of(base));
  EXPECT_NE(storage_identity_of(base.clone()), storage_identity_of(base));

  const c10::VariableVersion counter = version_counter_of(base);
  const std::int64_t before = version_of(base);
  view.add_(1);
  EXPECT_GT(version_of(base), before);
  EXPECT_EQ(counter.current_version(), version_of(base));
}

TEST(Compat, OnlyADenseTensorWithAStorageHasPlainMemory) {
  EXPECT_TRUE(has_plain_memory(torch::ones({2, 3}).t()));
  EXPECT_FALSE(has_plain_memory(torch::ones({2}).to_sparse()));
  EXPECT_FALSE(has_plain_memory(torch::ones({2}, at::kMeta)));
  const at::Tensor freed = torch::ones({2});
  freed.storage().set_nbytes(0);
  EXPECT_FALSE(has_plain_memory(freed));
}

TEST(Compat, AParallelCopyWritesExactlyItsBytesAtAnyAlignment) {
  const int threads = at::get_num_threads();
  at::set_num_threads(3);
  for (const std::int64_t bytes : {0, 63, 262144, 262145, 3000001}) {
    const at::Tensor source = torch::randint(1, 256, {bytes + 5}, at::kByte).slice(0, 5);
    const at::Tensor target = torch::zeros({bytes + 6}, at::kByte);
    copy_in_parallel(static_cast<std::byte*>(target.data_ptr()) + 3,
                     static_cast<const std::byte*>(source.const_data_ptr()), bytes);
    EXPECT_TRUE(target.equal(at::constant_pad_nd(source, {3, 3}))) << bytes;
  }
  at::set_num_threads(threads);
}

TEST(Compat, TheOperatorWatchSeesWritesToAStorageButNotReads) {
  static std::set<const void*> storages;
  static int writes = 0;
  const at::Tensor watched = torch::zeros({4});
  storages = {storage_identity_of(watched)};
  const auto count_in = [](const std::function<void()>& action) {
    const OperatorWatch watch([](const at::RecordFunction& call) {
      writes += may_write_to(call, storages) ? 1 : 0;
      return std::unique_ptr<at::ObserverContext>();
    });
    action();
    return std::exchange(writes, 0);
  };
  at::Tensor view = watched.variable_data().narrow(0, 1, 2);
  EXPECT_EQ(count_in([&] { torch::ones({4}).add_(watched); }), 0);
  EXPECT_GT(count_in([&] { view.add_(1); }), 0);
  EXPECT_GT(count_in([&] { at::neg_out(view, torch::ones({2})); }), 0);
  EXPECT_GT(count_in([&] { at::_foreach_zero_({view}); }), 0);
  view.add_(1);
  EXPECT_EQ(writes, 0);
}

TEST(Compat, ASparseTensorKeepsItsRepeatedIndices) {
  const at::Tensor indices = torch::tensor({2, 2}).unsqueeze(0);
  const at::Tensor values = torch::tensor({1.0F, 5.0F});
  const at::Tensor sparse = unchecked_sparse(indices, values, {3}, at::kSparse);
  EXPECT_TRUE(raw_indices_of(sparse).equal(indices));
  EXPECT_TRUE(raw_values_of(sparse).equal(values));
}

TEST(Compat, UnscalingMultipliesAndFindsAnInfinity) {
  const at::Tensor gradient = torch::tensor({8.0F});
  at::Tensor found = torch::zeros({1});
  unscale_and_check({gradient}, found, torch::tensor({0.25F}));
  EXPECT_EQ(gradient.item<float>(), 2);
  EXPECT_EQ(found.item<float>(), 0);
  unscale_and_check({gradient / 0}, found, torch::ones({1}));
  EXPECT_EQ(found.item<float>(), 1);
}

TEST(Compat, AHookSeesTheGradientAndCanWaitForTheEndOfBackward) {
  const at::Tensor parameter = torch::ones({1}, torch::requires_grad());
  std::vector<std::string> events;
  const GradientHook hook(parameter, [&] {
    at_end_of_backward([&] { events.emplace_back("end"); });
    events.emplace_back(inside_backward() && parameter.grad().defined() ? "gradient" : "too early");
  });
  (parameter * 3).backward();
  EXPECT_EQ(events, (std::vector<std::string>{"gradient", "end"}));
  EXPECT_EQ(backward_id(), -1);
}

TEST(Compat, AWriteWatchSeesWritesThatTheVersionMisses) {
  for (const bool keeps_values : {false, true}) {
    const at::Tensor tensor = torch::ones({4});
    const auto watch = WriteWatch::on(tensor, keeps_values);
    if (!watch) FAIL() << "torch could not mark its own memory";
    EXPECT_EQ((tensor * 2).sum().item<float>(), 8);
    EXPECT_TRUE(watch->is_untouched(tensor));
    *tensor.variable_data().data_ptr<float>() = 5;
    EXPECT_FALSE(watch->is_untouched(tensor));
    if (keeps_values) {
      EXPECT_EQ(watch->values().sum().item<float>(), 4);
    }
  }
}

TEST(Compat, ASchedulersCountIsItsWholeState) {
  torch::optim::SGD optimizer({torch::ones({1})}, 1.0);
  torch::optim::StepLR scheduler(optimizer, 5, 0.5);
  SchedulerAccess::count_of(scheduler) = 5;
  scheduler.step();
  EXPECT_EQ(optimizer.param_groups()[0].options().get_lr(), 0.5);
}

TEST(Compat, AnAnnotationEndsWithItsOwnerAndUncoversTheOlderOne) {
  const int object = 0;
  Annotations<int> older;
  older.add(&object, 1);
  {
    Annotations<int> newer;
    newer.add(&object, 2);
    newer.add(&object, 3);
    EXPECT_EQ(Annotations<int>::find(&object), 3);
  }
  EXPECT_EQ(Annotations<int>::find(&object), 1);
  older.clear();
  EXPECT_EQ(Annotations<int>::find(&object), std::nullopt);
}

}  // namespace convoy::train
