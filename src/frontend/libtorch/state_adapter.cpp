// A C++ state to and from the JSON of a manifest, by way of IValue.

#include "frontend/libtorch/state_adapter.h"

#include <ATen/ops/empty_strided.h>
#include <c10/util/ScopeExit.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <cmath>

#include "base/error.h"
#include "checkpoint/json.h"
#include "frontend/libtorch/optimizer_state.h"
#include "frontend/libtorch/parameters.h"
#include "train/compat/tensors.h"
#include "train/optim/update_pipeline.h"
#include "train/state/accumulation_watch.h"

namespace convoy::train {
namespace {

using c10::IValue;
using checkpoint::Json;
using checkpoint::Sharing;

constexpr int kMaxDepth = 64;
constexpr std::string_view kReservedPrefix = "convoy.";

class Encoder {
 public:
  /// It adds this rank's own values to `own`.
  Encoder(Captured& captured, const detail::StateEntry& entry, Json& own)
      : captured_(captured), entry_(entry), own_(own) {}

  Json encode_own(const IValue& value, const std::string& path, int depth) {
    if (std::exchange(is_in_own_, true)) return encode(value, path, depth);
    own_[path] = encode(value, path, depth);
    is_in_own_ = false;
    return {{"per_rank", path}};
  }

  Json encode(const IValue& value, const std::string& path, int depth) {
    if (depth > kMaxDepth)
      fail_invalid("cannot save '", path, "': it is nested more than ", kMaxDepth, " deep");
    if (value.isNone()) return nullptr;
    if (value.isBool()) return value.toBool();
    if (value.isInt()) return value.toInt();
    if (value.isDouble()) return encode_real(value.toDouble());
    if (value.isString()) return encode_text(value.toStringRef(), path);
    if (value.isTensor()) return encode_tensor(value.toTensor(), path);
    Json items = Json::array();
    if (value.isGenericDict()) {
      // A strategy that has state for each rank stores what differs by itself.
      if (depth == 0 && entry_.pipeline != nullptr && value.toGenericDict().contains(kOwnKey))
        comparison_ = checkpoint::Comparison::kNone;
      for (const auto& item : value.toGenericDict()) {
        if (!item.key().isString() && !item.key().isInt())
          fail_invalid("cannot save '", path, "': a key is a ", item.key().tagKind());
        const std::string inner = concat(
            path, '.', item.key().isInt() ? concat(item.key().toInt()) : item.key().toStringRef());
        items.push_back(
            Json::array({encode(item.key(), inner, depth),
                         item.key() == IValue(kOwnKey) ? encode_own(item.value(), inner, depth + 1)
                                                       : encode(item.value(), inner, depth + 1)}));
      }
      return {{"dict", std::move(items)}};
    }
    if (!value.isList() && !value.isTuple())
      fail_invalid("cannot save '", path, "': a checkpoint holds no ", value.tagKind());
    for (const IValue& item :
         value.isList() ? value.toListRef() : value.toTupleRef().elements().asArrayRef()) {
      items.push_back(encode(item, concat(path, '.', items.size()), depth + 1));
    }
    return value.isList() ? items : Json{{"tuple", std::move(items)}};
  }

 private:
  Json encode_tensor(const at::Tensor& tensor, const std::string& path) {
    Json node{{"tensor", captured_.add(path, tensor, sharing_of(tensor), comparison_)}};
    if (!is_shard(captured_.tensors.back().sharing) &&
        tensor.strides() != at::IntArrayRef(c10::contiguous_strides(tensor.sizes()))) {
      node["strides"] = tensor.strides().vec();
    }
    return node;
  }

