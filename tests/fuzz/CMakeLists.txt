# Each fuzz_NAME.c is a libFuzzer target, with an optional dictionary NAME.dict, and an optional
# script NAME_seeds.py that writes its first inputs. Without MILLRACE_SANITIZE=fuzzer-no-link,...
# they are compiled but not linked.
file(GLOB targets CONFIGURE_DEPENDS fuzz_*.c)
foreach(source IN LISTS targets)
  get_filename_component(target "${source}" NAME_WE)
  if(MILLRACE_SANITIZE MATCHES fuzzer)
    add_executable(${target} "${source}")
    target_link_options(${target} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${target} OBJECT "${source}")
  endif()
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_link_libraries(${target} PRIVATE millrace_static PkgConfig::jansson)
endforeach()

# No fuzzer links a kernel, and instrumenting them would be half of the build.
if(MILLRACE_SANITIZE MATCHES fuzzer)
  get_property(kernels DIRECTORY "${PROJECT_SOURCE_DIR}" PROPERTY BUILDSYSTEM_TARGETS)
  list(FILTER kernels INCLUDE REGEX "^mr_(producer|kernel_)")
  foreach(kernel IN LISTS kernels)
    target_compile_options(${kernel} PRIVATE -O0 -fno-sanitize=all)
  endforeach()
endif()
