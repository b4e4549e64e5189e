#include "frontend/libtorch/optimizer_state.h"

#include <convoy/optimizer.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <mutex>

#include "base/error.h"
#include "frontend/libtorch/state_adapter.h"
#include "train/compat/tensors.h"
#include "train/optim/update_pipeline.h"

namespace convoy {
namespace {

using c10::IValue;
using train::make_dict;
using train::parameters_of;
namespace optim = torch::optim;

/// Reads or writes the named fields of an options or a state object.
struct Fields {
  c10::impl::GenericDict dict = make_dict();
  bool writing_object = false;
  at::Tensor parameter;

  template <typename T>
  Fields& operator()(const char* name, T& field) {
    if (!writing_object) {
      if (const IValue value = get(field); !value.isNone()) dict.insert(name, value);
    } else if (dict.contains(name) && !dict.at(name).isNone()) {
      set(field, dict.at(name));
    }
    return *this;
  }

  template <typename T>
  static IValue get(const T& field) {
    if constexpr (std::is_same_v<T, at::Tensor>) {
      return field.defined() ? IValue(field) : IValue();
    } else if constexpr (requires { field.has_value(); }) {
      return field ? get(*field) : IValue();
    } else if constexpr (std::is_same_v<T, std::deque<at::Tensor>>) {
      return std::vector(field.begin(), field.end());
    } else {
      return field;
    }
  }

