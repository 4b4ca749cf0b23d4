set(MILLRACE_PYTHON python3 CACHE STRING "An interpreter that has requirements-test.txt installed")

foreach(backend cpu cuda)
  add_test(NAME command_${backend}
           COMMAND "${MILLRACE_PYTHON}" -B -m pytest -n 3 --backend=${backend}
           WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
  set_tests_properties(command_${backend} PROPERTIES LABELS ${backend} SKIP_RETURN_CODE 77
                       COST 100 TIMEOUT 1200 ENVIRONMENT "MILLRACE=$<TARGET_FILE:millrace_command>")
endforeach()
