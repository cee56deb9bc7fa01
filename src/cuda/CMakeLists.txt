if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "nvcc is version ${CMAKE_CUDA_COMPILER_VERSION}, expected 12 or later. "
                      "For a CPU-only library, set BLOCKSIEVE_CUDA=OFF.")
endif()

target_sources(blocksieve PRIVATE
  common/device.cpp
  common/runtime.cpp
  common/staging.cu
  select/masks.cu
  select/pool.cu
  select/select.cu
  sm90/backend.cpp
  sm90/forward.cu
  sm90/plan.cu
  sm90/tensor_map.cpp)
# The compiler's own headers and runtime: where two toolkits are installed, FindCUDAToolkit may mix them.
target_include_directories(blocksieve SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
# The core calls std::min and its kin on the device.
target_compile_options(blocksieve PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)

if(BLOCKSIEVE_STRICT)
  set_source_files_properties(sm90/forward.cu TARGET_DIRECTORY blocksieve PROPERTIES COMPILE_OPTIONS -Xptxas=-v)
  set_target_properties(blocksieve PROPERTIES
    CUDA_COMPILER_LAUNCHER "${CMAKE_COMMAND};-P;${PROJECT_SOURCE_DIR}/cmake/check_ptxas.cmake;--")
endif()
