cmake_minimum_required(VERSION 3.20)
project(funcol LANGUAGES CXX)

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "The engine needs Linux. funcol installs without it, and uses legacy.")
endif()

option(FUNCOL_PYTHON "Build the Python binding as well as the protocol core" ON)
option(FUNCOL_CUDA "Build the CUDA kernel, if nvcc is found" ON)
option(FUNCOL_STRICT "Refuse the CUDA kernel if it has a warning or spills a register" OFF)
set(FUNCOL_SANITIZE "" CACHE STRING "Build the protocols' tests with these sanitizers")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Fused multiply-adds would make a result's bits depend on the instruction set.
set(flags -Wall -Wextra -Wpedantic -ffp-contract=off -fno-trapping-math)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
if(FUNCOL_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=${FUNCOL_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${FUNCOL_SANITIZE})
endif()

add_library(funcol_core STATIC engine/channel.cpp engine/collectives.cpp engine/reduce.cpp)
target_include_directories(funcol_core PUBLIC engine)

# The kernels are one source, compiled once for each instruction set.
function(add_kernels name)
  add_library(funcol_${name} OBJECT engine/kernels.cpp)
  target_compile_definitions(funcol_${name} PRIVATE FUNCOL_KERNELS=${name}_kernel)
  target_compile_options(funcol_${name} PRIVATE ${ARGN})
  target_sources(funcol_core PRIVATE $<TARGET_OBJECTS:funcol_${name}>)
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" AND NOT FUNCOL_SANITIZE)
  add_kernels(avx2 -mavx2)
  add_kernels(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512)
  target_compile_definitions(funcol_core PRIVATE FUNCOL_X86_KERNELS)
endif()

if(FUNCOL_SANITIZE)
  find_package(Threads REQUIRED)
  add_executable(protocol_test engine/tests/protocol_test.cpp)
  target_link_libraries(protocol_test PRIVATE funcol_core Threads::Threads)
endif()

if(FUNCOL_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  python_add_library(_engine MODULE
    engine/binding.cpp engine/repeat.cpp engine/ledger.cpp engine/summary.cpp)
  target_link_libraries(_engine PRIVATE funcol_core)
  # The stable ABI, spelled out because `USE_SABI` needs CMake 3.26.
  target_compile_definitions(_engine PRIVATE Py_LIMITED_API=0x030B0000)
  set_target_properties(_engine PROPERTIES SUFFIX ".abi3.so")
  install(TARGETS _engine LIBRARY DESTINATION funcol)
endif()

add_subdirectory(engine/cuda)
