#include "bind.h"
#include "train/session/job_core.h"

namespace convoy::train {

void bind_job_core(py::module_& module) {
  using Tensors = StepLoop::Tensors;
  py::class_<JobCore, Owner<JobCore>>(module, "JobCore")
      .def(py::init([](const std::function<std::optional<GroupPtr>()>& group) {
        return new JobCore([group] { return group().value_or(GroupPtr()); });
      }))
      .def("join", &JobCore::join, NoGil())
      .def("leave", &JobCore::leave, NoGil())
      .def_property_readonly("rank", &JobCore::rank)
      .def_property_readonly("world_size", &JobCore::world_size)
      .def_property_readonly("local_rank", &JobCore::local_rank)
      .def_property_readonly("is_server", &JobCore::is_server)
      .def_property_readonly("device", &JobCore::device)
      .def_readwrite("policy", &JobCore::policy)
      .def("all_reduce", &JobCore::all_reduce, NoGil())
      .def("barrier", &JobCore::barrier, NoGil())
      .def("request_save", &JobCore::request_save)
      .def("request_stop", &JobCore::request_stop)
      .def("log", &JobCore::log)
      .def("warn_of_unsaved_steps", &JobCore::warn_of_unsaved_steps)
      .def("check_can_track", &JobCore::check_can_track)
      .def(
          "begin_epochs",
          [](JobCore& self, std::int64_t count, std::optional<double> interval,
             const StateAdapter& adapter, bool restores_when_finished) {
            return released_without_gil(
                self.begin_epochs(count, interval, adapter, restores_when_finished));
          },
          NoGil())
      .def("peek_epochs", &JobCore::peek_epochs, NoGil())
      .def(
          "begin_steps",
          [](JobCore& self, const StepLoop::Options& options, const StateAdapter& adapter,
             const Tensors& parameters, const std::function<Tensors()>& buffers,
             const StepBuffers::Setter& set_buffer, const std::function<void(std::uint64_t)>& seed,
             const std::optional<Sharding>& sharding) {
            return released_without_gil(self.begin_steps(
                options, adapter, {parameters, buffers, seed, sharding, set_buffer}));
          },
          NoGil())
      .def_property_readonly("active_range", [](const JobCore& self) {
        const std::optional<ActiveRange> range = self.active_range();
        return range ? std::optional(std::tuple(range->epochs, range->first_epoch, range->epoch,
                                                range->batches))
                     : std::nullopt;
      });
}

}  // namespace convoy::train
