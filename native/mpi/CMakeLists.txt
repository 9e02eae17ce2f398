# What runs for each call and each message. It reaches MPI through mpi4py, so it links against none.
nanobind_add_module(_ranks FREE_THREADED NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS
                    digest.cpp directory.cpp mailbox.cpp module.cpp plain_data.cpp router.cpp uses.cpp
                    wire.cpp)
compile_as_one(_ranks)
target_compile_options(_ranks PRIVATE ${warnings})
target_link_libraries(_ranks PRIVATE engine Python::NumPy)
install(TARGETS _ranks LIBRARY DESTINATION starloom/mpi)
