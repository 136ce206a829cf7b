import ast

from tests.support import ROOT


def test_the_oracle_shares_no_code_with_the_trainers():
    files = [*(ROOT / "parity_tests/oracle").glob("*.py"), ROOT / "parity_tests/records.py"]
    nodes = [node for path in files for node in ast.walk(ast.parse(path.read_text()))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    ours = {module for module in modules if (ROOT / module.partition(".")[0]).is_dir()}
    assert {module for module in ours if not module.startswith("parity_tests.oracle")} == {"parity_tests.records"}
