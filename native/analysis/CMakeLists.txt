nanobind_add_module(_native FREE_THREADED NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS module.cpp)
target_compile_options(_native PRIVATE ${warnings})
install(TARGETS _native LIBRARY DESTINATION starloom/trace/recording)
