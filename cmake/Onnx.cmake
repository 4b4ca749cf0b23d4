# Adds the compiler of ONNX models to the library, or a stand-in that says what to install.
set(onnx_dir "${PROJECT_SOURCE_DIR}/kernels/stages/model/onnx")
if(NOT protobuf_c IN_LIST library_dependencies)
  target_sources(millrace_static PRIVATE "${onnx_dir}/absent.c")
  return()
endif()

# The parser is made while CMake runs, so that a linter finds its header with nothing built. It is
# copied only if it has changed.
set(parser_dir "${PROJECT_BINARY_DIR}/onnx")
file(MAKE_DIRECTORY "${parser_dir}/new")
execute_process(COMMAND "${MILLRACE_PROTOC_C}" "--c_out=${parser_dir}/new" onnx.proto
                WORKING_DIRECTORY "${onnx_dir}" COMMAND_ERROR_IS_FATAL ANY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${onnx_dir}/onnx.proto")
foreach(name onnx.pb-c.c onnx.pb-c.h)
  file(COPY_FILE "${parser_dir}/new/${name}" "${parser_dir}/${name}" ONLY_IF_DIFFERENT)
endforeach()

file(GLOB sources CONFIGURE_DEPENDS "${onnx_dir}/*.c")
list(FILTER sources EXCLUDE REGEX "/absent\\.c$")
target_sources(millrace_static PRIVATE ${sources} "${parser_dir}/onnx.pb-c.c")
target_include_directories(millrace_static SYSTEM PRIVATE "${parser_dir}")
target_compile_definitions(millrace_static INTERFACE $<BUILD_INTERFACE:MR_HAS_ONNX>)
