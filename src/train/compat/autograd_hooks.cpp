#include "train/compat/autograd_hooks.h"

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

namespace convoy::train {
namespace {

namespace autograd = torch::autograd;
using autograd::variable_list;

class AfterNode : public autograd::FunctionPostHook {
 public:
  explicit AfterNode(std::function<void()> action) : action_(std::move(action)) {}
  variable_list operator()(const variable_list& outputs, const variable_list& /*inputs*/) override {
    action_();
    return outputs;
  }

 private:
  std::function<void()> action_;
};

/// Acts once among all hooks that share `action`.
class OnceBeforeNode : public autograd::FunctionPreHook {
 public:
  explicit OnceBeforeNode(std::shared_ptr<std::function<void()>> action)
      : action_(std::move(action)) {}
  variable_list operator()(const variable_list& gradients) override {
    if (*action_) at_end_of_backward(std::exchange(*action_, nullptr));
    return gradients;
  }

 private:
  std::shared_ptr<std::function<void()>> action_;
};

/// A callback can be queued only on the innermost backward pass. So this attaches `action` to the
/// nodes that follow `outer`, which the enclosing pass is about to run.
bool hand_to_enclosing_pass(autograd::Node& outer, const std::function<void()>& action) {
  const auto shared = std::make_shared<std::function<void()>>(action);
  for (const auto& edge : outer.next_edges()) {
    if (edge.is_valid()) edge.function->add_pre_hook(std::make_unique<OnceBeforeNode>(shared));
  }
  return shared.use_count() > 1;
}

}  // namespace

struct GradientHook::Attachment {
  // Autograd holds an accumulator only while a graph does; this keeps it, and so the hook.
  decltype(autograd::impl::grad_accumulator(std::declval<at::Tensor>())) accumulator;
  std::uintptr_t key;
  std::vector<std::int64_t> shape;  ///< An accumulator refuses a gradient of any other.
};

GradientHook::GradientHook(const at::Tensor& parameter, std::function<void()> action) {
  // Autograd makes no accumulator for a frozen tensor, but keeps one that exists.
  const bool is_frozen = !parameter.requires_grad();
  if (is_frozen) parameter.set_requires_grad(true);
  auto accumulator = autograd::impl::grad_accumulator(parameter);
  if (is_frozen) parameter.set_requires_grad(false);
  const auto key = accumulator->add_post_hook(std::make_unique<AfterNode>(std::move(action)));
  attachment_ = std::make_unique<Attachment>(
      Attachment{std::move(accumulator), key, parameter.sizes().vec()});
}

GradientHook::~GradientHook() { attachment_->accumulator->del_post_hook(attachment_->key); }

bool GradientHook::is_attached_to(const at::Tensor& parameter) const {
  return autograd::impl::try_get_grad_accumulator(parameter) == attachment_->accumulator &&
         parameter.sizes() == attachment_->shape;
}

int backward_id() { return autograd::get_current_graph_task_id(); }
bool inside_backward() { return backward_id() != -1; }

bool is_graph_kept() { return inside_backward() && autograd::get_current_graph_task_keep_graph(); }

void at_end_of_backward(std::function<void()> action) {
  autograd::Engine::get_default_engine().queue_callback([action = std::move(action)] {
    // A pass's own nodes have all returned by now, so a running node belongs to an outer pass.
    const auto outer = autograd::get_current_node();
    if (!outer || !hand_to_enclosing_pass(*outer, action)) action();
  });
}

}  // namespace convoy::train
