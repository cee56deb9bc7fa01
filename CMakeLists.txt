cmake_minimum_required(VERSION 3.25.2)
project(blocksieve VERSION 0.1.0 LANGUAGES CXX)

option(BLOCKSIEVE_CUDA "Build the GPU kernels if there is a CUDA compiler" ON)
option(BLOCKSIEVE_STRICT "Treat warnings as errors" OFF)
set(BLOCKSIEVE_EXPORT_FATBINS "" CACHE PATH "A folder in which a build with nvcc also leaves its kernels")
set(BLOCKSIEVE_FATBINS "" CACHE PATH "Such a folder, of the same sources, to embed with no nvcc")
set(BLOCKSIEVE_CUDA_INCLUDE "" CACHE PATH "With BLOCKSIEVE_FATBINS: the folder of cuda.h, in the toolkit that made them")
set(BLOCKSIEVE_CUDA_ARCHS "" CACHE STRING "Compute capabilities to build for, such as 8.6;9.0, or all")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${BLOCKSIEVE_STRICT})

if(MSVC)
  # Without the conforming preprocessor, a macro passes on its __VA_ARGS__ as one argument. /Zc:__cplusplus must stay
  # off: with it CUDA 13 aligns a tensor map to 128 bytes, which MSVC refuses for a kernel's parameter.
  add_compile_options(/Zc:preprocessor /utf-8 /bigobj)
  # The C++ runtime is linked in, so that no redistributable is needed. The C runtime is Windows' own, so that the
  # library sees the environment variables that its caller sets.
  set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)
  add_link_options(/NODEFAULTLIB:libucrt.lib /DEFAULTLIB:ucrt.lib)
endif()
if(WIN32)
  add_compile_definitions(NOMINMAX _CRT_SECURE_NO_WARNINGS)
  # Microsoft's names, whatever the compiler.
  set(CMAKE_SHARED_LIBRARY_PREFIX "")
  set(CMAKE_IMPORT_LIBRARY_PREFIX "")
  set(CMAKE_IMPORT_LIBRARY_SUFFIX .lib)
endif()

set(with_cuda OFF)
if(BLOCKSIEVE_FATBINS)
  set(with_cuda ON)
elseif(BLOCKSIEVE_CUDA)
  include(cmake/find_nvcc.cmake)
endif()
if(with_cuda AND NOT BLOCKSIEVE_FATBINS)
  # Only to find nvcc's host compiler, flags and headers.
  enable_language(CUDA)
endif()

include(cmake/joint_sources.cmake)
add_library(blocksieve SHARED)
blocksieve_joint_sources(core
  src/core/mask.cpp
  src/core/problem.cpp
  src/core/visibility.cpp
  src/core/tensor.cpp
  src/video/stages/gathering.cpp
  src/select/counting.cpp
  src/select/selection.cpp
  src/video/arrays.cpp
  src/video/backward.cpp
  src/video/engine.cpp
  src/video/groups.cpp
  src/video/video.cpp
  src/api/attention.cpp
  src/api/boundary.cpp
  src/api/devices.cpp
  src/api/machine.cpp
  src/api/masks.cpp
  src/api/video.cpp)
target_include_directories(blocksieve
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE src)
target_compile_definitions(blocksieve PRIVATE
  BLOCKSIEVE_BUILDING BLOCKSIEVE_VERSION="${PROJECT_VERSION}" BLOCKSIEVE_WITH_CUDA=$<BOOL:${with_cuda}>)
target_compile_options(blocksieve PRIVATE "$<$<COMPILE_LANG_AND_ID:CXX,GNU,Clang,AppleClang>:-Wall;-Wextra;-Wshadow>")
if(LINUX)
  # The process may hold another C++ library: only the C ABI is exported.
  target_link_options(blocksieve PRIVATE
    LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map LINKER:--no-undefined)
endif()

add_subdirectory(src/cpu)
# Even a build with no kernels finds the driver, for `doctor`. The macros of <windows.h> must not reach other files.
target_sources(blocksieve PRIVATE src/cuda/runtime/driver.cpp)
target_link_libraries(blocksieve PRIVATE ${CMAKE_DL_LIBS})
if(with_cuda)
  add_subdirectory(src/cuda)
else()
  target_sources(blocksieve PRIVATE src/api/without_cuda.cpp)
endif()

install(TARGETS blocksieve EXPORT blocksieve LIBRARY DESTINATION lib RUNTIME DESTINATION lib ARCHIVE DESTINATION lib)
install(FILES include/blocksieve.h DESTINATION include)
install(EXPORT blocksieve NAMESPACE blocksieve:: FILE blocksieve-config.cmake DESTINATION lib/cmake/blocksieve)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(blocksieve-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/blocksieve-config-version.cmake DESTINATION lib/cmake/blocksieve)
