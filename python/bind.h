#pragma once

#include <pybind11/chrono.h>
#include <pybind11/functional.h>
#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

namespace py = pybind11;

namespace convoy::train {

using NoGil = py::call_guard<py::gil_scoped_release>;

/// Deletes an object with the GIL released, since the object's threads may need the GIL to finish.
template <typename T>
struct DeleteWithoutGil {
  void operator()(T* object) const {
    if (PyGILState_Check() == 0) return delete object;
    const py::gil_scoped_release release;
    delete object;
  }
};
template <typename T>
using Owner = std::unique_ptr<T, DeleteWithoutGil<T>>;

/// The same for an object that the core shares.
template <typename T>
std::shared_ptr<T> released_without_gil(const std::shared_ptr<T>& object) {
  using Held = std::shared_ptr<T>;
  return {std::shared_ptr<Held>(new Held(object), DeleteWithoutGil<Held>()), object.get()};
}

void bind_job_core(py::module_& module);
void bind_ps(py::module_& module);
void bind_state(py::module_& module);
void bind_steps(py::module_& module);
void bind_strategy(py::module_& module);

}  // namespace convoy::train
