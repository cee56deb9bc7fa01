# Set CMAKE_PREFIX_PATH to where Blocksieve is installed: a prefix of `cmake --install`, or the Python package's folder.
cmake_minimum_required(VERSION 3.25)
project(blocksieve_example LANGUAGES C)

find_package(blocksieve 0.1 REQUIRED)
add_executable(masked_attention masked_attention.c)
target_link_libraries(masked_attention PRIVATE blocksieve::blocksieve)
