"""The project's own tests. The plugin adds one for each bundle, backend and precision."""

from pathlib import Path

from graphkiln.runtime import Word, load


def test_a_clean_word_is_left_alone() -> None:
    with load(Path(__file__).parent / "bundles/decoder.kiln") as model:
        assert (model.predict([Word([-8.0] * 7)]) < 0).all()
