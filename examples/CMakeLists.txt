foreach(name embed epoll search)
  add_executable(example_${name} ${name}.c)
  target_link_libraries(example_${name} PRIVATE millrace)
endforeach()
foreach(name publisher subscriber)
  add_executable(demo_${name} demo/${name}.c)
  target_link_libraries(demo_${name} PRIVATE PkgConfig::zmq)
endforeach()
pkg_check_modules(xdp IMPORTED_TARGET libxdp)
if(xdp_FOUND)
  add_executable(example_xdp_filter xdp/filter.c)
  target_link_libraries(example_xdp_filter PRIVATE millrace PkgConfig::xdp)
endif()

add_test(NAME example_embed
         COMMAND bash -o pipefail -c [[ "$0" | diff - <(printf '%s\n' "$@") ]]
                 $<TARGET_FILE:example_embed> "ERROR disk on fire" "WARN too warm"
         WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
add_test(NAME example_epoll COMMAND example_epoll 300000)
add_test(NAME example_search
         COMMAND bash -o pipefail -c [[ "$0" "$1" | grep ' [1-9][0-9]* cancelled$' ]]
                 $<TARGET_FILE:example_search> stages/search.c
         WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
add_test(NAME example_demo
         COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/demo/run" $<TARGET_FILE_DIR:millrace_command>)
set_tests_properties(example_embed example_epoll example_search example_demo PROPERTIES TIMEOUT 600)

if(MILLRACE_NVCC)
  _millrace_gpu_codes(codes)
  add_custom_command(
    OUTPUT client.o
    COMMAND ${MILLRACE_NVCC_COMMAND} -c -O2 -std=c++17 -Xcompiler=-fPIC ${codes}
            ${MILLRACE_NVCC_FLAGS} "-I${MILLRACE_INCLUDE_DIR}" -MD -MF client.d -o client.o
            "${CMAKE_CURRENT_SOURCE_DIR}/client.cu"
    DEPENDS client.cu
    DEPFILE client.d
    VERBATIM)
  add_executable(example_client client.o)
  set_target_properties(example_client PROPERTIES LINKER_LANGUAGE C)
  target_link_libraries(example_client PRIVATE millrace CUDA::cudart_static stdc++)
endif()
