add_executable(millrace-bench main.c
               common/bench.c common/figures.c common/flood.c common/message.c common/rig.c
               latency/latency.c latency/processes.c
               load/batches.c load/chain.c load/load.c load/offer.c load/pipeline.c load/traffic.c
               network/crowding.c network/datagrams.c network/detector.c network/routes.c
               network/sockets.c
               resources/idleness.c resources/resources.c
               stages/crowd.c stages/packets.c stages/packets_flows.c stages/packets_registered.c
               stages/peers.c
               throughput/scaling.c throughput/sizes.c throughput/throughput.c)
millrace_add_stage(millrace-bench flip common/flip.c)
millrace_add_stage(millrace-bench flip_sliced common/flip_sliced.c)
target_include_directories(millrace-bench PRIVATE .)
target_link_libraries(millrace-bench PRIVATE millrace PkgConfig::zmq PkgConfig::jansson PkgConfig::pcap
                                             m Threads::Threads)

if(MILLRACE_NVCC)
  _millrace_gpu_codes(codes)
  foreach(name baselines flipper)
    add_custom_command(
      OUTPUT ${name}.o
      COMMAND ${MILLRACE_NVCC_COMMAND} -c -O2 -std=c++17 -Xcompiler=-fPIC ${codes}
              ${MILLRACE_NVCC_FLAGS} -o ${name}.o "${CMAKE_CURRENT_SOURCE_DIR}/baselines/${name}.cu"
      DEPENDS baselines/${name}.cu baselines/${name}.h baselines/cuda_check.h
      VERBATIM)
    target_sources(millrace-bench PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/${name}.o")
  endforeach()
  target_link_libraries(millrace-bench PRIVATE CUDA::cudart_static stdc++)
else()
  target_sources(millrace-bench PRIVATE baselines/absent.c)
endif()

add_library(steady MODULE neighbour/steady.c common/bench.c common/message.c common/rig.c)
millrace_add_stage(steady flip common/flip.c)
add_library(scoring MODULE models/scoring.c common/bench.c)
foreach(module steady scoring)
  target_include_directories(${module} PRIVATE .)
  target_link_libraries(${module} PRIVATE millrace m Threads::Threads)
  set_target_properties(${module} PROPERTIES PREFIX ""
                        LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
endforeach()

pkg_check_modules(peers QUIET IMPORTED_TARGET fftw3f volk)
if(peers_FOUND)
  target_sources(millrace-bench PRIVATE stages/signal.c stages/signal_peers.c)
  set_property(SOURCE stages/signal_peers.c PROPERTY COMPILE_OPTIONS -ffp-contract=fast)
  target_compile_definitions(millrace-bench PRIVATE HAS_SIGNAL_PEERS)
  target_link_libraries(millrace-bench PRIVATE PkgConfig::peers)
else()
  message(STATUS "millrace-bench lacks its signal group, which needs FFTW and VOLK")
endif()

pkg_check_modules(lz4 QUIET IMPORTED_TARGET liblz4)
if(lz4_FOUND AND "cbor" IN_LIST library_dependencies)
  target_sources(millrace-bench PRIVATE stages/frames.c stages/frames_peer.c)
  target_compile_definitions(millrace-bench PRIVATE HAS_LZ4)
  target_link_libraries(millrace-bench PRIVATE PkgConfig::lz4)
else()
  message(STATUS "millrace-bench lacks its frames group, which needs liblz4 and libcbor")
endif()

pkg_check_modules(hyperscan QUIET IMPORTED_TARGET libhs)
if(hyperscan_FOUND)
  target_sources(millrace-bench PRIVATE stages/match_logs.c stages/match_peer.c)
  target_compile_definitions(millrace-bench PRIVATE HAS_HYPERSCAN)
  target_link_libraries(millrace-bench PRIVATE PkgConfig::hyperscan)
else()
  message(STATUS "millrace-bench does not measure match, whose peer is Hyperscan (x86 only)")
endif()
