# A stranger's project, which the tests copy out of the checkout.
cmake_minimum_required(VERSION 3.22)
project(consumer LANGUAGES C)

if(MILLRACE_SOURCE)
  add_subdirectory("${MILLRACE_SOURCE}" millrace EXCLUDE_FROM_ALL)
else()
  find_package(millrace 0.1 REQUIRED)
endif()

add_executable(shared stamp_lines.c)
target_link_libraries(shared PRIVATE millrace::millrace)
millrace_add_stage(shared stamp stamp.c DEFINES STAMP=1 INCLUDES headers)

# The same name, with other definitions, is another stage.
add_executable(static stamp_lines.c)
target_link_libraries(static PRIVATE millrace::static)
millrace_add_stage(static stamp stamp.c DEFINES STAMP=2 SHOUT INCLUDES headers)

millrace_add_stage_module(stamp stamp.c DEFINES STAMP=3 INCLUDES headers)

add_executable(attach attach.c)
target_link_libraries(attach PRIVATE millrace::millrace)
