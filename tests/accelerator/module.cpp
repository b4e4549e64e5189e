#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "accelerator/simulator.h"

PYBIND11_MODULE(_simulated, module) {
  using namespace simulator;
  register_device();
  module.def("make_backend", make_backend);
  module.def("generator", [] { return device_generator(); });
  module.def("lose_next_collective", lose_next_collective);
  module.def("launch_endless_kernel", [] { enqueue(current_stream(), [] { return false; }); });
  module.def("reset_peak", [] { counters().peak_bytes = counters().bytes.load(); });
  module.def("counters", [] {
    const Counters& all = counters();
    return std::map<std::string, std::int64_t>{
        {"synchronizations", all.synchronizations},
        {"bytes", all.bytes},
        {"peak_bytes", all.peak_bytes},
        {"bytes_to_host", all.bytes_to_host},
        {"bytes_to_host_on_default_stream", all.bytes_to_host_on_default_stream},
        {"collectives", all.collectives}};
  });
}
