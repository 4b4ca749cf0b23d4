if(MILLRACE_SANITIZE)
  return() # the folders are the same
endif()

add_test(NAME layout COMMAND "${MILLRACE_PYTHON}" -B -m pytest -q -p no:cacheprovider
         WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
set_tests_properties(layout PROPERTIES TIMEOUT 120
                     ENVIRONMENT "MILLRACE_BUILD=${PROJECT_BINARY_DIR}")
