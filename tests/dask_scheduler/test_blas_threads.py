from outside import module
from threadpoolctl import ThreadpoolController

get = module("starloom.dask").get


def test_blas_has_one_thread_in_a_wide_graph_except_where_a_task_is_alone():
    blas = ThreadpoolController().select(user_api="blas")

    def count(*_):
        return max(library.num_threads for library in blas.lib_controllers)

    graph = {("top", i): (count,) for i in range(40)}
    graph["waist"] = (lambda *_: count(), *graph)
    graph |= {("bottom", i): (count, "waist") for i in range(40)}
    with blas.limit(limits=3):
        counts = get(graph, list(graph), num_workers=2)
        assert count() == 3
    assert counts[40] == 2
    assert counts.count(1) >= 70  # the first and last of a wave may be alone too
