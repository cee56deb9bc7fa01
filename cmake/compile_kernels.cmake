# Defines blocksieve_module for a build with nvcc, which compiles device code alone.
include(${CMAKE_CURRENT_LIST_DIR}/cuda_architectures.cmake)
execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[0-9]+" known "${known}")
blocksieve_cuda_architectures(architectures "${known}")

# The compiler's own headers: where two toolkits are installed, FindCUDAToolkit may mix them.
target_include_directories(blocksieve SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})

set(nvcc ${CMAKE_CUDA_COMPILER_LAUNCHER} ${CMAKE_CUDA_COMPILER})
if(CMAKE_CUDA_HOST_COMPILER)
  list(APPEND nvcc -ccbin=${CMAKE_CUDA_HOST_COMPILER})
endif()
string(TOUPPER "${CMAKE_BUILD_TYPE}" type)
if(NOT type)  # A generator with several configurations compiles the kernels once for all of them.
  set(type RELEASE)
endif()
separate_arguments(flags NATIVE_COMMAND "${CMAKE_CUDA_FLAGS} ${CMAKE_CUDA_FLAGS_${type}}")
# The core calls std::min and its kin on the device.
list(APPEND nvcc -forward-unknown-to-host-compiler ${flags} --fatbin -std=c++20 --expt-relaxed-constexpr
     -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/src)
if(MSVC)
  list(APPEND nvcc -Xcompiler=/Zc:preprocessor,/utf-8)
endif()
if(BLOCKSIEVE_STRICT)
  list(APPEND nvcc -Werror=all-warnings)
endif()

set(fatbins ${CMAKE_CURRENT_BINARY_DIR})
if(BLOCKSIEVE_EXPORT_FATBINS)
  include(${CMAKE_CURRENT_LIST_DIR}/kernel_sources.cmake)
  set(fatbins ${BLOCKSIEVE_EXPORT_FATBINS})
  file(MAKE_DIRECTORY "${fatbins}")
  file(GLOB earlier "${fatbins}/*.sources")
  file(REMOVE ${earlier} "${fatbins}/${kernels_hash}.sources")
  add_custom_target(blocksieve_fatbins ALL VERBATIM
    COMMAND ${CMAKE_COMMAND} -E touch ${fatbins}/${kernels_hash}.sources)
  add_dependencies(blocksieve_fatbins blocksieve)
endif()

# Its sources are compiled as one file, so their private names must differ.
function(blocksieve_module name)
  cmake_parse_arguments(PARSE_ARGV 1 module TUNED ONLY_FOR "")
  list(TRANSFORM module_UNPARSED_ARGUMENTS REPLACE ".+" "#include \"cuda/\\0\"\n" OUTPUT_VARIABLE lines)
  list(JOIN lines "" lines)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu)
  file(CONFIGURE OUTPUT ${source} CONTENT "${lines}")

  if(module_ONLY_FOR)
    set(architectures ${module_ONLY_FOR}-real)
  endif()
  list(TRANSFORM architectures REPLACE "^([0-9]+)$" "-gencode=arch=compute_\\1,code=[compute_\\1,sm_\\1]")
  list(TRANSFORM architectures REPLACE "^(.+)-real$" "-gencode=arch=compute_\\1,code=sm_\\1")
  if(module_TUNED AND BLOCKSIEVE_STRICT)
    set(nvcc ${CMAKE_COMMAND} -P ${PROJECT_SOURCE_DIR}/cmake/check_ptxas.cmake -- ${nvcc} -Xptxas=-v)
  endif()
  set(fatbin ${fatbins}/${name}.fatbin)
  add_custom_command(OUTPUT ${fatbin} DEPENDS ${source} DEPFILE ${source}.d COMMENT "Compiling the kernels of ${name}"
    COMMAND ${nvcc} ${architectures} -MD -MF ${source}.d -o ${fatbin} ${source} VERBATIM)
  blocksieve_embed(${name} ${fatbin})
endfunction()
