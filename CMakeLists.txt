cmake_minimum_required(VERSION 3.20)
project(starloom LANGUAGES CXX)

option(STARLOOM_WERROR "Treat warnings as errors" OFF)
set(STARLOOM_SANITIZE "" CACHE STRING "Build the engine's tests with these sanitizers")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(warnings -Wall -Wextra $<$<BOOL:${STARLOOM_WERROR}>:-Werror>)
find_package(Threads REQUIRED)

if(CMAKE_SYSTEM_NAME STREQUAL Linux)
  add_compile_options(-fno-plt)  # calls into Python are a fair share of a task's cost
endif()

# Compiles a target's sources as one, which halves the build and lets calls between them be inlined.
# module.cpp stays apart, since it alone defines NumPy's table of functions.
function(compile_as_one target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "module\\.cpp$")
  set_source_files_properties(${sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endfunction()

# Builds the sources that follow as the module `name` of the package in `folder`.
function(add_extension name folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${ARGN})
  nanobind_add_module(${name} FREE_THREADED NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS ${sources})
  target_compile_options(${name} PRIVATE ${warnings})
  install(TARGETS ${name} LIBRARY DESTINATION ${folder})
endfunction()

file(GLOB engine_sources CONFIGURE_DEPENDS native/pool/*.cpp native/engine/*.cpp
     native/sched/*.cpp native/exec/*.cpp native/sim/*.cpp)
add_library(engine STATIC ${engine_sources})
compile_as_one(engine)
target_include_directories(engine PUBLIC native src/starloom/include)
target_compile_options(engine PRIVATE ${warnings})
target_link_libraries(engine PUBLIC Threads::Threads)

if(SKBUILD)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
  find_package(nanobind CONFIG REQUIRED)
  add_extension(_core starloom/_core native/python/*.cpp native/kernels/*.cpp)
  set_target_properties(_core PROPERTIES OUTPUT_NAME native)
  add_extension(_ranks starloom/mpi native/mpi/*.cpp)  # it reaches MPI through mpi4py
  foreach(target _core _ranks)
    compile_as_one(${target})
    target_link_libraries(${target} PRIVATE engine Python::NumPy)
  endforeach()
  add_extension(_native starloom/trace/recording native/analysis/*.cpp)
  add_extension(_fxt starloom/trace/readers native/trace/*.cpp)
  add_extension(_signals starloom native/signals/*.cpp)
else()
  if(STARLOOM_SANITIZE)
    set(sanitize -fsanitize=${STARLOOM_SANITIZE} -fno-sanitize-recover=all)
    target_compile_options(engine PUBLIC ${sanitize})
    target_link_options(engine PUBLIC ${sanitize})
  endif()
  find_package(doctest REQUIRED)
  file(GLOB test_sources CONFIGURE_DEPENDS native/tests/*.cpp)
  add_executable(engine_tests ${test_sources})
  target_compile_options(engine_tests PRIVATE ${warnings})
  target_link_libraries(engine_tests PRIVATE engine doctest::doctest)
endif()
