if(NOT MILLRACE_NVCC)
  return()
endif()

_millrace_gpu_codes(codes)
foreach(name baselines flipper)
  add_custom_command(
    OUTPUT ${name}.o
    COMMAND ${MILLRACE_NVCC_COMMAND} -c -O2 -std=c++17 -Xcompiler=-fPIC ${codes}
            ${MILLRACE_NVCC_FLAGS} -o ${name}.o "${CMAKE_CURRENT_SOURCE_DIR}/${name}.cu"
    DEPENDS ${name}.cu ${name}.h cuda_check.h
    VERBATIM)
endforeach()

add_executable(millrace-bench main.c figures.c rig.c message.c latency.c throughput.c sockets.c
               datagrams.c detector.c idleness.c processes.c load.c offer.c carrier.c sizes.c
               scaling.c resources.c flood.c crowd.c peers.c packets.c packets_flows.c
               baselines.o flipper.o)
millrace_add_stage(millrace-bench flip flip.c)
millrace_add_stage(millrace-bench flip_sliced flip_sliced.c)
target_link_libraries(millrace-bench PRIVATE millrace PkgConfig::zmq PkgConfig::jansson PkgConfig::pcap
                                             CUDA::cudart_static stdc++ m Threads::Threads)

add_library(steady MODULE steady.c rig.c message.c)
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

pkg_check_modules(hyperscan QUIET IMPORTED_TARGET libhs)
if(hyperscan_FOUND)
  target_sources(millrace-bench PRIVATE match_logs.c match_peer.c)
  target_compile_definitions(millrace-bench PRIVATE HAS_HYPERSCAN)
  target_link_libraries(millrace-bench PRIVATE PkgConfig::hyperscan)
else()
  message(STATUS "millrace-bench does not measure match, whose peer is Hyperscan (x86 only)")
endif()
