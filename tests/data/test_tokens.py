import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nerv_torch.data import DataError
from nerv_torch.data.tokens import Characters, Phones, Subwords, Tokens, UnknownError, normalize_text

TEXTS = ["the cat sat", "ça va | bien", "你好 世界", "नमस्ते दुनिया", "می\u200cروم", "a <unk> ½ ﬁne"]
LEXICON = {"read": [("r", "i", "d"), ("r", "e", "d")], "red": [("r", "e", "d")], "reed": [("r", "i", "d")]}


def test_text_is_normalised():
    assert normalize_text("\ufeff C\u0327a\u00a0va\u3000bi\u00aden\t") == "Ça va bien"


def test_characters():
    tokens = Characters.fit(["ba  c\u0327", ""])
    assert tokens.symbols == ["<blank>", " ", "a", "b", "ç"]
    assert tokens.encode(" ab ç ") == [2, 3, 1, 4]
    assert tokens.encode("") == []
    assert tokens.words([1, 2, 3, 1, 1, 4, 1]) == [("ab", 1, 2), ("ç", 5, 5)]
    with pytest.raises(UnknownError, match="unknown characters 'x', 'y'"):
        tokens.encode("ax yx")


def test_phones():
    tokens = Phones(LEXICON)
    assert tokens.symbols == ["<blank>", "|", "d", "e", "i", "r"]
    assert tokens.encode("read red") == [5, 4, 2, 1, 5, 3, 2]
    assert (tokens.spell("read"), tokens.spell("rid")) == ([(5, 4, 2), (5, 3, 2)], [])
    assert tokens.decode([5, 4, 2, 1, 5, 3, 2, 1, 2, 3]) == "read red d_e"
    with pytest.raises(UnknownError, match="unknown word 'Red'"):
        tokens.encode("Red read")


@pytest.mark.parametrize("fit", [Characters.fit, lambda texts: Subwords.fit(texts * 5, 60)])
def test_any_script_comes_back(fit):
    tokens = fit(TEXTS)
    assert tokens == fit(TEXTS)
    for text in TEXTS:
        ids = tokens.encode(text)
        assert 0 < min(ids) <= max(ids) < len(tokens)
        assert tokens.decode(ids) == text
        assert all([tuple(ids[first : last + 1])] == tokens.spell(word) for word, first, last in tokens.words(ids))
    with pytest.raises(UnknownError, match="unknown character 'ж'"):
        tokens.encode("catж")


@given(st.text(min_size=1).filter(normalize_text))
def test_characters_give_back_any_text(text):
    tokens = Characters.fit([text])
    assert tokens.decode(tokens.encode(text)) == normalize_text(text)


def test_the_number_of_subwords():
    texts = ["yes", "no", "yes yes", "nose"] * 9
    assert len(Subwords.fit(texts, 8)) == 8
    assert len(Subwords.fit(texts, 5000).encode("yes")) == 1
    with pytest.raises(DataError, match="need 7 subwords or more, not 6"):
        Subwords.fit(texts, 6)
    with pytest.raises(DataError, match="missing or empty"):
        Subwords.fit([" "], 50)


@pytest.mark.parametrize("tokens", [Characters.fit(TEXTS), Phones(LEXICON), Subwords.fit(TEXTS, 50)])
def test_state(tokens):
    for copy in Tokens.from_state(json.loads(json.dumps(tokens.state()))), pickle.loads(pickle.dumps(tokens)):
        assert (type(copy), copy.symbols, copy.lexicon) == (type(tokens), tokens.symbols, tokens.lexicon)
    with pytest.raises(DataError, match="corrupt"):
        Tokens.from_state(dict.fromkeys(tokens.state(), 3) | {"kind": tokens.kind})
