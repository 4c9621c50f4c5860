from tools import generate


def test_defaults_the_reference_and_the_schema_match_the_specs():
    stale = [str(path) for path, text in generate.generated().items() if path.read_text() != text]
    assert stale == [], "run `python -m tools.generate`"
