# The simulated accelerator, which tests/python/simulated.py registers with torch.
Python_add_library(_simulated MODULE WITH_SOABI collectives.cpp device.cpp kernels.cpp module.cpp
                                                streams.cpp)
convoy_compile_by_folder(_simulated)
target_compile_options(_simulated PRIVATE -O0)
target_compile_definitions(_simulated PRIVATE USE_C10D_GLOO)
target_include_directories(_simulated PRIVATE ..)
target_link_libraries(_simulated PRIVATE Convoy::torch ${CONVOY_TORCH_DIR}/lib/libtorch_python.so)
set_target_properties(_simulated PROPERTIES
  CXX_VISIBILITY_PRESET hidden LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/site)
