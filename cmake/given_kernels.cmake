# Defines blocksieve_module for a build that is given its kernels.
if(MSVC)
  message(FATAL_ERROR "BLOCKSIEVE_FATBINS needs GCC or Clang: MSVC lays the kernels' arguments out otherwise.")
endif()
if(NOT EXISTS "${BLOCKSIEVE_CUDA_INCLUDE}/cuda.h")
  message(FATAL_ERROR "BLOCKSIEVE_CUDA_INCLUDE is '${BLOCKSIEVE_CUDA_INCLUDE}', expected the folder of cuda.h.")
endif()
include(${CMAKE_CURRENT_LIST_DIR}/kernel_sources.cmake)
if(NOT EXISTS "${BLOCKSIEVE_FATBINS}/${kernels_hash}.sources")
  message(FATAL_ERROR "${BLOCKSIEVE_FATBINS} does not hold the kernels of these sources. "
                      "A build with nvcc and BLOCKSIEVE_EXPORT_FATBINS makes them.")
endif()
target_include_directories(blocksieve SYSTEM PRIVATE "${BLOCKSIEVE_CUDA_INCLUDE}")

function(blocksieve_module name)
  blocksieve_embed(${name} "${BLOCKSIEVE_FATBINS}/${name}.fatbin")
endfunction()
