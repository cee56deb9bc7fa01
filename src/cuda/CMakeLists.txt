find_package(CUDAToolkit 12 REQUIRED)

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
target_link_libraries(blocksieve PRIVATE CUDA::cudart_static)
# The core calls std::min and its kin on the device.
target_compile_options(blocksieve PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)

if(BLOCKSIEVE_STRICT)
  set_source_files_properties(sm90/forward.cu TARGET_DIRECTORY blocksieve PROPERTIES COMPILE_OPTIONS -Xptxas=-v)
  set_target_properties(blocksieve PROPERTIES
    CUDA_COMPILER_LAUNCHER "${CMAKE_COMMAND};-P;${PROJECT_SOURCE_DIR}/cmake/check_ptxas.cmake;--")
endif()
