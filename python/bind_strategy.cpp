#include "bind.h"
#include "train/optim/buffer_replay.h"
#include "train/optim/settings/fields.h"
#include "train/optim/settings/paddle_names.h"
#include "train/optim/sync_batch_norm.h"
#include "train/optim/update_pipeline.h"

namespace convoy::train {
namespace {

/// Each with its name, whether its gradient is sparse, its group, and whether torch reduces it.
using ParameterRows = std::vector<std::tuple<std::string, at::Tensor, bool, std::size_t, bool>>;
using NumbersByStage = std::map<std::string, std::map<std::string, double>>;
using TensorsByStage = std::map<std::string, std::map<std::string, at::Tensor>>;

std::vector<UpdatePipeline::Parameter> parameters_from(const ParameterRows& rows) {
  std::vector<UpdatePipeline::Parameter> parameters;
  parameters.reserve(rows.size());
  for (const auto& [name, tensor, is_sparse, group, is_reduced] : rows)
    parameters.push_back({{name, tensor, is_sparse}, group, is_reduced});
  return parameters;
}

UpdatePipeline::State state_from(const NumbersByStage& numbers, const TensorsByStage& own) {
  UpdatePipeline::State state;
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

void bind_pipeline(py::module_& module) {
  py::class_<InnerOptimizer>(module, "InnerOptimizer")
      .def(py::init<decltype(InnerOptimizer::groups), decltype(InnerOptimizer::step),
                    decltype(InnerOptimizer::state), decltype(InnerOptimizer::step_unless)>());
  py::class_<UpdatePipeline, Owner<UpdatePipeline>>(module, "UpdatePipeline")
      .def(py::init(
          [](const std::string& json, const InnerOptimizer& inner, const ParameterRows& rows,
             const std::string& optimizer, const std::string& wrapper,
             const decltype(TrainingSetup::submodules)& submodules, const GroupPtr& group) {
            const py::gil_scoped_release release;
            return new UpdatePipeline(
                parse_strategy(json), inner, parameters_from(rows),
                {.optimizer = optimizer, .wrapper = wrapper, .submodules = submodules}, group);
          }))
      .def(
          "set_parameters",
          [](UpdatePipeline& self, const ParameterRows& rows) {
            self.set_parameters(parameters_from(rows));
          },
          NoGil())
      .def("follow_tables", &UpdatePipeline::follow_tables)
      .def("note_foreign_clipping", &UpdatePipeline::note_foreign_clipping)
      .def_static("may_have_tables", &UpdatePipeline::may_have_tables)
      .def("push_tables", &UpdatePipeline::push_tables, NoGil())
      .def("update_tables", &UpdatePipeline::update_tables, NoGil())
      .def("note_left_out", &UpdatePipeline::note_left_out)
      .def("note_grad_scaler", &UpdatePipeline::note_grad_scaler)
      .def("before_backward", &UpdatePipeline::before_backward, NoGil())
      .def("after_backward", &UpdatePipeline::after_backward)
      .def("prepare", &UpdatePipeline::prepare, py::arg("may_guess") = false, NoGil())
      .def("scaled", &UpdatePipeline::scaled)
      .def("clip", &UpdatePipeline::clip, NoGil())
      .def("update", &UpdatePipeline::update, NoGil())
      .def("forget_batch", &UpdatePipeline::forget_batch)
      .def("flush", &UpdatePipeline::flush, NoGil())
      .def("finish_inspection", &UpdatePipeline::finish_inspection, NoGil())
      .def("accept_gradients", &UpdatePipeline::accept_gradients)
      .def("state",
           [](UpdatePipeline& self) {
             const UpdatePipeline::State state = self.state();
             std::pair<NumbersByStage, std::optional<TensorsByStage>> parts;
             if (is_partly_own(state)) parts.second.emplace();
             for (const auto& [name, stage] : state) {
               parts.first[name] = stage.numbers;
               if (!stage.own.empty()) (*parts.second)[name] = stage.own;
             }
             return parts;
           })
      .def("check_loadable",
           [](const UpdatePipeline& self, const NumbersByStage& numbers) {
             self.check_loadable(state_from(numbers, {}));
           })
      .def("load", [](UpdatePipeline& self, const NumbersByStage& numbers,
                      const TensorsByStage& own) { self.load(state_from(numbers, own)); })
      .def("own_rows",
           [](const UpdatePipeline& self, std::size_t parameter) {
             const std::optional<Rows> rows = self.own_rows(parameter);
             return rows ? std::optional(std::pair(rows->first, rows->count)) : std::nullopt;
           })
      .def_property_readonly("group", &UpdatePipeline::group)
      .def_property_readonly("has_stages", &UpdatePipeline::has_stages)
      .def_property_readonly("loss_scale", &UpdatePipeline::loss_scale)
      .def_property_readonly("checkpoints", &UpdatePipeline::checkpoints)
      .def_property_readonly("autocast", [](const UpdatePipeline& self) {
        return self.strategy().amp ? std::optional(std::pair(self.device(), self.autocast_type()))
                                   : std::nullopt;
      });
  module.def("scaler_for_steps", scaler_for_steps);
}

}  // namespace

void bind_strategy(py::module_& module) {
  bind_settings(module);
  bind_pipeline(module);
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
