if(FUNCOL_SANITIZE)
  add_executable(kernel_test tests/kernel_test.cpp job.cpp)
  target_include_directories(kernel_test PRIVATE . ..)
  # The kernel moves memory in words of any width, whatever the tensor's type.
  target_compile_options(kernel_test PRIVATE -fno-strict-aliasing)
  target_link_libraries(kernel_test PRIVATE Threads::Threads)
endif()

if(NOT FUNCOL_PYTHON OR NOT FUNCOL_CUDA)
  return()
endif()

include(CheckLanguage)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  if(FUNCOL_STRICT)
    message(FATAL_ERROR "FUNCOL_STRICT needs a working nvcc of CUDA 11.8 or newer.")
  endif()
  message(STATUS "No working nvcc: building without the CUDA kernel.")
  return()
endif()

# The kernel is a project of its own, so that no failure of nvcc takes the CPU's engine with it.
set(build ${CMAKE_CURRENT_BINARY_DIR}/module)
set(module ${PROJECT_BINARY_DIR}/_cuda.abi3.so)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(settings "")
foreach(name
    CMAKE_BUILD_TYPE CMAKE_MAKE_PROGRAM CMAKE_LIBRARY_OUTPUT_DIRECTORY CMAKE_CXX_COMPILER
    CMAKE_CXX_FLAGS CMAKE_CUDA_COMPILER CMAKE_CUDA_HOST_COMPILER CMAKE_CUDA_FLAGS
    CMAKE_CUDA_ARCHITECTURES Python_INCLUDE_DIRS FUNCOL_STRICT)
  if(NOT "${${name}}" STREQUAL "")
    string(APPEND settings "set(${name} [==[${${name}}]==] CACHE STRING \"\" FORCE)\n")
  endif()
endforeach()
file(WRITE ${build}-settings.cmake "${settings}")

if(NOT FUNCOL_STRICT)
  set(otherwise || ${CMAKE_COMMAND} -E echo "warning: nvcc failed, so there is no CUDA kernel.")
endif()
add_custom_target(_cuda ALL VERBATIM
  COMMAND ${CMAKE_COMMAND} -E rm -f ${module}
  COMMAND ${CMAKE_COMMAND} -S ${CMAKE_CURRENT_SOURCE_DIR}/module -B ${build}
    -G ${CMAKE_GENERATOR} -C ${build}-settings.cmake
    && ${CMAKE_COMMAND} --build ${build} ${otherwise})
install(PROGRAMS ${module} DESTINATION funcol OPTIONAL)
