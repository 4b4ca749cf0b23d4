pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)

add_library(test_support STATIC support.c)
target_include_directories(test_support PUBLIC "${PROJECT_SOURCE_DIR}")
target_link_libraries(test_support PUBLIC millrace_static PkgConfig::cmocka PkgConfig::zmq
                      Threads::Threads)
foreach(stage census endless fickle has_bit keyed laggard ordinal scramble sliced total)
  millrace_add_stage(test_support ${stage} stages/${stage}.c)
endforeach()

millrace_add_stage_module(scramble_module stages/scramble.c)
set_target_properties(scramble_module PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

# Every program runs on both back ends. Without a GPU the cuda runs skip, unless the caller has
# asked for cuda in MILLRACE_TEST_BACKEND.
set(on_cuda [=[[ "$MILLRACE_TEST_BACKEND" = cuda ] || export MILLRACE_TEST_MAY_SKIP=1
MILLRACE_TEST_BACKEND=cuda exec "$0"]=])
file(GLOB programs CONFIGURE_DEPENDS test_*.c)
foreach(source IN LISTS programs)
  get_filename_component(program "${source}" NAME_WE)
  add_executable(${program} "${source}")
  target_link_libraries(${program} PRIVATE test_support)
  add_test(NAME ${program}.cpu COMMAND env MILLRACE_TEST_BACKEND=cpu $<TARGET_FILE:${program}>)
  add_test(NAME ${program}.cuda COMMAND sh -c "${on_cuda}" $<TARGET_FILE:${program}>)
  set_tests_properties(${program}.cpu ${program}.cuda PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77)
endforeach()

add_subdirectory(command)
add_subdirectory(fuzz)
