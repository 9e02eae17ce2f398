nanobind_add_module(_signals FREE_THREADED NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS signals.cpp)
target_compile_options(_signals PRIVATE ${warnings})
install(TARGETS _signals LIBRARY DESTINATION starloom)
