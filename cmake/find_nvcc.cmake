# Sets with_cuda if there is an nvcc. One that does not work is an error: pip hides a build's warnings, so that its user
# would not learn why the library is CPU-only.
if(CMAKE_CUDA_COMPILER)
  set(nvcc "${CMAKE_CUDA_COMPILER}")
elseif(NOT "$ENV{CUDACXX}" STREQUAL "")
  set(nvcc "$ENV{CUDACXX}")
else()
  # In torch's order. NVIDIA's installers use the last, and leave the PATH alone.
  find_program(nvcc nvcc PATHS ENV CUDA_HOME ENV CUDA_PATH ENV PATH /usr/local/cuda
               PATH_SUFFIXES bin NO_DEFAULT_PATH NO_CACHE)
endif()
if(NOT nvcc)
  message(WARNING "No CUDA compiler (nvcc) was found: building a CPU-only library.")
  return()
endif()

execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE nvcc_report)
if(NOT nvcc_report MATCHES "release ([0-9.]+)")
  message(FATAL_ERROR "${nvcc} does not run as a CUDA compiler. For a CPU-only library, set BLOCKSIEVE_CUDA=OFF.")
elseif(CMAKE_MATCH_1 VERSION_LESS 12.4)
  message(FATAL_ERROR "${nvcc} is of CUDA ${CMAKE_MATCH_1}, expected 12.4 or later. "
                      "Name another toolkit in CUDA_HOME or, for a CPU-only library, set BLOCKSIEVE_CUDA=OFF.")
endif()
set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "The CUDA compiler")
set(with_cuda ON)
