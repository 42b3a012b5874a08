set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_executable(limits limits.c)
add_executable(poll poll.c)
target_link_libraries(poll anyv_verbs)
