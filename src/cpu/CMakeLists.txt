blocksieve_joint_sources(cpu
  backend.cpp
  backward.cpp
  forward.cpp
  isa.cpp
  masks.cpp
  moments.cpp
  order.cpp
  regroup.cpp
  schedule.cpp
  scratch.cpp
  select.cpp
  thread_pool.cpp
  unused.cpp
  vote.cpp)
# No file here takes an instruction-set flag: kernel/prelude.hpp says why.
target_sources(blocksieve PRIVATE kernel/avx2.cpp kernel/avx512.cpp kernel/avx512_wide.cpp kernel/portable.cpp)

find_package(Threads REQUIRED)
target_link_libraries(blocksieve PRIVATE Threads::Threads)
if(LINUX)
  # The pool's threads outlive a dlclose, so their code must too.
  target_link_options(blocksieve PRIVATE LINKER:-z,nodelete)
endif()
