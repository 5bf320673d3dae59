"""The parts of the diagnosis that no single verdict tests."""

import ast
import re
from pathlib import Path

import networkx
from hypothesis import given
from hypothesis import strategies as st

from fr_agent.diagnose import components, rules
from fr_agent.diagnose.analysis import network
from fr_agent.diagnose.wording.sentences import SENTENCES
from tests.support import ROOT

EDGES = st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=30)


@given(EDGES, st.sets(st.integers(0, 11)))
def test_dead_ends_are_networkxs_attracting_components(edges, starts):
    graph = networkx.DiGraph(edges)
    graph.add_nodes_from(starts)
    reached = starts.union(*(networkx.descendants(graph, start) for start in starts))
    wanted = networkx.attracting_components(graph.subgraph(reached))
    found = components.attracting(starts, graph.successors)
    assert sorted(map(sorted, found)) == sorted(map(sorted, wanted))


@given(EDGES)
def test_items_that_share_a_key_are_networkxs_connected_components(edges):
    graph = networkx.Graph((item, f"key {key}") for item, key in edges)
    wanted = (
        [n for n in part if isinstance(n, int)] for part in networkx.connected_components(graph)
    )
    found = components.sharing({item for item, _ in edges}, graph.neighbors)
    assert sorted(map(sorted, found)) == sorted(map(sorted, wanted))


def test_the_rules_reasons_are_those_that_have_a_sentence():
    files = Path(rules.__file__).parent.glob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    texts = {node.value for node in nodes if isinstance(node, ast.Constant)}
    of_links = set(re.findall(r'"(\w+)"', Path(network.__file__).read_text()))
    assert SENTENCES.keys() <= texts | of_links
    # In a rule, a string with an underscore is a reason, a kind, or one of these.
    codes = {
        text for text in texts if isinstance(text, str) and text.isidentifier() and "_" in text
    }
    assert codes - SENTENCES.keys() - rules.KINDS.keys() == {"init_process_group"}


def test_the_runbook_explains_every_reason():
    runbook = (ROOT / "docs" / "findings.md").read_text()
    assert [reason for reason in SENTENCES if f"`{reason}`" not in runbook] == []
