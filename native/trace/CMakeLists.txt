nanobind_add_module(_fxt FREE_THREADED NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS fxt.cpp)
target_compile_options(_fxt PRIVATE ${warnings})
install(TARGETS _fxt LIBRARY DESTINATION starloom/trace/readers)
