#include "train/state/stored.h"

#include <ATen/ops/from_blob.h>

#include "base/error.h"
#include "base/system.h"
#include "checkpoint/comparison.h"
#include "ps/lineage.h"

namespace convoy::train {
namespace {

using checkpoint::Shape;

at::ScalarType type_named(const std::string& name) {
  for (int number = 0; number < static_cast<int>(at::ScalarType::Undefined); ++number) {
    if (stored_name_of(static_cast<at::ScalarType>(number)) == name)
      return static_cast<at::ScalarType>(number);
  }
  fail(ErrorKind::kMismatch, "the checkpoint has a tensor of the type ", name,
       ", which this version of torch lacks");
}

}  // namespace

std::optional<std::string> stored_name_of(at::ScalarType type) {
  // By torch's names, since not every version of torch has all these types.
  static const std::map<std::string_view, const char*> kNames{{"Float", "F32"},
                                                              {"BFloat16", "BF16"},
                                                              {"Half", "F16"},
                                                              {"Double", "F64"},
                                                              {"Long", "I64"},
                                                              {"Int", "I32"},
                                                              {"Short", "I16"},
                                                              {"Char", "I8"},
                                                              {"UInt64", "U64"},
                                                              {"UInt32", "U32"},
                                                              {"UInt16", "U16"},
                                                              {"Byte", "U8"},
                                                              {"Bool", "BOOL"},
                                                              {"ComplexDouble", "C128"},
                                                              {"ComplexFloat", "C64"},
                                                              {"ComplexHalf", "C32"},
                                                              {"BComplex32", "BC32"},
                                                              {"Float8_e4m3fn", "F8_E4M3"},
                                                              {"Float8_e5m2", "F8_E5M2"},
                                                              {"Float8_e4m3fnuz", "F8_E4M3FNUZ"},
                                                              {"Float8_e5m2fnuz", "F8_E5M2FNUZ"},
                                                              {"Float8_e8m0fnu", "F8_E8M0"},
                                                              {"Float4_e2m1fn_x2", "F4_X2"},
                                                              {"Bits8", "BITS8"},
                                                              {"Bits16", "BITS16"},
                                                              {"Bits1x8", "BITS1X8"},
                                                              {"Bits2x4", "BITS2X4"},
                                                              {"Bits4x2", "BITS4X2"}};
  const auto found = kNames.find(c10::toString(type));
  return found == kNames.end() ? std::nullopt : std::optional<std::string>(found->second);
}

std::string Stored::state() const {
  if (has_other_rank_count()) {
    for (const std::string& key : entries_that_differ(manifest()))
      note_unsharable(replace_all(key, "\"", ""), false);
  }
  return checkpoint::state_of_rank(manifest().state, own().value_or("{}"));
}

std::optional<std::string> Stored::own() const {
  return rank_ < manifest().world_size ? std::optional(manifest().parts[rank_].own) : std::nullopt;
}

Shape Stored::shape_of(const std::string& name) const {
  return reading_.about(resolve(name)).whole;
}

at::ScalarType Stored::type_of(const std::string& name) const {
  return type_named(reading_.about(resolve(name)).dtype);
}

bool Stored::cannot_reshard(const std::string& name) const {
  return has_other_rank_count() && reading_.has_own_values(name);
}

void Stored::note_unsharable(const std::string& path, bool is_essential) const {
  const std::string fault =
      concat('\'', path, "' differed between the ", counted(manifest().world_size, "rank"),
             " that saved it, and now ",
             ranks_ == 1 ? "1 rank loads" : concat(ranks_, " ranks load"), " it. ");
  // Asynchronous trainers see the servers' parameters at different times, which does no harm.
  if (is_essential && !ps::save_named_by(reading_)) {
    fail(ErrorKind::kMismatch, fault, "Resume on ", counted(manifest().world_size, "rank"),
         ". To give each rank what the rank of its number had, or else rank 0, load it in a "
         "PerRank");
  }
  if (rank_ == 0 && !std::exchange(has_warned_, true))
    notify(concat("warning: ", fault, "Only ranks that were there get their own values back"));
}

void check_fits(const std::string& path, const Shape& shape, at::ScalarType type,
                const Shape& stored_shape, at::ScalarType stored_type) {
  const bool converts =
      stored_type == type || (at::isFloatingType(stored_type) && at::isFloatingType(type));
  if (stored_shape == shape && converts) return;
  fail(ErrorKind::kMismatch, "the tensor '", path, "' is ", c10::toString(type), ' ',
       checkpoint::shape_text(shape), ", but in the checkpoint ", c10::toString(stored_type), ' ',
       checkpoint::shape_text(stored_shape));
}

void Stored::check_fits(const std::string& name, const std::string& path, const Shape& shape,
                        std::optional<at::ScalarType> type) const {
  const at::ScalarType stored_type = type_of(name);
  train::check_fits(path, shape, type.value_or(stored_type), shape_of(name), stored_type);
}

std::vector<at::Tensor> Stored::fetch(std::vector<checkpoint::Request> requests) const {
  for (checkpoint::Request& request : requests) request.name = resolve(request.name);
  const std::vector<Memory> memories = reading_.fetch(requests);
  std::vector<at::Tensor> fetched;
  for (std::size_t index = 0; index < requests.size(); ++index) {
    const checkpoint::Piece& piece = reading_.about(requests[index].name);
    fetched.push_back(at::from_blob(
        memories[index].get(), requests[index].box ? requests[index].box->shape : piece.whole,
        [held = memories[index]](void*) {}, type_named(piece.dtype)));
  }
  return fetched;
}

}  // namespace convoy::train
