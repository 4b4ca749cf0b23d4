if(NOT MILLRACE_NVCC)
  return()
endif()

_millrace_gpu_codes(codes)
add_custom_command(
  OUTPUT baselines.o
  COMMAND "${MILLRACE_NVCC}" -c -O2 -std=c++17 -Xcompiler=-fPIC ${codes} ${MILLRACE_NVCC_FLAGS}
          -o baselines.o "${CMAKE_CURRENT_SOURCE_DIR}/baselines.cu"
  DEPENDS baselines.cu baselines.h
  VERBATIM)

add_executable(millrace-bench main.c rig.c latency.c throughput.c sockets.c datagrams.c
               detector.c idleness.c processes.c baselines.o)
millrace_add_stage(millrace-bench flip flip.c)
target_link_libraries(millrace-bench PRIVATE millrace PkgConfig::zmq PkgConfig::jansson
                                             CUDA::cudart_static stdc++ Threads::Threads)

add_library(steady MODULE steady.c rig.c)
millrace_add_stage(steady flip flip.c)
target_link_libraries(steady PRIVATE millrace Threads::Threads)
set_target_properties(steady PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

pkg_check_modules(peers QUIET IMPORTED_TARGET fftw3f volk)
if(peers_FOUND)
  target_sources(millrace-bench PRIVATE signal.c signal_peers.c)
  target_compile_definitions(millrace-bench PRIVATE HAS_SIGNAL_PEERS)
  target_link_libraries(millrace-bench PRIVATE PkgConfig::peers)
else()
  message(STATUS "millrace-bench lacks its signal group, which needs FFTW and VOLK")
endif()
