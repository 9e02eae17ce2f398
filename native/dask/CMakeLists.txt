nanobind_add_module(_recycler FREE_THREADED NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS recycler.cpp)
target_compile_options(_recycler PRIVATE ${warnings})
target_link_libraries(_recycler PRIVATE Python::NumPy)
install(TARGETS _recycler LIBRARY DESTINATION starloom/dask)
