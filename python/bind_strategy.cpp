#include "bind.h"
#include "train/strategy/buffer_replay.h"
#include "train/strategy/settings/fields.h"
#include "train/strategy/settings/paddle_names.h"
#include "train/strategy/stepper.h"
#include "train/strategy/sync_batch_norm.h"

namespace convoy::train {
namespace {

/// Each with its name, whether its gradient is sparse, its group, and whether torch reduces it.
using ParameterRows = std::vector<std::tuple<std::string, at::Tensor, bool, std::size_t, bool>>;
using NumbersByUnit = std::map<std::string, std::map<std::string, double>>;
using TensorsByUnit = std::map<std::string, std::map<std::string, at::Tensor>>;

std::vector<Stepper::Parameter> parameters_from(const ParameterRows& rows) {
  std::vector<Stepper::Parameter> parameters;
  parameters.reserve(rows.size());
  for (const auto& [name, tensor, is_sparse, group, is_reduced] : rows)
    parameters.push_back({{name, tensor, is_sparse}, group, is_reduced});
  return parameters;
}

Stepper::State state_from(const NumbersByUnit& numbers, const TensorsByUnit& own) {
  Stepper::State state;
  for (const auto& [name, values] : numbers) state[name].numbers = values;
  for (const auto& [name, tensors] : own) state[name].own = tensors;
  return state;
}

void bind_settings(py::module_& module) {
  module.def("checked_strategy",
             [](const std::string& json) { return strategy_json(parse_strategy(json)); });
  module.def("read_strategy",
             [](const std::string& path) { return strategy_json(Strategy::from_file(path)); });
  module.def("check_strategy_key", check_strategy_key);
  module.def("older_strategy_names", older_names);
  module.def("unused_strategy_defaults", unused_defaults);
  module.def("refuse_second_strategy", [](const std::string& present, const std::string& added) {
    refuse_second_strategy(parse_strategy(present), parse_strategy(added));
  });
}

void bind_stepper(py::module_& module) {
  py::class_<InnerOptimizer>(module, "InnerOptimizer")
      .def(py::init<decltype(InnerOptimizer::groups), decltype(InnerOptimizer::step),
                    decltype(InnerOptimizer::state)>());
  py::class_<Stepper, Owner<Stepper>>(module, "Stepper")
      .def(py::init(
          [](const std::string& json, const InnerOptimizer& inner, const ParameterRows& rows,
             const std::string& optimizer, const std::string& wrapper,
             const decltype(Surroundings::submodules)& submodules, const GroupPtr& group) {
            const py::gil_scoped_release release;
            return new Stepper(
                parse_strategy(json), inner, parameters_from(rows),
                {.optimizer = optimizer, .wrapper = wrapper, .submodules = submodules}, group);
          }))
      .def(
          "set_parameters",
          [](Stepper& self, const ParameterRows& rows) {
            self.set_parameters(parameters_from(rows));
          },
          NoGil())
      .def("note_left_out", &Stepper::note_left_out)
      .def("note_grad_scaler", &Stepper::note_grad_scaler)
      .def("before_backward", &Stepper::before_backward, NoGil())
      .def("after_backward", &Stepper::after_backward)
      .def("prepare", &Stepper::prepare, NoGil())
      .def("clip", &Stepper::clip, NoGil())
      .def("update", &Stepper::update, NoGil())
      .def("forget_batch", &Stepper::forget_batch)
      .def("flush", &Stepper::flush, NoGil())
      .def("inspect", &Stepper::inspect, NoGil())
      .def("accept_gradients", &Stepper::accept_gradients)
      .def("state",
           [](Stepper& self) {
             const Stepper::State state = self.state();
             std::pair<NumbersByUnit, std::optional<TensorsByUnit>> parts;
             if (is_partly_own(state)) parts.second.emplace();
             for (const auto& [name, unit] : state) {
               parts.first[name] = unit.numbers;
               if (!unit.own.empty()) (*parts.second)[name] = unit.own;
             }
             return parts;
           })
      .def("check_loadable",
           [](const Stepper& self, const NumbersByUnit& numbers) {
             self.check_loadable(state_from(numbers, {}));
           })
      .def("load", [](Stepper& self, const NumbersByUnit& numbers,
                      const TensorsByUnit& own) { self.load(state_from(numbers, own)); })
      .def("own_rows",
           [](const Stepper& self, std::size_t parameter) {
             const std::optional<Rows> rows = self.own_rows(parameter);
             return rows ? std::optional(std::pair(rows->first, rows->count)) : std::nullopt;
           })
      .def_property_readonly("group", &Stepper::group)
      .def_property_readonly("has_units", &Stepper::has_units)
      .def_property_readonly("loss_scale", &Stepper::loss_scale)
      .def_property_readonly("checkpoints", &Stepper::checkpoints)
      .def_property_readonly("autocast", [](const Stepper& self) {
        return self.strategy().amp ? std::optional(std::pair(self.device(), self.autocast_type()))
                                   : std::nullopt;
      });
  module.def("scaler_for_steps", scaler_for_steps);
  module.def("scaled_loss", scaled_loss);
}

}  // namespace

void bind_strategy(py::module_& module) {
  bind_settings(module);
  bind_stepper(module);
  py::class_<BufferReplay>(module, "BufferReplay")
      .def(py::init<TensorList>())
      .def("after_first_run", &BufferReplay::after_first_run)
      .def("begin_run", &BufferReplay::begin_run)
      .def("end_run", &BufferReplay::end_run);
  using Maybe = std::optional<at::Tensor>;
  module.def(
      "sync_batch_norm",
      [](const GroupPtr& group, const at::Tensor& input, const Maybe& mean, const Maybe& variance,
         const Maybe& weight, const Maybe& bias, double momentum, double epsilon) {
        return sync_batch_norm(group, {input, given(weight), given(bias), given(mean),
                                       given(variance), momentum, epsilon});
      },
      NoGil());
}

}  // namespace convoy::train
