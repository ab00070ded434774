# tvm-prep export BUNDLE -o exported
# cmake -S . -B build -DMODEL_DIR=$PWD/exported && cmake --build build && build/infer
cmake_minimum_required(VERSION 3.16)
project(infer CXX)

set(MODEL_DIR "" CACHE PATH "The folder that tvm-prep export wrote, with the default name")
if(NOT EXISTS "${MODEL_DIR}/model.h")
  message(FATAL_ERROR "Set -DMODEL_DIR to a folder that holds model.h and libmodel.so.")
endif()

add_library(model SHARED IMPORTED)
set_target_properties(model PROPERTIES
  IMPORTED_LOCATION "${MODEL_DIR}/libmodel.so"
  INTERFACE_INCLUDE_DIRECTORIES "${MODEL_DIR}")

add_executable(infer infer.cpp)
target_compile_features(infer PRIVATE cxx_std_17)
target_link_libraries(infer PRIVATE model)
