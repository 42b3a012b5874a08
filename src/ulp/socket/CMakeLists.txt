file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(anyv_socket STATIC ${sources})
target_link_libraries(anyv_socket PUBLIC anyv_ulp)
