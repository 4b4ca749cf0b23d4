find_program(MILLRACE_SCDOC scdoc)
if(NOT MILLRACE_SCDOC)
  message(STATUS "Manual pages: none, since scdoc was not found")
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.scd)
set(pages "")
foreach(source IN LISTS sources)
  cmake_path(GET source STEM LAST_ONLY page)
  string(REGEX MATCH "[0-9]$" section "${page}")
  add_custom_command(OUTPUT ${page} COMMAND "${MILLRACE_SCDOC}" < "${source}" > ${page}
                     DEPENDS "${source}" VERBATIM)
  list(APPEND pages ${page})
  install(FILES "${CMAKE_CURRENT_BINARY_DIR}/${page}"
          DESTINATION "${CMAKE_INSTALL_MANDIR}/man${section}")
endforeach()
add_custom_target(millrace_manual ALL DEPENDS ${pages})

# Each exported function's name leads to the library's page.
set(link "${CMAKE_CURRENT_BINARY_DIR}/link")
file(CONFIGURE OUTPUT "${link}" CONTENT ".so man3/libmillrace.3\n")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${version_script}")
file(STRINGS "${version_script}" lines REGEX "^ +mr_")
string(REGEX MATCHALL "mr_[a-z0-9_]+" functions "${lines}")
foreach(name IN LISTS functions)
  install(FILES "${link}" DESTINATION "${CMAKE_INSTALL_MANDIR}/man3" RENAME ${name}.3)
endforeach()
