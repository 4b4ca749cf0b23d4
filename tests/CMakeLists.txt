pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)

option(MILLRACE_QUICK_TEST_STAGES "Leave the GPU images of the tests' stages unoptimised" OFF)
if(MILLRACE_QUICK_TEST_STAGES AND MILLRACE_NVCC AND CUDAToolkit_VERSION VERSION_GREATER_EQUAL 13)
  list(APPEND MILLRACE_NVCC_FLAGS -Ofc=max)
endif()

file(GLOB suites CONFIGURE_DEPENDS test_*.c)
add_executable(millrace-tests main.c support.c ${suites})
target_include_directories(millrace-tests PRIVATE "${PROJECT_SOURCE_DIR}"
                           "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(millrace-tests PRIVATE millrace_static PkgConfig::cmocka PkgConfig::zmq
                      Threads::Threads)
file(GLOB stages CONFIGURE_DEPENDS stages/*.c)
foreach(source IN LISTS stages)
  get_filename_component(stage "${source}" NAME_WE)
  millrace_add_stage(millrace-tests ${stage} "${source}")
endforeach()

millrace_add_stage_module(scramble_module stages/scramble.c)
set_target_properties(scramble_module PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

# Every suite runs on both back ends. Without a GPU the cuda runs skip, unless the caller has
# asked for cuda in MILLRACE_TEST_BACKEND.
set(on_cuda [=[[ "$MILLRACE_TEST_BACKEND" = cuda ] || export MILLRACE_TEST_MAY_SKIP=1
MILLRACE_TEST_BACKEND=cuda exec "$0" "$1"]=])
set(program $<TARGET_FILE:millrace-tests>)
foreach(source IN LISTS suites)
  get_filename_component(suite "${source}" NAME_WE)
  string(APPEND rows "SUITE(${suite})\n")
  add_test(NAME ${suite}.cpu COMMAND env MILLRACE_TEST_BACKEND=cpu ${program} ${suite})
  add_test(NAME ${suite}.cuda COMMAND sh -c "${on_cuda}" ${program} ${suite})
  set_tests_properties(${suite}.cpu ${suite}.cuda PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77)
endforeach()
file(CONFIGURE OUTPUT suites.h CONTENT "${rows}")

add_subdirectory(command)
add_subdirectory(faults)
add_subdirectory(fuzz)
add_subdirectory(layout)
add_subdirectory(nvrtc)
add_subdirectory(soak)

if(NOT MILLRACE_SANITIZE)
  add_test(NAME bench COMMAND "${MILLRACE_PYTHON}" -B -m pytest -q -p no:cacheprovider bench
           WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
  set_tests_properties(bench PROPERTIES
                       ENVIRONMENT "MILLRACE_BENCH=${PROJECT_BINARY_DIR}/bin/millrace-bench")
endif()
