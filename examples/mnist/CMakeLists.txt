# A project of its own, and a model for yours:
#   cmake -S examples/mnist -B build/mnist \
#     -DCMAKE_PREFIX_PATH="$(python -c 'import convoy; print(convoy.cmake_prefix_path)')"
cmake_minimum_required(VERSION 3.22)
project(Mnist LANGUAGES CXX)

if(NOT TARGET Convoy::convoy)
  find_package(Convoy REQUIRED)
endif()
find_package(ZLIB REQUIRED)

add_library(mnist_idx STATIC idx.cpp)
target_include_directories(mnist_idx PUBLIC .)
target_link_libraries(mnist_idx PUBLIC Convoy::torch PRIVATE ZLIB::ZLIB)

add_executable(mnist mnist.cpp)
target_link_libraries(mnist PRIVATE Convoy::convoy mnist_idx)
