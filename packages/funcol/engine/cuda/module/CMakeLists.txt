# `funcol._cuda`. The folder above builds this project, and gives it its settings.
cmake_minimum_required(VERSION 3.20)

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Machine code for both, and PTX of the second for newer chips.
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
project(funcol_cuda LANGUAGES CXX CUDA)

add_library(_cuda MODULE ../binding.cpp ../job.cpp ../runtime.cu)
target_include_directories(_cuda PRIVATE .. ../..)
target_include_directories(_cuda SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
target_compile_definitions(_cuda PRIVATE Py_LIMITED_API=0x030B0000)
# The runtime is linked in, and hidden from PyTorch's own copy. The two share the driver's context.
set_target_properties(_cuda PROPERTIES
  PREFIX ""
  SUFFIX ".abi3.so"
  CXX_STANDARD 17
  CXX_VISIBILITY_PRESET hidden
  CUDA_STANDARD 17
  CUDA_VISIBILITY_PRESET hidden
  CUDA_RUNTIME_LIBRARY Static)
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)

set(flags --fmad=false --threads=2 -Xcompiler=-Wall,-Wextra)
if(FUNCOL_STRICT)
  list(APPEND flags --Werror=all-warnings -Xcompiler=-Werror)
  list(APPEND flags -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
endif()
target_compile_options(_cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>" "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wpedantic>")
