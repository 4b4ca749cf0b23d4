add_executable(millrace-soak main.c board.c chaos.c content.c peers.c report.c stream.c
               supervisor.c)
millrace_add_stage(millrace-soak mask mask.c)
target_link_libraries(millrace-soak PRIVATE millrace PkgConfig::zmq Threads::Threads)

set(program $<TARGET_FILE:millrace-soak>)
add_test(NAME soak.cpu COMMAND ${program} --backend=cpu --seconds=2)
add_test(NAME soak.cuda COMMAND sh -c "${on_cuda}" ${program} --seconds=2)
set_tests_properties(soak.cpu soak.cuda PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77)
