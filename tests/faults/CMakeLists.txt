if(MILLRACE_SANITIZE STREQUAL thread)
  return() # it is too slow for thousands of runs
endif()

# Makes the object library `name`. What links it has the calls that `ARGN` wraps sent there.
function(add_wraps name)
  add_library(${name} OBJECT ${ARGN})
  target_include_directories(${name} PUBLIC "${PROJECT_SOURCE_DIR}")
  target_link_libraries(${name} PUBLIC millrace_static PkgConfig::cmocka Threads::Threads)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  foreach(source IN LISTS ARGN)
    file(STRINGS ${source} wraps REGEX "^WRAP")
    list(TRANSFORM wraps REPLACE "^WRAP[A-Z_]*\\(([A-Za-z0-9_]+),.*" "LINKER:--wrap=\\1")
    target_link_options(${name} INTERFACE ${wraps})
  endforeach()
endfunction()

add_wraps(fault_wraps wraps_libc.c wraps_libraries.c wraps_nats.c)
# The linker refuses a hidden wrapper for a call that another library makes, as libpng does of zlib.
set_target_properties(fault_wraps PROPERTIES C_VISIBILITY_PRESET default)
target_sources(fault_wraps PRIVATE leaks.c scratch.c strike.c)
target_link_libraries(fault_wraps PUBLIC PkgConfig::pcap PkgConfig::zlib PkgConfig::zmq)

add_executable(millrace-faults scenario.c scenarios_embedded.c scenarios_files.c
               scenarios_jetstream.c scenarios_sockets.c test_faults.c)
target_link_libraries(millrace-faults PRIVATE fault_wraps)
set_target_properties(millrace-faults PROPERTIES ENABLE_EXPORTS ON RUNTIME_OUTPUT_DIRECTORY .)
target_sources(millrace-faults PRIVATE scenarios_logs.c)
add_test(NAME faults COMMAND millrace-faults)

add_wraps(command_wraps wraps_command.c test_command.c)
target_link_libraries(command_wraps PUBLIC millrace_cli)
add_executable(millrace-command-faults child.c)
target_link_libraries(millrace-command-faults PRIVATE command_wraps fault_wraps millrace_cli util)
set_target_properties(millrace-command-faults PROPERTIES RUNTIME_OUTPUT_DIRECTORY .)
add_test(NAME command_faults COMMAND millrace-command-faults)
set_tests_properties(faults command_faults PROPERTIES COST 50 TIMEOUT 1200)

add_test(NAME faults_cover_imports
         COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/check-imports" $<TARGET_FILE:millrace_static>
                 $<TARGET_OBJECTS:millrace_cli>
         COMMAND_EXPAND_LISTS)

if(MILLRACE_NVCC)
  add_library(mock_driver OBJECT compiler.c driver.c machine.c memory.c)
  target_compile_definitions(mock_driver INTERFACE HAS_MOCK)
  target_include_directories(mock_driver SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(mock_driver PRIVATE fault_wraps)
  target_sources(millrace-faults PRIVATE test_choice.c test_manners.c test_versions.c)
  target_link_libraries(millrace-faults PRIVATE mock_driver)

  # It patches the table of the driver's calls, so it has a process of its own.
  add_executable(millrace-device-fault test_device_fault.c)
  target_link_libraries(millrace-device-fault PRIVATE fault_wraps mock_driver)
  set_target_properties(millrace-device-fault PROPERTIES ENABLE_EXPORTS ON
                        RUNTIME_OUTPUT_DIRECTORY .)
  add_test(NAME device_fault COMMAND millrace-device-fault)
  set_tests_properties(device_fault PROPERTIES TIMEOUT 600)
endif()
