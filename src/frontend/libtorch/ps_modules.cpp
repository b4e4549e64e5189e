// The parameter servers' modules for C++.

#include <convoy/job.h>
#include <convoy/ps.h>

#include "train/embedding/dense_mirror.h"

namespace convoy::ps {

Client client() {
  init();
  return train::EmbeddingSession::get().client();
}

EmbeddingImpl::EmbeddingImpl(std::string table, std::int64_t dim, const TableOptions& options)
    : table_(std::move(table)), dim_(dim) {
  init();
  train::EmbeddingSession::get().create_table(table_, dim, options);
}

at::Tensor EmbeddingImpl::forward(const at::Tensor& keys) {
  return train::EmbeddingSession::get().lookup(table_, dim_, keys, is_training());
}

void EmbeddingImpl::prefetch(const at::Tensor& keys) {
  train::EmbeddingSession::get().prefetch(table_, dim_, keys, is_training());
}

EmbeddingBagImpl::EmbeddingBagImpl(std::string table, std::int64_t dim, const TableOptions& options,
                                   std::string mode)
    : EmbeddingImpl(std::move(table), dim, options), mode_(std::move(mode)) {
  train::check_bag_mode(mode_);
}

at::Tensor EmbeddingBagImpl::forward(const at::Tensor& keys, const at::Tensor& offsets,
                                     const at::Tensor& per_sample_weights) {
  const auto given = [](const at::Tensor& tensor) {
    return tensor.defined() ? std::optional(tensor) : std::nullopt;
  };
  return train::reduce_bags(EmbeddingImpl::forward(keys), given(offsets), given(per_sample_weights),
                            mode_);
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
