add_public_library(engine "A completion engine for RDMA verbs" libibverbs ${engine_sources})
