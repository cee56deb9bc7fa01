# cmake -P check_ptxas.cmake -- COMMAND...
# Runs a CUDA compiler, and fails if ptxas reports slow code: to ptxas itself that is only information.
set(command "")
math(EXPR last "${CMAKE_ARGC} - 1")
foreach(index RANGE 4 ${last})
  list(APPEND command "${CMAKE_ARGV${index}}")
endforeach()

execute_process(COMMAND ${command} OUTPUT_VARIABLE report ERROR_VARIABLE report RESULT_VARIABLE status)
if(NOT status EQUAL 0)
  message(NOTICE "${report}")
  message(FATAL_ERROR "The CUDA compiler failed.")
endif()
if(report MATCHES "[1-9][0-9]* bytes (spill|stack frame)|Potential Performance Loss|are serialized|warpgroup.wait is injected")
  set(finding "${CMAKE_MATCH_0}")
  message(NOTICE "${report}")
  message(FATAL_ERROR "A tuned kernel spills registers or serialises wgmma: ptxas says '${finding}'.")
endif()
