#pragma once

#include <pybind11/pybind11.h>

namespace convoy {

void bind_file_system(pybind11::module_& module);

}  // namespace convoy
