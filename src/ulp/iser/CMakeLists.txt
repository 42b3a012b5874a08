add_library(anyv_iser STATIC arena.c initiator.c keys.c nexus.c pdu.c target.c)
target_link_libraries(anyv_iser PUBLIC anyv_ulp)
