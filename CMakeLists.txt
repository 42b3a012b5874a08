cmake_minimum_required(VERSION 3.18)
project(anyverbs VERSION 0.1.0 LANGUAGES C)

if(NOT CMAKE_BUILD_TYPE)
	set(CMAKE_BUILD_TYPE RelWithDebInfo CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/anyverbs)

add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Werror)
include_directories(include src)
enable_testing()

add_subdirectory(src)
add_subdirectory(tests)
