#pragma once

#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>
#include "train/compat/tensors.h"

namespace convoy::train {

/// Equal as long as no gradient is changed or replaced. The weak pointer keeps a new gradient from
/// taking an old one's address.
using GradientMarks = std::vector<
    std::pair<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>, std::int64_t>>;

inline GradientMarks gradient_marks(const std::vector<at::Tensor>& parameters) {
  GradientMarks marks;
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor& gradient = parameter.grad();
    if (gradient.defined()) marks.emplace_back(gradient.getIntrusivePtr(), version_of(gradient));
  }
  return marks;
}

/// Detects whether one optimizer has accumulated gradients, which a checkpoint would lose. That is
/// the case from a batch that changes the gradients without an update, until a batch that updates
/// the parameters or clears the gradients.
class AccumulationWatch {
 public:
  /// Reports an update. `is_settled` sees most updates in the parameters' version counters, but not
  /// those made through `.data`.
  void note_update() { versions_ = -1; }

  /// Call it after every batch.
  bool is_settled(const std::vector<at::Tensor>& parameters) {
    std::int64_t versions = 0;
    for (const at::Tensor& parameter : parameters) versions += version_of(parameter);
    GradientMarks marks = gradient_marks(parameters);
    const bool is_updated = std::exchange(versions_, versions) != versions;
    is_waiting_ = !is_updated && !marks.empty() && (is_waiting_ || marks != marks_);
    marks_ = std::move(marks);
    return !is_waiting_;
  }

 private:
  std::int64_t versions_ = -1;
  GradientMarks marks_;
  bool is_waiting_ = false;
};

}  // namespace convoy::train
