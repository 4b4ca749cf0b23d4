# What `cmake --install` gives. Installed files find each other by relative paths, so the prefix can
# be moved.
include(CMakePackageConfigHelpers)

set(generated "${PROJECT_BINARY_DIR}/packaging")
set(share_dir share/millrace)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/millrace")
set(pkgconfig_dir "${CMAKE_INSTALL_LIBDIR}/pkgconfig")

# The way between two installed folders, each absolute or relative to the prefix.
function(millrace_path_between out from to)
  cmake_path(ABSOLUTE_PATH from BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}" NORMALIZE)
  cmake_path(ABSOLUTE_PATH to BASE_DIRECTORY "${CMAKE_INSTALL_PREFIX}" NORMALIZE)
  file(RELATIVE_PATH path "${from}" "${to}")
  string(REGEX REPLACE "/$" "" path "${path}")
  set(${out} "${path}" PARENT_SCOPE)
endfunction()

# The command, the libraries and the headers.
millrace_path_between(bin_to_lib "${CMAKE_INSTALL_BINDIR}" "${CMAKE_INSTALL_LIBDIR}")
set_target_properties(millrace_command PROPERTIES INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
install(TARGETS millrace_command)
install(TARGETS millrace millrace_static EXPORT millrace
        INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/millrace TYPE INCLUDE)
install(FILES README.md CHANGELOG.md CONTRIBUTING.md SECURITY.md TYPE DOC)
install(DIRECTORY docs TYPE DOC)
install(DIRECTORY examples TYPE DOC USE_SOURCE_PERMISSIONS PATTERN CMakeLists.txt EXCLUDE
        PATTERN __pycache__ EXCLUDE)
install(FILES cli/completion.bash DESTINATION share/bash-completion/completions RENAME millrace)
install(FILES cmake/millrace@.service DESTINATION lib/systemd/system) # never a multiarch folder

# What compiles a stage ahead of time.
millrace_path_between(share_to_include "${share_dir}" "${CMAKE_INSTALL_INCLUDEDIR}")
file(CONFIGURE OUTPUT "${generated}/MillraceHeaders.cmake" @ONLY
     CONTENT "set(_millrace_headers \"@share_to_include@\")\n")
file(GLOB consumer CONFIGURE_DEPENDS kernels/*.h kernels/consumer.c)
install(FILES ${consumer} DESTINATION "${share_dir}/kernels")
install(FILES cmake/MillraceStage.cmake "${generated}/MillraceHeaders.cmake"
        DESTINATION "${share_dir}/cmake")

set(private_libraries "")
set(private_flags "")
foreach(name IN LISTS library_dependencies)
  list(APPEND private_libraries ${${name}_LIBRARIES})
  list(APPEND private_flags ${${name}_LDFLAGS})
endforeach()
foreach(folder IN LISTS CMAKE_C_IMPLICIT_LINK_DIRECTORIES)
  list(REMOVE_ITEM private_flags "-L${folder}")
endforeach()
list(JOIN private_libraries " " private_libraries)
list(JOIN private_flags " " private_flags)

# find_package(millrace)
millrace_path_between(package_to_share "${package_dir}" "${share_dir}")
configure_file(cmake/millrace-config.cmake.in "${generated}/millrace-config.cmake" @ONLY)
write_basic_package_version_file("${generated}/millrace-config-version.cmake"
                                 COMPATIBILITY SameMajorVersion)
install(FILES "${generated}/millrace-config.cmake" "${generated}/millrace-config-version.cmake"
        DESTINATION "${package_dir}")
install(EXPORT millrace NAMESPACE millrace:: FILE millrace-targets.cmake
        DESTINATION "${package_dir}")

# pkg-config millrace
millrace_path_between(pkgconfig_to_prefix "${pkgconfig_dir}" .)
millrace_path_between(prefix_to_lib . "${CMAKE_INSTALL_LIBDIR}")
millrace_path_between(prefix_to_include . "${CMAKE_INSTALL_INCLUDEDIR}")
configure_file(cmake/millrace.pc.in "${generated}/millrace.pc" @ONLY)
install(FILES "${generated}/millrace.pc" DESTINATION "${pkgconfig_dir}")
