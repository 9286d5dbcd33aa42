cmake_minimum_required(VERSION 3.18)
project(elbowroom LANGUAGES C)

# Off for installs, which a newer compiler's warning must not break. The tests build with it on.
option(ELBOWROOM_WERROR "Treat compiler warnings as errors" OFF)
option(ELBOWROOM_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(ELBOWROOM_TESTS "Build the C tests" OFF)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
add_compile_definitions(_GNU_SOURCE)
include_directories(native)
add_compile_options(-Wall -Wextra -Wshadow)
if(ELBOWROOM_WERROR)
  add_compile_options(-Werror)
endif()
if(ELBOWROOM_SANITIZE)
  add_compile_options(-g -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

# Into every file, so that none can bind a function of a new glibc by leaving it out.
add_compile_options(-include ${PROJECT_SOURCE_DIR}/native/abi/glibc.h)

add_subdirectory(native/hooks)
add_subdirectory(native/shim)
add_subdirectory(native/simulator)
if(ELBOWROOM_TESTS)
  add_subdirectory(tests/native)
endif()