  template <typename T>
  void set(T& field, const IValue& value) const {
    if constexpr (std::is_same_v<T, at::Tensor>) {
      field = value.toTensor().to(parameter.options().layout(at::kStrided));
    } else if constexpr (requires { field.has_value(); }) {
      set(field.emplace(), value);
    } else if constexpr (requires { field.emplace_back(); }) {
      for (const IValue& item : value.toListRef())
        item.isNone() ? void(field.emplace_back()) : set(field.emplace_back(), item);
    } else {
      detail::assign(field, value.isTensor() ? IValue(value.toTensor().item()) : value);
    }
  }
};

/// What differs between the optimizers.
struct Kind {
  std::string name;
  std::function<void(optim::OptimizerOptions&, Fields&)> options;
  std::function<void(optim::OptimizerParamState&, Fields&)> state;
  std::function<std::unique_ptr<optim::OptimizerParamState>()> make_state;
  int copies;  ///< Of the parameters, in its usual state.
};

template <typename Options, typename ParamState>
Kind kind(const char* name, int copies, void (*options)(Options&, Fields&),
          void (*state)(ParamState&, Fields&)) {
  return {name,
          [options](auto& base, Fields& fields) { options(static_cast<Options&>(base), fields); },
          [state](auto& base, Fields& fields) { state(static_cast<ParamState&>(base), fields); },
          [] { return std::make_unique<ParamState>(); }, copies};
}

template <typename Options, typename ParamState>
Kind adam_kind(const char* name) {
  return kind<Options, ParamState>(
      name, 2,
      [](auto& o, Fields& f) {
        f("lr", o.lr())("betas", o.betas())("eps", o.eps())("weight_decay", o.weight_decay())(
            "amsgrad", o.amsgrad());
      },
      [](auto& s, Fields& f) {
        f("step", s.step())("exp_avg", s.exp_avg())("exp_avg_sq", s.exp_avg_sq())(
            "max_exp_avg_sq", s.max_exp_avg_sq());
      });
}

std::optional<Kind> known_kind_of(optim::Optimizer& optimizer) {
  optim::OptimizerOptions* defaults = &optimizer.defaults();
  if (dynamic_cast<optim::AdamOptions*>(defaults) != nullptr)
    return adam_kind<optim::AdamOptions, optim::AdamParamState>("Adam");
  if (dynamic_cast<optim::AdamWOptions*>(defaults) != nullptr)
    return adam_kind<optim::AdamWOptions, optim::AdamWParamState>("AdamW");
  if (const auto* sgd = dynamic_cast<optim::SGDOptions*>(defaults)) {
    return kind<optim::SGDOptions, optim::SGDParamState>(
        "SGD", sgd->momentum() != 0 ? 1 : 0,
        [](auto& o, Fields& f) {
          f("lr", o.lr())("momentum", o.momentum())("dampening", o.dampening())(
              "weight_decay", o.weight_decay())("nesterov", o.nesterov());
        },
        [](auto& s, Fields& f) { f("momentum_buffer", s.momentum_buffer()); });
  }
  if (dynamic_cast<optim::AdagradOptions*>(defaults) != nullptr) {
    return kind<optim::AdagradOptions, optim::AdagradParamState>(
        "Adagrad", 1,
        [](auto& o, Fields& f) {
          f("lr", o.lr())("lr_decay", o.lr_decay())("weight_decay", o.weight_decay())(
              "eps", o.eps())("initial_accumulator_value", o.initial_accumulator_value());
        },
        [](auto& s, Fields& f) { f("step", s.step())("sum", s.sum()); });
  }
  if (dynamic_cast<optim::RMSpropOptions*>(defaults) != nullptr) {
    return kind<optim::RMSpropOptions, optim::RMSpropParamState>(
        "RMSprop", 1,
        [](auto& o, Fields& f) {
          f("lr", o.lr())("alpha", o.alpha())("eps", o.eps())("weight_decay", o.weight_decay())(
              "momentum", o.momentum())("centered", o.centered());
        },
        [](auto& s, Fields& f) {
          f("step", s.step())("square_avg", s.square_avg())("momentum_buffer", s.momentum_buffer())(
              "grad_avg", s.grad_avg());
        });
  }
  if (dynamic_cast<optim::LBFGSOptions*>(defaults) != nullptr) {
    return kind<optim::LBFGSOptions, optim::LBFGSParamState>(
        "LBFGS", 0,
        [](auto& o, Fields& f) {
          f("lr", o.lr())("max_iter", o.max_iter())("max_eval", o.max_eval())("history_size",
                                                                              o.history_size());
        },
        [](auto& s, Fields& f) {
          f("func_evals", s.func_evals())("n_iter", s.n_iter())("t", s.t())(
              "prev_loss", s.prev_loss())("d", s.d())("H_diag", s.H_diag());
          f("prev_flat_grad", s.prev_flat_grad())("old_dirs", s.old_dirs())(
              "old_stps", s.old_stps())("ro", s.ro());
        });
  }
  return std::nullopt;
}

Kind kind_of(optim::Optimizer& optimizer) {
  if (std::optional<Kind> kind = known_kind_of(optimizer)) return std::move(*kind);
  fail_invalid(
      "Convoy does not know this optimizer's state. Track an object with state_dict() and "
      "load_state_dict() in its place");
}

IValue state_dict_of(optim::Optimizer& optimizer, const Kind& kind) {
  c10::impl::GenericDict states = make_dict();
  c10::impl::GenericList groups(c10::AnyType::get());
  std::int64_t index = 0;
  for (auto& group : optimizer.param_groups()) {
    std::vector<std::int64_t> indices;
    for (const at::Tensor& parameter : group.params()) {
      indices.push_back(index++);
      const auto found = optimizer.state().find(train::identity_of(parameter));
      if (found == optimizer.state().end()) continue;
      Fields fields;
      kind.state(*found->second, fields);
      states.insert(indices.back(), fields.dict);
    }
    Fields fields;
    kind.options(group.options(), fields);
    fields.dict.insert("params", indices);
    groups.push_back(fields.dict);
  }
  c10::impl::GenericDict dict = make_dict();
  dict.insert("state", states);
  dict.insert("param_groups", groups);
  return dict;
}

void check_optimizer(optim::Optimizer& optimizer, const Kind& kind, const IValue& value,
                     const std::string& name, const train::UpdatePipeline* pipeline) {
  const auto mismatch = [&](const auto&... why) {
    fail(ErrorKind::kMismatch, "the optimizer '", name, "' ", why...);
  };
  const c10::impl::GenericDict dict = value.toGenericDict();
  if (!dict.contains("param_groups") || !dict.contains("state"))
    mismatch("is no optimizer in the checkpoint");
  const IValue groups = dict.at("param_groups");
  if (groups.toListRef().size() != optimizer.param_groups().size())
    mismatch("has another number of groups than in the checkpoint");
  for (std::size_t i = 0; i < groups.toListRef().size(); ++i) {
    const c10::impl::GenericDict stored = groups.toListRef()[i].toGenericDict();
    Fields own;
    kind.options(optimizer.param_groups()[i].options(), own);
    for (const auto& option : own.dict) {
      if (!stored.contains(option.key()))
        mismatch("is of another kind than in the checkpoint, which has no '",
                 option.key().toStringRef(), '\'');
    }
    if (stored.at("params").toListRef().size() != optimizer.param_groups()[i].params().size()) {
      mismatch("has another number of parameters in group ", i, " than in the checkpoint");
    }
  }
  const std::vector<at::Tensor> parameters = parameters_of(optimizer);
  for (const auto& state : dict.at("state").toGenericDict()) {
    for (const auto& field : state.value().toGenericDict()) {
      // L-BFGS keeps flat vectors of all parameters.
      if (kind.copies == 0 || !field.value().isTensor() || field.key() == IValue("step")) continue;
      at::Tensor like = parameters.at(state.key().toInt());
      const auto rows =
          pipeline != nullptr ? pipeline->own_rows(state.key().toInt()) : std::nullopt;
      if (rows) like = like.detach().narrow(0, rows->first, rows->count);
      train::check_tensor(
          like, field.value(),
          concat(name, ".state.", state.key().toInt(), '.', field.key().toStringRef()));
    }
  }
}

void load_optimizer(optim::Optimizer& optimizer, const Kind& kind, const IValue& value) {
  const IValue groups = value.toGenericDict().at("param_groups");
  for (std::size_t i = 0; i < optimizer.param_groups().size(); ++i) {
    Fields fields{groups.toListRef()[i].toGenericDict(), true};
    kind.options(optimizer.param_groups()[i].options(), fields);
  }
  const std::vector<at::Tensor> parameters = parameters_of(optimizer);
  optimizer.state().clear();
  for (const auto& state : value.toGenericDict().at("state").toGenericDict()) {
    Fields fields{state.value().toGenericDict(), true, parameters.at(state.key().toInt())};
    kind.state(*(optimizer.state()[train::identity_of(fields.parameter)] = kind.make_state()),
               fields);
  }
}

IValue with_strategy_state(const IValue& dict, train::UpdatePipeline& pipeline) {
  const train::UpdatePipeline::State state = pipeline.state();
  if (state.empty()) return dict;
  const auto as_dict = [](const auto& items) {
    c10::impl::GenericDict inner = make_dict();
    for (const auto& [key, value] : items) inner.insert(key, value);
    return inner;
  };
  c10::impl::GenericDict numbers = make_dict();
  c10::impl::GenericDict own = make_dict();
  for (const auto& [name, stage] : state) {
    numbers.insert(name, as_dict(stage.numbers));
    if (!stage.own.empty()) own.insert(name, as_dict(stage.own));
  }
  dict.toGenericDict().insert("strategy", numbers);
  if (train::is_partly_own(state)) dict.toGenericDict().insert(train::kOwnKey, own);
  return dict;
}

train::UpdatePipeline::State strategy_state_in(const IValue& dict) {
  train::UpdatePipeline::State state;
  for (const char* key : {"strategy", train::kOwnKey}) {
    const c10::impl::GenericDict all = dict.toGenericDict();
    if (!all.contains(key) || all.at(key).isNone()) continue;
    for (const auto& stage : all.at(key).toGenericDict()) {
      train::StageState& own = state[stage.key().toStringRef()];
      for (const auto& item : stage.value().toGenericDict()) {
        const std::string& name = item.key().toStringRef();
        if (item.value().isTensor())
          own.own[name] = item.value().toTensor();
        else
          own.numbers[name] = item.value().toScalar().toDouble();
      }
    }
  }
  return state;
}

}  // namespace

Stateful::Stateful(optim::Optimizer& optimizer)
    : entry_{
          .get = [&optimizer, kind = kind_of(optimizer)] { return state_dict_of(optimizer, kind); },
          .set = [&optimizer](
                     const IValue& value) { load_optimizer(optimizer, kind_of(optimizer), value); },
          .check =
              [&optimizer](const IValue& value, const std::string& name) {
                check_optimizer(optimizer, kind_of(optimizer), value, name, nullptr);
              },
          .optimizer = &optimizer} {}

Stateful::Stateful(DistributedOptimizer& optimizer) : Stateful(optimizer.optimizer()) {
  train::UpdatePipeline* pipeline = entry_.pipeline = &optimizer.pipeline();
  entry_.get = [pipeline, get = entry_.get] { return with_strategy_state(get(), *pipeline); };
  entry_.set = [pipeline, set = entry_.set](const IValue& value) {
    set(value);
    pipeline->load(strategy_state_in(value));
  };
  entry_.check = [pipeline, &inner = optimizer.optimizer()](const IValue& value,
                                                            const std::string& name) {
    check_optimizer(inner, kind_of(inner), value, name, pipeline);
    pipeline->check_loadable(strategy_state_in(value));
  };
}

std::vector<at::Tensor> train::parameters_of(const optim::Optimizer& optimizer) {
  std::vector<at::Tensor> all;
  for (const auto& group : optimizer.param_groups())
    all.insert(all.end(), group.params().begin(), group.params().end());
  return all;
}

std::string train::class_name_of(optim::Optimizer& optimizer) {
  const std::optional<Kind> kind = known_kind_of(optimizer);
  return kind ? kind->name : c10::demangle(typeid(optimizer).name());
}

train::InnerOptimizer train::inner_of(const std::shared_ptr<optim::Optimizer>& optimizer) {
  const std::optional<Kind> kind = known_kind_of(*optimizer);
  const auto groups = [optimizer, kind] {
    std::vector<GroupSettings> all;
    for (auto& group : optimizer->param_groups()) {
      Fields fields;
      if (kind) kind->options(group.options(), fields);
      GroupSettings& settings = all.emplace_back();
      for (const auto& item : fields.dict) {
        if (item.value().isScalar())
          settings[item.key().toStringRef()] = item.value().toScalar().toDouble();
      }
    }
    return all;
  };
  const auto state = [optimizer] {
    std::vector<std::map<std::string, at::Tensor>> all(parameters_of(*optimizer).size());
    const IValue dict = state_dict_of(*optimizer, kind_of(*optimizer));
    for (const auto& own : dict.toGenericDict().at("state").toGenericDict()) {
      for (const auto& item : own.value().toGenericDict()) {
        if (item.value().isTensor())
          all[own.key().toInt()][item.key().toStringRef()] = item.value().toTensor();
      }
    }
    return all;
  };
  return {groups, [optimizer] { optimizer->step(); }, state};
}

std::uint64_t train::state_bytes_to_come(optim::Optimizer& optimizer) {
  if (!optimizer.state().empty()) return 0;
  std::uint64_t bytes = 0;
  for (const at::Tensor& parameter : parameters_of(optimizer))
    bytes += parameter.requires_grad() ? parameter.nbytes() : 0;
  return bytes * kind_of(optimizer).copies;
}

}  // namespace convoy
