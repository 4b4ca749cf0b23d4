# The .deb that `cpack` makes: what `cmake --install` gives, under /usr.
set(CPACK_GENERATOR DEB)
set(CPACK_SOURCE_GENERATOR "")
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT Millrace CACHE STRING "The Maintainer field of the .deb")
set(CPACK_PRE_BUILD_SCRIPTS "${CMAKE_CURRENT_LIST_DIR}/CompressManual.cmake")
set(CPACK_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE
    GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE) # whatever the umask

set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
set(CPACK_DEBIAN_PACKAGE_DESCRIPTION [[
Millrace takes messages from ZeroMQ, UDP, TCP, files or captures, runs them
through resident GPU kernels, and sends the results on. Without a GPU the same
kernels run on host threads.

This package holds the command, the C library and its headers.]])

set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# custom:FILE.c runs the C compiler.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "gcc | clang, libc6-dev")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS netbase)
# The static library needs these to link.
set(CPACK_DEBIAN_PACKAGE_SUGGESTS
    "libzmq3-dev, liburing-dev, libpcap-dev, zlib1g-dev, libzstd-dev, libxxhash-dev, libjansson-dev")
foreach(package IN LISTS optional_packages)
  string(APPEND CPACK_DEBIAN_PACKAGE_SUGGESTS ", ${package}")
endforeach()
if(protobuf_c IN_LIST library_dependencies)
  string(APPEND CPACK_DEBIAN_PACKAGE_SUGGESTS ", libprotobuf-c-dev")
endif()
if(MILLRACE_NVCC)
  # The driver and NVRTC are found with dlopen, and a machine with no GPU wants neither.
  set(nvrtc "cuda-nvrtc-${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR}")
  string(APPEND CPACK_DEBIAN_PACKAGE_SUGGESTS ", libcuda1, ${nvrtc} | nvidia-cuda-toolkit")
endif()

set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS_POLICY ">=")
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA "${PROJECT_BINARY_DIR}/packaging/triggers")
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
file(CONFIGURE OUTPUT "${CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA}" CONTENT "activate-noawait ldconfig\n")

include(CPack)
