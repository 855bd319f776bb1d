cmake_minimum_required(VERSION 3.20)
project(dtensor LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
python_add_library(_interpreter MODULE WITH_SOABI interpreter/interpreter.cpp)
target_compile_features(_interpreter PRIVATE cxx_std_17)
install(TARGETS _interpreter LIBRARY DESTINATION dtensor)

# The kernels are written with the vector types of GCC and Clang.
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  return()
endif()
python_add_library(_kernels MODULE WITH_SOABI kernels/binding.cpp)
target_compile_features(_kernels PRIVATE cxx_std_17)
target_link_libraries(_kernels PRIVATE ${CMAKE_DL_LIBS})
install(TARGETS _kernels LIBRARY DESTINATION dtensor)

function(add_kernels name)
  add_library(${name} OBJECT kernels/kernels.cpp)
  target_compile_features(${name} PRIVATE cxx_std_17)
  set_target_properties(
    ${name} PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
  target_compile_definitions(${name} PRIVATE KERNELS_RUN=${name})
  target_compile_options(
    ${name} PRIVATE -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math ${ARGN})
  target_sources(_kernels PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 -mfma -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  target_compile_definitions(_kernels PRIVATE KERNELS_X86)
endif()
