# CPack runs this on the staged files, since Debian wants manual pages gzipped.
file(GLOB_RECURSE pages "${CPACK_TEMPORARY_DIRECTORY}/*.[137]")
list(FILTER pages INCLUDE REGEX "/man[137]/[^/]+$")
if(pages)
  execute_process(COMMAND gzip -9n ${pages} COMMAND_ERROR_IS_FATAL ANY)
endif()
