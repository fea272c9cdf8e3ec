"""The check's own structure, and what it does with a module, axis or parameter that it has no row for."""

import graphlib

import grimp


def test_no_files_import_each_other_in_a_circle():
    """grimp sees imports inside functions too."""
    graph = grimp.build_graph("reshard", cache_dir=None)
    imports = {
        name: graph.find_modules_directly_imported_by(name) for name in graph.find_descendants("reshard.forward")
    }
    order = list(graphlib.TopologicalSorter(imports).static_order())
    assert order.index("reshard.forward.rank") < order.index("reshard.forward.device")
