set(MILLRACE_PYTHON python3 CACHE STRING "An interpreter that has requirements-test.txt installed")

add_test(NAME python COMMAND "${MILLRACE_PYTHON}" -B -m pytest
         WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
set_tests_properties(python PROPERTIES TIMEOUT 1200
                     ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python")
