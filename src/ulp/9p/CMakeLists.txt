add_library(anyv_9p STATIC ledger.c relay.c)
target_link_libraries(anyv_9p PUBLIC anyv_ulp)
