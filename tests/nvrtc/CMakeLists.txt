if(NOT MILLRACE_NVCC)
  return()
endif()

add_executable(millrace-nvrtc test_nvrtc.c ../faults/scratch.c ../faults/strike.c)
target_include_directories(millrace-nvrtc PRIVATE "${PROJECT_SOURCE_DIR}")
target_include_directories(millrace-nvrtc SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(millrace-nvrtc PRIVATE millrace_static PkgConfig::cmocka Threads::Threads)
set_target_properties(millrace-nvrtc PROPERTIES RUNTIME_OUTPUT_DIRECTORY .)
add_test(NAME nvrtc COMMAND millrace-nvrtc)
get_filename_component(toolkit "${CUDAToolkit_BIN_DIR}" DIRECTORY)
set_tests_properties(nvrtc PROPERTIES TIMEOUT 600 SKIP_RETURN_CODE 77
                     ENVIRONMENT "CUDA_HOME=${toolkit}")
