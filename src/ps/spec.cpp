#include "ps/spec.h"

#include <cmath>

#include "checkpoint/json.h"
#include "ps/kernels.h"

namespace convoy::ps {
namespace {

constexpr std::size_t kMaxName = 128;
constexpr std::int64_t kMaxDenseSize = std::int64_t{1} << 40;
constexpr double kLargest = 1e30;
/// In the order of Optimizer.
constexpr std::array<std::string_view, 4> kOptimizerNames{"sgd", "adagrad", "adam",
                                                          "rowwise_adagrad"};

bool is_good_name(const std::string& name) {
  return !name.empty() && name.size() <= kMaxName &&
         std::all_of(name.begin(), name.end(), [](char letter) {
           const bool is_alphabetic = (letter | ' ') >= 'a' && (letter | ' ') <= 'z';
           return is_alphabetic || (letter >= '-' && letter <= '9') || letter == '_';
         });
}

}  // namespace

Spec::Spec(std::string name, std::int64_t dim, std::int64_t dense_size, TableOptions options)
    : name_(std::move(name)), dim_(dim), dense_size_(dense_size), options_(std::move(options)) {
  if (!is_good_name(name_)) {
    fail_invalid("a table's name is 1 to ", kMaxName, " letters, digits and _-./, not '",
                 name_.substr(0, kMaxName + 1), '\'');
  }
  const auto require = [&](bool holds, const auto&... what) {
    if (!holds) fail_invalid("table '", name_, "': ", what...);
  };
  const TableOptions& given = options_;
  const std::string optimizer = lower_case(given.optimizer);
  const auto* const known = std::ranges::find(kOptimizerNames, optimizer);
  require(known != kOptimizerNames.end(),
          "the optimizer must be sgd, adagrad, rowwise_adagrad or adam, not '", given.optimizer,
          '\'');
  options_.optimizer = optimizer;
  optimizer_ = static_cast<Optimizer>(known - kOptimizerNames.begin());
  options_.eps = given.eps.value_or(optimizer.ends_with("adagrad") ? 1e-10 : 1e-8);

  require(dim >= 1 && dim <= kMaxDim, "dim must be from 1 to ", kMaxDim, ", not ", dim);
  require(given.lr >= 0 && given.lr <= kLargest, "lr must be finite, and 0 or more");
  require(given.beta1 >= 0 && given.beta1 < 1 && given.beta2 >= 0 && given.beta2 < 1,
          "the betas must be 0 or more, and below 1");
  require(*given.eps >= 1 / kLargest && *given.eps <= kLargest, "eps must be finite and above 0");
  require(given.init_range >= 0 && given.init_range <= kLargest,
          "init_range must be finite, and 0 or more");
  require(given.admit_count >= 1 && given.admit_count <= kMaxCount,
          "admit_count must be from 1 to ", kMaxCount, ", not ", given.admit_count);
  require(given.admit_probability > 0 && given.admit_probability <= 1,
          "admit_probability must be above 0, and at most 1");
  require(given.admit_count == 1 || given.admit_probability == 1,
          "give admit_count or admit_probability, not both");
  require(given.weight_decay >= 0 && given.weight_decay <= kLargest,
          "weight_decay must be finite, and 0 or more");
  require(dense_size == 0 || optimizer_ != Optimizer::kRowwiseAdagrad,
          "a dense table has no rows for rowwise_adagrad. Use adagrad");
  require(!given.padding_idx, "padding_idx is an option of Embedding and EmbeddingBag alone");
  require(dense_size >= 0 && dense_size <= kMaxDenseSize, "the size is out of range");
  require(dense_size == 0 || (admits_all() && dim == kDenseBlock),
          "a dense table has no rule of admission");
}

Spec Spec::with_lr(double lr) const {
  TableOptions options = options_;
  options.lr = lr;
  options.follow_scheduler = false;
  return {name_, static_cast<std::int64_t>(dim_), static_cast<std::int64_t>(dense_size_), options};
}

std::string Spec::encode() const {
  return json_text({{"name", name_},
                    {"dim", dim_},
                    {"dense_size", dense_size_},
                    {"optimizer", options_.optimizer},
                    {"lr", options_.lr},
                    {"beta1", options_.beta1},
                    {"beta2", options_.beta2},
                    {"eps", *options_.eps},
                    {"init_range", options_.init_range},
                    {"seed", options_.seed},
                    {"admit_count", options_.admit_count},
                    {"admit_probability", options_.admit_probability},
                    {"weight_decay", options_.weight_decay},
                    {"follow_scheduler", options_.follow_scheduler}});
}

Spec Spec::decode(std::string_view json) {
  using checkpoint::integer_of;
  return checkpoint::read_json(json, "a table's description", [](const checkpoint::Json& all) {
    const auto real = [&](const char* key) { return all.at(key).get<double>(); };
    const auto count = std::clamp<std::int64_t>(integer_of(all.at("admit_count")), 0, INT32_MAX);
    return Spec(all.at("name"), integer_of(all.at("dim")), integer_of(all.at("dense_size")),
                {all.at("optimizer"), real("lr"), real("beta1"), real("beta2"), real("eps"),
                 real("init_range"), integer_of(all.at("seed")), static_cast<int>(count),
                 real("admit_probability"), all.value("weight_decay", 0.0),
                 all.value("follow_scheduler", true)});
  });
}

std::size_t Spec::width(Columns columns) const {
  const std::size_t state =
      optimizer_ == Optimizer::kRowwiseAdagrad ? 1 : dim_ * static_cast<std::size_t>(optimizer_);
  return (columns == Columns::kState ? 0 : dim_) + (columns == Columns::kWeights ? 0 : state);
}

std::string Spec::describe() const {
  return concat(dense_size_ > 0 ? concat("dense of size ", dense_size_) : concat("of dim ", dim_),
                " with ", options_.optimizer);
}

void Spec::check_same_rows(const Spec& other, const char* whose) const {
  if (describe() == other.describe()) return;
  fail(ErrorKind::kMismatch, "table '", name_, "' is ", describe(), ", but ", whose, " is ",
       other.describe());
}

void Spec::check_size(std::size_t floats, std::size_t keys, Columns columns) const {
  if (floats == keys * width(columns)) return;
  fail_invalid("table '", name_, "' has ", width(columns), " floats in a row, so ",
               counted(static_cast<std::int64_t>(keys), "key"), " take ", keys * width(columns),
               ", not ", floats);
}

void Spec::check_finite(std::span<const float> values) const {
  if (!are_finite(values))
    fail_invalid("a value for table '", name_, "' is not finite, so the step was not applied");
}

}  // namespace convoy::ps
