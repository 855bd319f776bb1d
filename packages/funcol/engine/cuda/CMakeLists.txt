include_directories(. ..)

if(FUNCOL_SANITIZE)
  add_executable(kernel_test tests/kernel_test.cpp job.cpp)
  # The kernel moves memory in words of any width, whatever the tensor's type.
  target_compile_options(kernel_test PRIVATE -fno-strict-aliasing)
  target_link_libraries(kernel_test PRIVATE Threads::Threads)
endif()

if(NOT FUNCOL_PYTHON OR NOT FUNCOL_CUDA)
  return()
endif()

# Machine code for both, and PTX of the second for newer chips.
set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
include(CheckLanguage)
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE chips ERROR_QUIET)
endif()
if(NOT chips MATCHES "sm_90")
  if(FUNCOL_STRICT)
    message(FATAL_ERROR "FUNCOL_STRICT needs a working nvcc of CUDA 11.8 or newer.")
  endif()
  message(STATUS "No working nvcc of CUDA 11.8 or newer: building without the CUDA kernel.")
  return()
endif()
enable_language(CUDA)

add_module(_cuda binding.cpp job.cpp runtime.cu)
# The runtime is linked in, and hidden from PyTorch's own copy. The two share the driver's context.
set_target_properties(_cuda PROPERTIES
  CUDA_STANDARD 17
  CUDA_RUNTIME_LIBRARY Static
  CUDA_VISIBILITY_PRESET hidden
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)

set(flags --fmad=false --threads=2 -Xcompiler=-Wall,-Wextra)
if(FUNCOL_STRICT)
  list(APPEND flags --Werror=all-warnings -Xcompiler=-Werror)
  list(APPEND flags -Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
endif()
target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
