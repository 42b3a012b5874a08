file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(anyv_rds STATIC ${sources})
target_link_libraries(anyv_rds PUBLIC anyv_ulp)
