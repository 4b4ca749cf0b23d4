# Compiles stages ahead of time, for both back ends. find_package(millrace) includes this file, and
# a project may also include it from share/millrace/cmake/.
option(MILLRACE_CUDA "Build the cuda back end if a toolkit is found" ON)
set(MILLRACE_ARCHITECTURES "75;80;90;100;120" CACHE STRING "GPUs to build for, as nvcc allows")

# These are in the cache so that the functions work in any folder, such as the parent of an
# add_subdirectory(). Each run of CMake sets them afresh.
get_filename_component(_millrace_root "${CMAKE_CURRENT_LIST_DIR}/.." REALPATH)
set(_millrace_headers include)
include("${CMAKE_CURRENT_LIST_DIR}/MillraceHeaders.cmake" OPTIONAL) # an installed copy has it
get_filename_component(_millrace_headers "${_millrace_root}/${_millrace_headers}" ABSOLUTE)
set(MILLRACE_KERNEL_DIR "${_millrace_root}/kernels" CACHE INTERNAL "")
set(MILLRACE_INCLUDE_DIR "${_millrace_headers}" CACHE INTERNAL "")

# Sets MILLRACE_NVCC, to nothing if there is none. A project with no stage never looks for it.
macro(_millrace_find_nvcc)
  set_property(GLOBAL PROPERTY MILLRACE_HAS_SOUGHT_NVCC TRUE)
  set(MILLRACE_NVCC "" CACHE INTERNAL "")
  if(MILLRACE_CUDA)
    find_package(CUDAToolkit 11.4 QUIET)
  endif()
  if(MILLRACE_CUDA AND CUDAToolkit_FOUND AND EXISTS "${CUDAToolkit_NVCC_EXECUTABLE}")
    set(MILLRACE_NVCC "${CUDAToolkit_NVCC_EXECUTABLE}" CACHE INTERNAL "")
    _millrace_pick_architectures()
    _millrace_check_host_compiler()
    message(STATUS "Back ends: cpu, and cuda for ${MILLRACE_CUDA_ARCHITECTURES}")
  else()
    message(STATUS "Back ends: cpu alone, since no CUDA toolkit is in use")
  endif()
endmacro()

function(_millrace_pick_architectures)
  execute_process(COMMAND "${MILLRACE_NVCC}" --list-gpu-code OUTPUT_VARIABLE known)
  set(picked "")
  foreach(architecture IN LISTS MILLRACE_ARCHITECTURES)
    if(known MATCHES "sm_${architecture}\n")
      list(APPEND picked ${architecture})
    endif()
  endforeach()
  if(NOT picked)
    message(FATAL_ERROR "${MILLRACE_NVCC} builds for none of: ${MILLRACE_ARCHITECTURES}")
  endif()
  set(MILLRACE_CUDA_ARCHITECTURES "${picked}" CACHE INTERNAL "")
endfunction()

