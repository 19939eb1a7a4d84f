import pytest

from benchfleet.errors import BadInput
from benchfleet.results.vetting import read_references

REFERENCE = """
gpu_name: Test GPU
measured: One card, in a test.
cases:
  - {job: matmul, parameters: {precision: bf16}, throughput: 600, unit: TFLOP/s}
"""


def write(include, name, text=REFERENCE):
    (include / "references").mkdir(exist_ok=True)
    (include / "references" / name).write_text(text)


def test_a_projects_reference_is_read_beside_the_shipped_ones(tmp_path):
    shipped = read_references(tmp_path)
    write(tmp_path, "test.yaml")
    *others, own = read_references(tmp_path)
    assert (others, own.suite, own.cases[0].throughput) == (shipped, "health", 600)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (REFERENCE, "both for health on Test GPU"),
        (REFERENCE.replace("600", "0"), r"b.yaml: cases\[0\].throughput"),
        (REFERENCE.replace(", unit: TFLOP/s", ""), "give `throughput` with its `unit`"),
        (REFERENCE.replace("unit", "units"), "unknown key 'units'"),
    ],
)
def test_a_bad_reference_is_named(tmp_path, text, error):
    write(tmp_path, "a.yaml")
    write(tmp_path, "b.yaml", text)
    with pytest.raises(BadInput, match=error):
        read_references(tmp_path)
