# Puts a fatbin into the library, as the array sieve_fatbin_NAME.
function(blocksieve_embed name fatbin)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/${name}_fatbin.cpp)
  if(MSVC)
    # It has no assembler that includes a file, and is many times slower over an array.
    cmake_path(REPLACE_FILENAME CMAKE_CUDA_COMPILER bin2c OUTPUT_VARIABLE bin2c)
    set(write ${bin2c} --type longlong --name sieve_fatbin_${name} ${fatbin} > ${source})
  else()
    set(write ${CMAKE_COMMAND} -P ${CMAKE_CURRENT_FUNCTION_LIST_FILE} ${name} ${fatbin} ${source} ${CMAKE_SYSTEM_NAME})
  endif()
  add_custom_command(OUTPUT ${source} COMMAND ${write} DEPENDS ${fatbin} VERBATIM)
  add_library(blocksieve_${name} OBJECT ${source})
  set_target_properties(blocksieve_${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_sources(blocksieve PRIVATE $<TARGET_OBJECTS:blocksieve_${name}>)
endfunction()

if(CMAKE_SCRIPT_MODE_FILE)
  set(name "${CMAKE_ARGV3}")
  set(fatbin "${CMAKE_ARGV4}")
  set(source "${CMAKE_ARGV5}")
  # A compiler's cache does not see what the assembler reads, so the source changes with it.
  file(SHA256 "${fatbin}" hash)
  if(CMAKE_ARGV6 STREQUAL Windows)
    set(section .rdata,\"dr\")
  else()
    # Where cuobjdump looks for them.
    set(section .nv_fatbin,\"a\")
  endif()
  file(WRITE "${source}" "// ${hash}
asm(R\"code(
.section ${section}
.balign 8
.globl sieve_fatbin_${name}
sieve_fatbin_${name}:
.incbin \"${fatbin}\"
.text
)code\");
")
endif()
