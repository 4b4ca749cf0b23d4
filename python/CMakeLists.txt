# The Python package. pip builds it through scikit-build-core, which sets SKBUILD. An ordinary build
# lays the same package out in this folder of the build tree, for the tests.
if(NOT SKBUILD AND (NOT MILLRACE_EXTRAS OR MILLRACE_SANITIZE))
  return() # an interpreter cannot load a sanitizer's run-time late
endif()

find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  set(lack "the Python package needs Python 3.11 or later and its headers (python3-dev)")
  if(SKBUILD)
    message(FATAL_ERROR "Cannot build: ${lack}")
  endif()
  message(STATUS "Left out: ${lack}")
  return()
endif()

set(package "${CMAKE_CURRENT_BINARY_DIR}/millrace")
file(GLOB sources CONFIGURE_DEPENDS native/*.c)
add_library(millrace_python MODULE ${sources})
target_compile_definitions(millrace_python PRIVATE Py_LIMITED_API=0x030b0000)
target_link_libraries(millrace_python PRIVATE millrace Python::Module Threads::Threads
                      ${CMAKE_DL_LIBS})
set_target_properties(millrace_python PROPERTIES OUTPUT_NAME _native PREFIX "" SUFFIX .abi3.so
                      LIBRARY_OUTPUT_DIRECTORY "${package}" INSTALL_RPATH "$ORIGIN/lib")
add_dependencies(millrace_python millrace_command)

if(SKBUILD)
  # A wheel cannot hold links, so the library goes in once, under the name that is looked for.
  install(FILES $<TARGET_FILE:millrace> DESTINATION millrace/lib RENAME libmillrace.so.0
          COMPONENT python)
  set_property(TARGET millrace_command APPEND PROPERTY INSTALL_RPATH "$ORIGIN/../lib")
  install(TARGETS millrace_command RUNTIME DESTINATION millrace/bin COMPONENT python)
  install(TARGETS millrace_python LIBRARY DESTINATION millrace COMPONENT python)
  return()
endif()

file(GLOB files CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/millrace"
     millrace/*.py* millrace/*.c)
file(MAKE_DIRECTORY "${package}")
foreach(file IN LISTS files ITEMS py.typed)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/millrace/${file}" "${package}/${file}" SYMBOLIC)
endforeach()
file(CREATE_LINK "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}" "${package}/bin" SYMBOLIC)
add_subdirectory("${PROJECT_SOURCE_DIR}/tests/python" tests)
