# Set CMAKE_PREFIX_PATH to where Blocksieve is installed: a prefix of `cmake --install`, or the Python package's folder.
cmake_minimum_required(VERSION 3.25)
project(blocksieve_examples LANGUAGES C CXX)

find_package(blocksieve 0.1 REQUIRED)

add_executable(masked_attention masked_attention.c)
target_link_libraries(masked_attention PRIVATE blocksieve::blocksieve)

add_executable(select_and_attend select_and_attend.cpp)
target_compile_features(select_and_attend PRIVATE cxx_std_11)
target_link_libraries(select_and_attend PRIVATE blocksieve::blocksieve)
