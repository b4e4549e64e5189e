#include <sys/prctl.h>

#include "base/local_socket.h"
#include "bind.h"
#include "protocol/channel.h"
#include "protocol/process_spec.h"
#include "train/data/loader_signals.h"
#include "train/optim/update_pipeline.h"
#include "train/session/step_loop.h"
#include "train/state/random.h"

namespace convoy::train {
namespace {

/// Returns nothing if the launcher has gone. Texts are bytes, since they need not be UTF-8.
std::optional<py::tuple> wait_for_start() {
  const auto received = protocol::receive(protocol::report(protocol::SpareReady{}));
  if (!received || received->descriptors.size() != 3) return std::nullopt;
  ::dup2(received->descriptors[1].get(), STDOUT_FILENO);
  ::dup2(received->descriptors[2].get(), STDERR_FILENO);
  const auto spec = protocol::ProcessSpec::read(received->descriptors[0]);
  py::list command;
  py::dict environment;
  for (const std::string& word : spec.command) command.append(py::bytes(word));
  for (const auto& [name, value] : spec.environment)
    environment[py::bytes(name)] = py::bytes(value);
  return py::make_tuple(command, environment, spec.cpus);
}

void bind_fork_server(py::module_& module) {
  // Calls `fork` whenever the launcher asks, until it returns true, which it does in the child.
  module.def("serve_forks", [](const std::function<bool()>& fork) {
    const Fd launcher = protocol::report(protocol::ForkServerReady{});
    while (protocol::receive(launcher)) {
      if (fork()) return true;
    }
    return false;
  });
  module.def("wait_for_start", wait_for_start);
  module.def("die_with_parent", [] { ::prctl(PR_SET_PDEATHSIG, SIGKILL); });
}

void bind_plan(py::module_& module) {
  py::class_<DataPlan>(module, "DataPlan")
      .def(py::init([](std::int64_t samples, std::int64_t batch, std::int64_t shards,
                       std::int64_t seed,
                       bool shuffle) { return DataPlan({samples, batch, shards, seed, shuffle}); }))
      .def_property_readonly("steps_per_epoch", &DataPlan::steps_per_epoch)
      .def("indices", &DataPlan::indices)
      .def("sample_seed", &DataPlan::sample_seed);
  module.def("seed_torch", [](std::uint64_t seed) { seed_torch(seed, at::kCPU); });
}

}  // namespace

void bind_steps(py::module_& module) {
  bind_plan(module);
  py::class_<StepLoop, std::shared_ptr<StepLoop>>(module, "StepLoop")
      .def("next", &StepLoop::next, NoGil())
      .def("set_parameters", &StepLoop::set_parameters)
      .def("next_shard", &StepLoop::next_shard, NoGil())
      .def("begin_shard", &StepLoop::begin_shard, NoGil())
      .def("weigh", &StepLoop::weigh)
      .def("reduce", &StepLoop::reduce, NoGil())
      .def("finish_commit", &StepLoop::finish_commit)
      .def("close", &StepLoop::close, NoGil())
      .def_property_readonly("index", &StepLoop::index)
      .def_property_readonly("first_index", &StepLoop::first_index)
      .def_property_readonly("loss", &StepLoop::loss)
      .def_property_readonly("own_shards", [](const StepLoop& self) {
        return std::pair(self.own_shards().begin, self.own_shards().end);
      });

  module.def("ignore_signals_from_others", ignore_signals_from_others);
  bind_fork_server(module);
}

}  // namespace convoy::train
