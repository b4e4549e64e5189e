// The parameter servers' modules for C++.

#include <convoy/job.h>
#include <convoy/ps.h>

#include "train/embedding/bags.h"
#include "train/embedding/dense_mirror.h"

namespace convoy::ps {
namespace {

train::TableUse use_of(const EmbeddingImpl& module) {
  return {module.table(), module.dim(), module.padding_idx(), module.is_training()};
}

}  // namespace

Client client() {
  init();
  return train::EmbeddingSession::get().client();
}

EmbeddingImpl::EmbeddingImpl(std::string table, std::int64_t dim, const TableOptions& options)
    : table_(std::move(table)), dim_(dim), padding_idx_(options.padding_idx) {
  init();
  train::EmbeddingSession::get().create_table(table_, dim, options);
}

at::Tensor EmbeddingImpl::forward(const at::Tensor& keys) {
  return train::EmbeddingSession::get().lookup(use_of(*this), keys);
}

void EmbeddingImpl::prefetch(const at::Tensor& keys) { ps::prefetch({{this, keys}}); }

void prefetch(const std::vector<std::pair<const EmbeddingImpl*, at::Tensor>>& batches) {
  std::vector<std::pair<train::TableUse, at::Tensor>> uses;
  uses.reserve(batches.size());
  for (const auto& [module, keys] : batches) uses.emplace_back(use_of(*module), keys);
  train::EmbeddingSession::get().prefetch(uses);
}

EmbeddingBagImpl::EmbeddingBagImpl(std::string table, std::int64_t dim, const TableOptions& options,
                                   std::string mode, bool include_last_offset)
    : EmbeddingImpl(std::move(table), dim, options),
      mode_(std::move(mode)),
      include_last_offset_(include_last_offset) {
  train::check_bag_mode(mode_);
}

at::Tensor EmbeddingBagImpl::forward(const at::Tensor& keys, const at::Tensor& offsets,
                                     const at::Tensor& per_sample_weights) {
  const auto given = [](const at::Tensor& tensor) {
    return tensor.defined() ? std::optional(tensor) : std::nullopt;
  };
  return train::reduce_bags(keys, EmbeddingImpl::forward(keys), given(offsets),
                            given(per_sample_weights),
                            {mode_, padding_idx(), include_last_offset_});
}

std::shared_ptr<train::DenseMirror> detail::make_mirror(const std::string& table,
                                                        torch::nn::Module& module,
                                                        const TableOptions& options) {
  init();
  auto mirror = std::make_shared<train::DenseMirror>(table, module.parameters(), options);
  train::Replica replica = train::replica_of(module);
  std::ranges::copy_if(replica.parameters, std::back_inserter(replica.buffers),
                       [](const train::NamedTensor& p) { return !p.tensor.requires_grad(); });
  // The returned pointer owns the list too, so that the session's weak pointer expires with it.
  const auto both = std::make_shared<std::pair<decltype(mirror), std::vector<train::NamedTensor>>>(
      std::move(mirror), std::move(replica.buffers));
  train::EmbeddingSession::get().add_module(table, [weak = std::weak_ptr(both)] {
    const auto alive = weak.lock();
    return alive ? alive->second : std::vector<train::NamedTensor>();
  });
  return {both, both->first.get()};
}

void detail::before_forward(train::DenseMirror& mirror, bool training) {
  mirror.before_forward(training);
}

void detail::refresh(train::DenseMirror& mirror) { mirror.refresh(); }
void detail::assign(train::DenseMirror& mirror) { mirror.assign(); }

}  // namespace convoy::ps
