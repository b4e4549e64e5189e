#include "train/embedding/dense_mirror.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include "base/error.h"
#include "base/warn_once.h"
#include "telemetry/time_accounting.h"
#include "train/compat/tensors.h"

namespace convoy::train {
namespace {

at::Tensor flat_values(const std::vector<at::Tensor>& parameters) {
  std::vector<at::Tensor> parts;
  parts.reserve(parameters.size());
  for (const at::Tensor& parameter : parameters)
    parts.push_back(floats_on_host(parameter).flatten());
  return at::cat(parts);
}

/// Moves the gradients out of the parameters into one flat tensor. A missing gradient counts as
/// zeros.
at::Tensor take_gradients(const std::vector<at::Tensor>& parameters) {
  std::vector<at::Tensor> parts;
  parts.reserve(parameters.size());
  for (const at::Tensor& parameter : parameters) {
    const at::Tensor gradient = std::exchange(parameter.mutable_grad(), at::Tensor());
    parts.push_back(gradient.defined() ? floats_on_host(gradient).flatten()
                                       : at::zeros({parameter.numel()}, at::kFloat));
  }
  return at::cat(parts);
}

}  // namespace

DenseMirror::DenseMirror(std::string table, const std::vector<at::Tensor>& parameters,
                         const ps::TableOptions& options)
    : table_(std::move(table)),
      moves_without_gradient_(lower_case(options.optimizer) == "adam" || options.weight_decay > 0) {
  for (const at::Tensor& parameter : parameters) {
    if (!parameter.requires_grad()) {
      left_out_.push_back(parameter);
      continue;
    }
    if (!parameter.is_floating_point())
      fail_invalid("the dense table '", table_, "' cannot hold a complex parameter");
    parameters_.push_back(parameter);
  }
  if (parameters_.empty()) fail_invalid("the module of '", table_, "' has no parameter to train");
  hooks_.resize(parameters_.size());
  for (const at::Tensor& parameter : parameters_)
    annotations_.add(identity_of(parameter), {table_});
  flat_ = flat_values(parameters_);
  EmbeddingSession::get().client().create_dense(table_, span_of<float>(flat_), options);
  pull();
}

void DenseMirror::pull() {
  const telemetry::CommunicationScope waiting;
  EmbeddingSession::get().client().pull_dense(table_, span_of<float>(flat_));
  std::int64_t offset = 0;
  for (const at::Tensor& parameter : parameters_) {
    parameter.variable_data().copy_(
        flat_.narrow(0, offset, parameter.numel()).view(parameter.sizes()));
    offset += parameter.numel();
  }
}

void DenseMirror::refresh() {
  if (version_ != EmbeddingSession::get().version()) pull();
}

void DenseMirror::assign() {
  if (EmbeddingSession::get().is_resuming()) return;
  flat_ = flat_values(parameters_);
  EmbeddingSession::get().client().assign(table_, {}, span_of<float>(flat_));
}

void DenseMirror::warn_of_changed_freezing() const {
  const auto is_trained = [](const at::Tensor& parameter) { return parameter.requires_grad(); };
  if (std::ranges::any_of(left_out_, is_trained)) {
    warn_once("the dense table '", table_,
              "' lacks a parameter that was frozen when the table was made, so the servers do not "
              "train it. Unfreeze it before making the table, or give it to a torch optimizer");
  }
  // If all are frozen, nothing is pushed.
  if (moves_without_gradient_ && std::ranges::any_of(parameters_, is_trained) &&
      !std::ranges::all_of(parameters_, is_trained)) {
    warn_once("the dense table '", table_,
              "' has a frozen parameter, which weight decay or Adam's momentum still moves. Give "
              "that part of the "
              "module a table of its own");
  }
}

void DenseMirror::before_forward(bool training) {
  EmbeddingSession& session = EmbeddingSession::get();
  const bool will_push = session.begin_forward(training);
  refresh();
  if (will_push && !is_pushing_) {  // An evaluation's backward pass may have left gradients.
    for (const at::Tensor& parameter : parameters_) parameter.mutable_grad().reset();
  }
  if (c10::GradMode::is_enabled()) is_pushing_ = will_push;
  if (!will_push) return;
  version_ = session.version();
  warn_of_changed_freezing();
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    const bool is_hooked = hooks_[i] && hooks_[i]->is_attached_to(parameters_[i]);
    if (parameters_[i].requires_grad() && !is_hooked) {
      hooks_[i] = std::make_unique<GradientHook>(parameters_[i], [this, &session] {
        if (is_pushing_)
          session.add_dense(table_, [all = parameters_] { return take_gradients(all); });
      });
    }
  }
}

}  // namespace convoy::train