  static Json encode_real(double value) {
    if (std::isfinite(value)) return value;
    return {{"float", std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf"}};
  }

  static Json encode_text(const std::string& text, const std::string& path) {
    if (Json::parse(json_text(text)) != text) {
      fail_invalid("cannot save '", path, "': the string is not UTF-8. Keep bytes in a tensor");
    }
    return text;
  }

  [[nodiscard]] Sharing sharing_of(const at::Tensor& tensor) const {
    if (is_in_own_) return Sharing::kOwn;
    return entry_.module != nullptr && buffers_.contains(identity_of(tensor))
               ? Sharing::kBuffer
               : Sharing::kReplicated;
  }

  [[nodiscard]] std::set<const void*> find_buffers() const {
    std::set<const void*> found;
    if (entry_.module == nullptr) return found;
    for (const at::Tensor& buffer : buffers_in({{"", *entry_.module}}))
      found.insert(identity_of(buffer));
    return found;
  }

  Captured& captured_;
  const detail::StateEntry& entry_;
  Json& own_;
  bool is_in_own_ = false;
  checkpoint::Comparison comparison_ = checkpoint::Comparison::kChecksum;
  std::set<const void*> buffers_ = find_buffers();
};

void find_tensors(const Json& node, std::vector<checkpoint::Request>& requests) {
  for (std::string& name : checkpoint::tensors_named_in(json_text(node)))
    requests.push_back({std::move(name)});
}

/// The tensors of one entry, over the checkpoint's memory.
struct Fetched {
  std::map<std::string, at::Tensor> tensors;
  bool are_kept = false;  ///< Then each is copied, with the strides that it had.

  [[nodiscard]] at::Tensor take(const Json& node, const std::string& name) const {
    const at::Tensor& packed = tensors.at(name);
    if (!are_kept) return packed;
    if (!node.contains("strides")) return packed.clone();
    const at::Tensor copy = at::empty_strided(
        packed.sizes(), checkpoint::shape_of(node.at("strides")), packed.options());
    // An expanded dimension has one place for all its elements, and copy_ refuses to write that.
    at::Tensor to = copy;
    at::Tensor from = packed;
    for (std::int64_t d = 0; d < copy.dim(); ++d) {
      if (copy.stride(d) == 0)
        std::tie(to, from) = std::pair(to.slice(d, 0, 1), from.slice(d, 0, 1));
    }
    to.copy_(from);
    return copy;
  }
};

/// Python-only values become the nearest C++ type: arrays and bytes become tensors, and other
/// objects become the dicts or tuples of their parts.
IValue decode(const Json& node, const Fetched& tensors) {
  if (node.is_null()) return {};
  if (node.is_boolean()) return node.get<bool>();
  if (node.is_number_integer()) return node.get<std::int64_t>();
  if (node.is_number()) return node.get<double>();
  if (node.is_string()) return node.get<std::string>();
  if (node.is_array()) {
    c10::impl::GenericList list(c10::AnyType::get());
    for (const Json& item : node) list.push_back(decode(item, tensors));
    return list;
  }
  constexpr std::array kTags{"tensor", "numpy",        "numpy_scalar", "bytes", "float",
                             "int",    "ordered_dict", "counter",      "dict",  "tuple"};
  const auto* found = std::ranges::find_if(kTags, [&](auto tag) { return node.contains(tag); });
  if (found == kTags.end()) throw checkpoint::Damage("the state has a value of no known kind");
  const std::string tag = *found;
  const Json& content = node.at(tag);
  if (tag == "float") return std::strtod(content.get<std::string>().c_str(), nullptr);
  if (tag == "tuple") return c10::ivalue::Tuple::create(decode(content, tensors).toListRef().vec());
  if (tag == "int") fail(ErrorKind::kMismatch, "C++ cannot load the value ", json_text(node));
  if (content.is_string()) return tensors.take(node, content);
  c10::impl::GenericDict dict = make_dict();
  for (const Json& pair : content)
    dict.insert(decode(pair.at(0), tensors), decode(pair.at(1), tensors));
  return dict;
}

void capture(const State& state, Captured& captured) {
  Json pairs = Json::array();
  Json own = Json::object();
  for (const auto& [name, value] : state) {
    const detail::StateEntry& entry = value.entry();
    if (name.starts_with(kReservedPrefix))
      fail_invalid("names that begin with '", kReservedPrefix, "' are Convoy's own");
    if (entry.optimizer != nullptr && entry.pipeline == nullptr &&
        Annotations<UnderAStrategy>::find(entry.optimizer)) {
      fail_invalid("cannot save '", name,
                   "': it lacks its strategy's state. Give the DistributedOptimizer instead");
    }
    Encoder encoder(captured, entry, own);
    Json node = entry.is_per_rank ? encoder.encode_own(entry.get(), name, 0)
                                  : encoder.encode(entry.get(), name, 0);
    describe_parameters(state, entry, entry.is_per_rank ? own.at(name) : node);
    pairs.push_back(Json::array({name, std::move(node)}));
    if (entry.optimizer != nullptr) captured.bytes_to_come += state_bytes_to_come(*entry.optimizer);
  }
  captured.values.state = json_text({{"dict", std::move(pairs)}});
  captured.values.own = json_text(own);
}

/// Puts this rank's values in their places. Where it has none, that is null.
void fill_in_own(Json& node, const Json& own) {
  if (node.contains("per_rank")) {
    node = own.is_null() ? Json() : own.at(node.at("per_rank").get<std::string>());
  } else if (node.is_structured()) {
    for (Json& inner : node) fill_in_own(inner, own);
  }
}

/// Has a sharded optimizer read only its own rows. `node` is that of its state dict.
void ask_for_own_rows(const Json& node, const UpdatePipeline& pipeline, const Stored& stored,
                      std::vector<checkpoint::Request>& requests) {
  std::map<std::string, Rows> wanted;
  for (const Json& part : node.value("dict", Json::array())) {
    if (part.at(0) != "state") continue;
    for (const Json& state : part.at(1).at("dict")) {
      std::vector<checkpoint::Request> tensors;
      find_tensors(state.at(1), tensors);
      const std::optional<Rows> rows = pipeline.own_rows(state.at(0).get<std::size_t>());
      for (const checkpoint::Request& tensor : tensors) {
        if (rows) wanted[tensor.name] = *rows;
      }
    }
  }
  for (checkpoint::Request& request : requests) {
    const auto rows = wanted.find(request.name);
    if (rows == wanted.end()) continue;
    checkpoint::Box box = checkpoint::Box::all_of(stored.shape_of(request.name));
    if (box.shape.empty() || box.shape[0] != rows->second.whole) continue;
    box.offsets[0] = rows->second.first;
    box.shape[0] = rows->second.count;
    request.box = box;
  }
}

/// The node of each entry of the state. One that this rank has no value for is left out.
std::map<std::string, Json> nodes_for(const State& state, const Stored& stored, Extras extras) {
  const auto as_is = [](Json value) { return value; };
  const Json own = checkpoint::read_json(stored.own().value_or("null"), "a rank's values", as_is);
  std::map<std::string, Json> nodes;
  checkpoint::read_json(stored.state(), "the state", [&](const Json& root) {
    for (const Json& pair : root.at("dict")) {
      if (pair.at(0).is_string()) nodes[pair.at(0)] = pair.at(1);
    }
  });
  for (const auto& [name, value] : state) {
    if (!nodes.contains(name)) fail(ErrorKind::kMismatch, "the checkpoint has no '", name, '\'');
  }
  std::map<std::string, Json> wanted;
  for (const auto& [name, node] : nodes) {
    if (!state.contains(name)) {
      if (extras == Extras::kIgnored || name.starts_with(kReservedPrefix)) continue;
      fail(ErrorKind::kMismatch, "the checkpoint has '", name, "', which is not tracked");
    }
    if (!node.contains("per_rank") || !own.is_null()) fill_in_own(wanted[name] = node, own);
  }
  return wanted;
}

void check_rank_count(const detail::StateEntry& entry, const Json& node, const Stored& stored) {
  if (!stored.has_other_rank_count()) return;
  std::vector<checkpoint::Request> requests;
  if (entry.module == nullptr) {
    find_tensors(node, requests);
  } else if (node.is_object()) {  // Any rank's buffers will do.
    const auto parameters = entry.module->named_parameters();
    for (const Json& pair : node.value("dict", node.value("ordered_dict", Json::array()))) {
      if (parameters.contains(pair.at(0))) find_tensors(pair.at(1), requests);
    }
  }
  const bool is_trained = entry.module != nullptr || entry.optimizer != nullptr;
  for (const checkpoint::Request& request : requests) {
    if (!stored.cannot_reshard(request.name)) continue;
    stored.note_unsharable(
        request.name,
        !entry.is_per_rank && (is_trained || stored.shape_of(request.name).size() > 1));
  }
}

/// Throws unless the entry can take the value. It changes nothing.
void check_entry(const State& state, const std::string& name, const Json& node,
                 const IValue& value) {
  const detail::StateEntry& entry = state.at(name).entry();
  std::size_t added = entry.optimizer != nullptr && entry.pipeline == nullptr
                          ? add_later_groups(state, *entry.optimizer, node)
                          : 0;
  const auto take_back = c10::make_scope_exit([&] {
    for (; added > 0; --added) entry.optimizer->param_groups().pop_back();
  });
  try {
    if (entry.check) entry.check(value, name);
  } catch (const c10::Error& error) {
    fail(ErrorKind::kMismatch, "the checkpoint's '", name,
         "' is of another kind: ", error.what_without_backtrace());
  }
}

std::function<void()> stage(const State& state, const Stored& stored, Extras extras) {
  struct Staged {
    const detail::StateEntry* entry;
    Json node;
    IValue value;
  };
  const std::map<std::string, Json> nodes = nodes_for(state, stored, extras);
  std::vector<checkpoint::Request> requests;
  bool resumes_training = extras == Extras::kRefused;
  for (const auto& [name, node] : nodes) {
    const detail::StateEntry& entry = state.at(name).entry();
    resumes_training |= entry.optimizer != nullptr;
    check_rank_count(entry, node, stored);
    find_tensors(node, requests);
    if (entry.pipeline != nullptr && entry.pipeline->strategy().sharding && node.is_object())
      ask_for_own_rows(node, *entry.pipeline, stored, requests);
  }
  const std::vector<at::Tensor> fetched = stored.fetch(requests);

  std::vector<Staged> all;
  std::size_t next = 0;
  for (const auto& [name, node] : nodes) {
    const detail::StateEntry& entry = state.at(name).entry();
    std::vector<checkpoint::Request> own;
    find_tensors(node, own);
    Fetched tensors{.are_kept = entry.keeps_tensors};
    for (const auto& request : own) tensors.tensors[request.name] = fetched[next++];
    all.push_back({&entry, node, decode(node, tensors)});
    check_entry(state, name, node, all.back().value);
  }
  // Users' own objects come first, since only they can still refuse.
  std::ranges::stable_partition(all, [](const Staged& staged) { return !staged.entry->check; });
  // A strategy may put this rank's own weights in place of the model's.
  std::ranges::stable_partition(all, [](const Staged& staged) { return !staged.entry->pipeline; });
  return [&state, resumes_training, all = std::move(all)] {
    const at::NoGradGuard no_grad;
    for (const auto& [entry, node, value] : all) {
      if (entry->optimizer != nullptr) add_later_groups(state, *entry->optimizer, node);
      entry->set(value);
      if (entry->module != nullptr && resumes_training) restore_frozen(*entry->module, node);
    }
  };
}

std::function<void()> note_rates(const State& state) {
  std::vector<std::function<void()>> actions;
  for (const auto& [name, value] : state) {
    const detail::StateEntry& entry = value.entry();
    if (entry.is_scheduler) actions.emplace_back([&entry, now = entry.get()] { entry.set(now); });
    if (entry.optimizer == nullptr) continue;
    for (std::size_t i = 0; i < entry.optimizer->param_groups().size(); ++i) {
      actions.emplace_back([&entry, i, lr = entry.optimizer->param_groups()[i].options().get_lr()] {
        entry.optimizer->param_groups().at(i).options().set_lr(lr);
      });
    }
  }
  return [actions] {
    for (const auto& action : actions) action();
  };
}

void flush_optimizers(const State& state) {
  for (const auto& [name, value] : state) {
    const detail::StateEntry& entry = value.entry();
    if (entry.pipeline == nullptr) continue;
    entry.pipeline->flush([&] {
      entry.pipeline->update();
      entry.optimizer->zero_grad();
    });
  }
}

}  // namespace

c10::impl::GenericDict make_dict() {
  return c10::impl::GenericDict(c10::AnyType::get(), c10::AnyType::get());
}

void check_tensor(const at::Tensor& target, const IValue& stored, const std::string& path) {
  if (!stored.isTensor())
    fail(ErrorKind::kMismatch, "'", path, "' is a tensor, but in the checkpoint a ",
         stored.tagKind());
  const at::Tensor& other = stored.toTensor();
  check_fits(path, target.sizes().vec(), target.scalar_type(), other.sizes().vec(),
             other.scalar_type());
}

StateAdapter adapter_of(const State& state, Extras extras) {
  return {.capture = [&state](Captured* captured) { capture(state, *captured); },
          .stage = [&state, extras](const Stored* stored) { return stage(state, *stored, extras); },
          .is_settled =
              [&state, watches = std::map<std::string, AccumulationWatch>()]() mutable {
                bool is_settled = true;
                for (const auto& [name, value] : state) {
                  if (value.entry().optimizer != nullptr)
                    is_settled &= watches[name].is_settled(parameters_in({{name, value}}));
                }
                return is_settled;
              },
          .flush = [&state] { flush_optimizers(state); },
          .note_rates = [&state] { return note_rates(state); }};
}

}  // namespace convoy::train
