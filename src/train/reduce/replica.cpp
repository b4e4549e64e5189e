#include "train/reduce/replica.h"

#include <algorithm>

#include "base/error.h"
#include "train/compat/gradient_type.h"
#include "train/reduce/exchange.h"

namespace convoy::train {
namespace {

std::string describe(const char* role, const NamedTensor& entry) {
  const at::Tensor& tensor = entry.tensor;
  // A gradient lies in its bucket as its parameter lies in memory, so that order must agree too.
  std::string details;
  if (tensor.layout() == at::kStrided && !tensor.is_contiguous()) {
    details = concat(", strides [", join(tensor.strides(), ", "), ']');
  }
  if (tensor.is_leaf() && gradient_type(tensor) != tensor.scalar_type())
    details += concat(", grad_dtype ", c10::toString(gradient_type(tensor)));
  return concat(
      role, " '", entry.name, "' (", tensor.dtype().name(), " [", join(tensor.sizes(), ", "),
      "] on ", c10::DeviceTypeName(tensor.device().type(), true), details,
      entry.sparse_gradient ? ", sparse" : "", tensor.requires_grad() ? "" : ", not trained", ')');
}

}  // namespace

void check_same_everywhere(Exchange& exchange, const Replica& replica,
                           const std::string& settings) {
  std::vector<std::string> lines{settings};
  for (const auto& entry : replica.parameters) lines.push_back(describe("parameter", entry));
  for (const auto& entry : replica.buffers) lines.push_back(describe("buffer", entry));

  if (const auto difference = first_difference(exchange.gather_text(join(lines, "\n")))) {
    fail(ErrorKind::kMismatch, "the ranks' models differ: ", *difference,
         ". Build the same model on every rank");
  }
}

std::optional<std::string> first_difference(const std::vector<std::string>& texts) {
  const auto other = std::ranges::find_if(texts, [&](const auto& t) { return t != texts[0]; });
  if (other == texts.end()) return std::nullopt;
  const auto first = split(texts[0], '\n');
  const auto second = split(*other, '\n');
  const auto [left, right] = std::ranges::mismatch(first, second);
  return concat("rank 0 has ", left == first.end() ? "nothing more" : *left, " where rank ",
                other - texts.begin(), " has ", right == second.end() ? "nothing more" : *right);
}

void copy_from_first_rank(Exchange& exchange, const Replica& replica) {
  for (const auto& entry : replica.parameters) exchange.broadcast(entry.tensor, 0);
  for (const auto& entry : replica.buffers) exchange.broadcast(entry.tensor, 0);
}

}  // namespace convoy::train
