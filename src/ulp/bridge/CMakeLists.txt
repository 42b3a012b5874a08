add_tool(bridge main.c session.c stream.c)
target_link_libraries(anyverbs-bridge anyv_9p anyv_iser anyv_nfs_bridge)
