if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "nvcc is version ${CMAKE_CUDA_COMPILER_VERSION}, expected 12 or later. "
                      "For a CPU-only library, set BLOCKSIEVE_CUDA=OFF.")
endif()

# Machine code also serves later minor versions: 80 runs on 8.6 and 8.9. All others get the first entry's PTX.
set(known_architectures 80 90)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND known_architectures 100 120)
endif()
set(BLOCKSIEVE_CUDA_ARCHS "${known_architectures}" CACHE STRING "Compute capabilities to build for, in rising order")
set(architectures ${BLOCKSIEVE_CUDA_ARCHS})
list(POP_FRONT architectures first_architecture)
list(TRANSFORM architectures APPEND -real)
set_property(TARGET blocksieve PROPERTY CUDA_ARCHITECTURES ${first_architecture} ${architectures})

target_sources(blocksieve PRIVATE
  common/backward.cpp
  common/backward_steps.cu
  common/device.cpp
  common/runtime.cpp
  common/staging.cu
  common/unowned.cu
  select/features.cu
  select/masks.cu
  select/means.cu
  select/order.cu
  select/pool.cu
  select/regroup.cu
  select/select.cu
  sm80/backend.cpp
  sm80/backward.cu
  sm80/forward.cu
  sm90/backend.cpp
  sm90/tensor_map.cpp)

add_library(blocksieve_hopper OBJECT sm90/backward.cu sm90/forward.cu sm90/plan.cu)
set_target_properties(blocksieve_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real POSITION_INDEPENDENT_CODE ON)
target_include_directories(blocksieve_hopper PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_sources(blocksieve PRIVATE $<TARGET_OBJECTS:blocksieve_hopper>)

# The compiler's own headers and runtime: where two toolkits are installed, FindCUDAToolkit may mix them.
target_include_directories(blocksieve SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
foreach(target blocksieve blocksieve_hopper)
  # The core calls std::min and its kin on the device.
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
endforeach()

if(BLOCKSIEVE_STRICT)
  set_source_files_properties(sm80/backward.cu sm80/forward.cu sm90/backward.cu sm90/forward.cu
    TARGET_DIRECTORY blocksieve blocksieve_hopper PROPERTIES COMPILE_OPTIONS -Xptxas=-v)
  set_target_properties(blocksieve blocksieve_hopper PROPERTIES
    CUDA_COMPILER_LAUNCHER "${CMAKE_COMMAND};-P;${PROJECT_SOURCE_DIR}/cmake/check_ptxas.cmake;--")
endif()