# nvcc runs a host compiler even for device code, and refuses one that is newer than it knows. It
# takes gcc, unless CMAKE_CUDA_HOST_COMPILER or the variable CUDAHOSTCXX names another.
function(_millrace_check_host_compiler)
  if(NOT CMAKE_CUDA_HOST_COMPILER AND NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
    set(CMAKE_CUDA_HOST_COMPILER "$ENV{CUDAHOSTCXX}" CACHE STRING "The host compiler for nvcc")
  endif()
  set(command "${MILLRACE_NVCC}")
  if(CMAKE_CUDA_HOST_COMPILER)
    list(APPEND command "-ccbin=${CMAKE_CUDA_HOST_COMPILER}")
  endif()
  set(MILLRACE_NVCC_COMMAND "${command}" CACHE INTERNAL "")

  set(probe "${CMAKE_BINARY_DIR}/CMakeFiles/millrace_probe")
  file(WRITE "${probe}.cu" "#include <math.h>\n#include <string.h>\n__global__ void probe() {}\n")
  list(GET MILLRACE_CUDA_ARCHITECTURES 0 oldest)
  execute_process(COMMAND ${command} -ptx -std=c++17 -arch=compute_${oldest} -o "${probe}.ptx"
                          "${probe}.cu"
                  RESULT_VARIABLE status OUTPUT_VARIABLE said ERROR_VARIABLE said)
  if(NOT status EQUAL 0)
    string(SUBSTRING "${said}" 0 2000 said)
    string(REPLACE "\n" "\n  " said "  ${said}") # CMake leaves indented lines as they are
    message(FATAL_ERROR
            "The CUDA ${CUDAToolkit_VERSION} toolkit cannot work with this host's C++ compiler. "
            "Name one that it supports, as in -DCMAKE_CUDA_HOST_COMPILER=g++-12 or "
            "CUDAHOSTCXX=g++-12, or install a newer toolkit, or build for the cpu alone with "
            "-DMILLRACE_CUDA=OFF. ${MILLRACE_NVCC} said:\n${said}")
  endif()
endfunction()

function(_millrace_gpu_codes out)
  list(GET MILLRACE_CUDA_ARCHITECTURES 0 oldest)
  set(codes "-gencode=arch=compute_${oldest},code=compute_${oldest}")
  foreach(architecture IN LISTS MILLRACE_CUDA_ARCHITECTURES)
    list(APPEND codes "-gencode=arch=compute_${architecture},code=sm_${architecture}")
  endforeach()
  set(${out} ${codes} PARENT_SCOPE)
endfunction()

# Makes the object library `objects` from `source`, with its GPU image embedded.
function(_millrace_kernel objects source)
  if(NOT CMAKE_C_COMPILER_LOADED)
    message(FATAL_ERROR "A stage is compiled as C: add C to the LANGUAGES of project()")
  endif()
  get_property(has_sought GLOBAL PROPERTY MILLRACE_HAS_SOUGHT_NVCC)
  if(NOT has_sought)
    _millrace_find_nvcc()
  endif()
  cmake_parse_arguments(PARSE_ARGV 2 given "" "" "DEFINES;INCLUDES")
  set(defines ${given_UNPARSED_ARGUMENTS} ${given_DEFINES})
  set(folders "${MILLRACE_INCLUDE_DIR}")
  foreach(folder IN LISTS given_INCLUDES)
    get_filename_component(folder "${folder}" ABSOLUTE)
    list(APPEND folders "${folder}")
  endforeach()
  string(MAKE_C_IDENTIFIER "${objects}_image" symbol)
  add_library(${objects} OBJECT "${source}")
  set_target_properties(${objects} PROPERTIES C_STANDARD 11 POSITION_INDEPENDENT_CODE ON)
  target_include_directories(${objects} PRIVATE ${folders})
  target_compile_definitions(${objects} PRIVATE _GNU_SOURCE ${defines})
  if(NOT MILLRACE_NVCC)
    return()
  endif()

  _millrace_gpu_codes(codes)
  list(TRANSFORM defines PREPEND -D)
  list(TRANSFORM folders PREPEND -I)
  set(image "${CMAKE_CURRENT_BINARY_DIR}/${objects}.fatbin")
  add_custom_command(
    OUTPUT "${image}"
    COMMAND ${MILLRACE_NVCC_COMMAND} -x cu -fatbin -std=c++17 -Xfatbin=-compress-all ${codes}
            ${defines} ${MILLRACE_NVCC_FLAGS} ${folders} -MD -MF "${image}.d" -MT "${image}"
            -o "${image}" "${source}"
    DEPENDS "${source}"
    DEPFILE "${image}.d"
    COMMENT "Compiling ${objects} for the GPU"
    VERBATIM)
  # The image goes in through a file of its own, so that only this file depends on it.
  set(wrapper "${CMAKE_CURRENT_BINARY_DIR}/${objects}_image.c")
  file(CONFIGURE OUTPUT "${wrapper}" @ONLY CONTENT [=[
__asm__(".pushsection .rodata\n"
        ".global @symbol@\n"
        ".hidden @symbol@\n"
        ".balign 64\n"
        "@symbol@:\n"
        ".incbin \"@image@\"\n"
        ".popsection\n");
]=])
  set_source_files_properties("${wrapper}" PROPERTIES OBJECT_DEPENDS "${image}")
  target_sources(${objects} PRIVATE "${wrapper}" "${image}")
  target_compile_definitions(${objects} PRIVATE MR_IMAGE=${symbol})
endfunction()

# millrace_add_stage(TARGET NAME FILE [DEFINES NAME[=VALUE]...] [INCLUDES FOLDER...])
# Links the stage in FILE into TARGET, as `extern const struct mr_stage mr_stage_NAME`.
function(millrace_add_stage target name file)
  get_filename_component(file "${file}" ABSOLUTE)
  # Targets share a stage's objects only if they ask for the very same stage.
  set(objects mr_kernel_${name})
  set(recipe "${CMAKE_CURRENT_SOURCE_DIR}" "${file}" ${ARGN})
  if(TARGET ${objects})
    get_target_property(first_recipe ${objects} MILLRACE_RECIPE)
    if(NOT "${recipe}" STREQUAL "${first_recipe}")
      string(APPEND objects _for_${target})
    endif()
  endif()
  if(NOT TARGET ${objects})
    _millrace_kernel(${objects} "${MILLRACE_KERNEL_DIR}/consumer.c" "MR_STAGE_FILE=\"${file}\""
                     "MR_STAGE_NAME=\"${name}\"" MR_STAGE_SYMBOL=mr_stage_${name} ${ARGN})
    set_target_properties(${objects} PROPERTIES MILLRACE_RECIPE "${recipe}")
  endif()
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:${objects}>)
  target_link_libraries(${target} PRIVATE m)
endfunction()

# millrace_add_stage_module(NAME FILE [DEFINES NAME[=VALUE]...] [INCLUDES FOLDER...])
# Makes the target NAME, which builds the stage in FILE into NAME.so, for custom:NAME.so.
function(millrace_add_stage_module name file)
  get_filename_component(file "${file}" ABSOLUTE)
  _millrace_kernel(mr_module_${name} "${MILLRACE_KERNEL_DIR}/consumer.c" "MR_STAGE_FILE=\"${file}\""
                   "MR_STAGE_NAME=\"${name}\"" MR_STAGE_SYMBOL=mr_stage_module ${ARGN})
  set_target_properties(mr_module_${name} PROPERTIES C_VISIBILITY_PRESET default)
  add_library(${name} MODULE $<TARGET_OBJECTS:mr_module_${name}>)
  set_target_properties(${name} PROPERTIES PREFIX "" LINKER_LANGUAGE C)
  target_link_libraries(${name} PRIVATE m)
endfunction()
