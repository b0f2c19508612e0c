"""The modules form no circle, counting imports inside functions and those only for types."""

import graphlib

import grimp


def test_no_module_imports_itself_by_way_of_others():
    graph = grimp.build_graph("raybuffer", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # which raises at a circle
    assert order.index("raybuffer.core.errors") < order.index("raybuffer.service.handle")
