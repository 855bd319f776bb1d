cmake_minimum_required(VERSION 3.20)
project(dtensor LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
python_add_library(_interpreter MODULE WITH_SOABI interpreter/interpreter.cpp)
target_compile_features(_interpreter PRIVATE cxx_std_17)
install(TARGETS _interpreter LIBRARY DESTINATION dtensor)

if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  python_add_library(_products MODULE WITH_SOABI products/products.cpp)
  target_compile_features(_products PRIVATE cxx_std_17)
  install(TARGETS _products LIBRARY DESTINATION dtensor)
endif()
