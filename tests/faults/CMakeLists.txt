add_executable(millrace-faults strike.c wraps.c test_faults.c)
target_include_directories(millrace-faults PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(millrace-faults PRIVATE millrace_static PkgConfig::cmocka Threads::Threads)
set_target_properties(millrace-faults PROPERTIES ENABLE_EXPORTS ON RUNTIME_OUTPUT_DIRECTORY .)
if(MILLRACE_NVCC)
  target_sources(millrace-faults PRIVATE driver.c machine.c memory.c test_choice.c test_manners.c)
  target_compile_definitions(millrace-faults PRIVATE HAS_STAND_IN)
  target_include_directories(millrace-faults SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS wraps.c)
file(STRINGS wraps.c wraps REGEX "^WRAP")
list(TRANSFORM wraps REPLACE "^WRAP[A-Z_]*\\(([a-z0-9_]+),.*" "LINKER:--wrap=\\1")
target_link_options(millrace-faults PRIVATE ${wraps})

add_test(NAME faults COMMAND millrace-faults)
set_tests_properties(faults PROPERTIES COST 50 TIMEOUT 600)

# It patches the table of the driver's calls, so it has a process of its own.
if(MILLRACE_NVCC)
  add_executable(millrace-device-fault strike.c wraps.c driver.c machine.c memory.c test_device_fault.c)
  target_include_directories(millrace-device-fault PRIVATE "${PROJECT_SOURCE_DIR}")
  target_include_directories(millrace-device-fault SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(millrace-device-fault PRIVATE millrace_static PkgConfig::cmocka
                        Threads::Threads)
  target_link_options(millrace-device-fault PRIVATE ${wraps})
  set_target_properties(millrace-device-fault PROPERTIES ENABLE_EXPORTS ON
                        RUNTIME_OUTPUT_DIRECTORY .)
  add_test(NAME device_fault COMMAND millrace-device-fault)
  set_tests_properties(device_fault PROPERTIES TIMEOUT 600)
endif()
