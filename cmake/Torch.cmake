# Defines Convoy::torch from the torch package in CONVOY_TORCH_DIR, and sets CONVOY_TORCH_VERSION.
# Torch's own CMake files demand a CUDA toolkit whenever the wheel is a CUDA build, so its
# libraries are linked by path.

if(NOT CONVOY_TORCH_DIR)
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
    OUTPUT_VARIABLE CONVOY_TORCH_DIR OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
set(convoy_torch_api "${CONVOY_TORCH_DIR}/include/torch/csrc/api/include")
if(NOT EXISTS "${convoy_torch_api}")
  message(FATAL_ERROR "Convoy found no torch for ${Python_EXECUTABLE}. Run `pip install torch`, or "
                      "set CONVOY_TORCH_DIR to the folder of torch or LibTorch.")
endif()

file(STRINGS "${CONVOY_TORCH_DIR}/include/torch/headeronly/version.h" convoy_torch_lines
     REGEX "define TORCH_VERSION_M(AJ|IN)OR")
string(REGEX MATCHALL "[0-9]+" convoy_torch_numbers "${convoy_torch_lines}")
list(JOIN convoy_torch_numbers "." CONVOY_TORCH_VERSION)
if(CONVOY_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Convoy needs torch 2.11 or later, not ${CONVOY_TORCH_VERSION}.")
endif()

if(NOT TARGET Convoy::torch)
  add_library(Convoy::torch INTERFACE IMPORTED)
  target_compile_features(Convoy::torch INTERFACE cxx_std_20)
  target_compile_definitions(Convoy::torch INTERFACE USE_DISTRIBUTED)
  target_include_directories(Convoy::torch INTERFACE "${CONVOY_TORCH_DIR}/include"
                                                     "${convoy_torch_api}")
  # No symbol of libtorch.so is used, but it is what loads the accelerator's kernels.
  target_link_libraries(Convoy::torch INTERFACE
    -Wl,--push-state,--no-as-needed "${CONVOY_TORCH_DIR}/lib/libtorch.so" -Wl,--pop-state
    "${CONVOY_TORCH_DIR}/lib/libtorch_cpu.so" "${CONVOY_TORCH_DIR}/lib/libc10.so")
endif()
