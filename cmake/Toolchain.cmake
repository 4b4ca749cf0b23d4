# Compiler flags.
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow -Wstrict-prototypes -Wvla)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_compile_options(-mprfchw) # prefetch for writing; harmless on every x86-64 processor
endif()
if(MILLRACE_WERROR)
  add_compile_options(-Werror)
  set(MILLRACE_NVCC_FLAGS -Werror=all-warnings)
endif()
if(MILLRACE_SANITIZE)
  add_compile_options(-fsanitize=${MILLRACE_SANITIZE} -fno-sanitize-recover=all -g1 -O1
                      -fno-omit-frame-pointer)
  if(MILLRACE_SANITIZE STREQUAL address,undefined)
    add_compile_options(-fno-inline) # which more than halves the time to compile a stage
  endif()
  add_link_options(-fsanitize=${MILLRACE_SANITIZE})
endif()
