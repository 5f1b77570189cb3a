import pytest
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support import captioners, tiny
from uqkernels import InputError
from uqkernels.tlc import Concepts, TLCConfig, span_ids, token_confidence
from uqkernels.tlc.spans import decode

pytestmark = pytest.mark.smoke


def named(concepts, text):
    return [(m.concept, text[m.start : m.end]) for m in concepts.find(text)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A Dog and two CATS.", [("dog", "Dog"), ("cat", "CATS")]),
        ("a catalog, a carpet, a scar and a business", []),
        ("hot dogs and a hot-dog", [("hot dog", "hot dogs"), ("hot dog", "hot-dog")]),
        ("It is hot. Dogs pant", [("dog", "Dogs")]),
        ("a teddy\nbear, a bear", [("teddy bear", "teddy\nbear"), ("bear", "bear")]),
        ("people, mice, knives", [("person", "people"), ("mouse", "mice"), ("knife", "knives")]),
        ("buses, wine glasses, sheep", [("bus", "buses"), ("wine glass", "wine glasses"), ("sheep", "sheep")]),
        ("the dog's bowl", [("dog", "dog"), ("bowl", "bowl")]),
        ("a train on train tracks", [("train", "train")]),
        ("", []),
    ],
)
def test_coco_names(text, expected):
    assert len(Concepts.coco().names) == 80
    assert named(Concepts.coco(), text) == expected


@pytest.mark.parametrize(
    ("text", "nouns", "others"),
    [
        ("an orange cat in a remote area", ["cat"], ["orange", "remote"]),
        ("An orange and a remote are on the bed. The bus is orange.", ["orange", "remote", "bed", "bus"], ["orange"]),
        ("They train a dog near a train.", ["dog", "train"], ["train"]),
        ("a toilet and sink, a suit and tie, and a hot dog", ["toilet", "sink", "tie", "hot dog"], []),
        ("Une orange est sur la table de la cuisine.", ["orange"], []),  # the tagger reads only English
    ],
)
def test_the_noun_filter(text, nouns, others):
    every, kept = Concepts.coco().find(text), Concepts.coco().find(text, nouns_only=True)
    assert [m.concept for m in kept] == nouns
    assert [m.concept for m in every if m not in kept] == others


def test_the_noun_filter_leaves_listed_adjectives_alone():
    assert len(Concepts(["red", "hot", "wooden"]).find("a red cup of hot tea on a wooden tray", nouns_only=True)) == 3


def test_tlc_filters_nouns_unless_told_not_to():
    tokenizer, model = tiny.tokenizer(), tiny.build()
    ids = tokenizer("an orange cat in a remote area", add_special_tokens=False).input_ids
    for config, expected in ((TLCConfig(), ["cat"]), (TLCConfig(nouns_only=False), ["orange", "cat", "remote"])):
        (caption,) = token_confidence(model, tiny.batch(), [ids], config, tokenizer=tokenizer)
        assert [span.concept for span in caption.spans] == expected
        assert max(span_ids(tokenizer, ids, config.concepts, config.nouns_only)) == len(expected) - 1


def test_synonyms_and_compounds():
    concepts = Concepts({"person": ["baby", "woman"], "dog": "puppy", "elephant": [], "chair": ["seat"], "toilet": []})
    assert named(concepts, "Women with puppies") == [("person", "Women"), ("dog", "puppies")]
    assert named(concepts, "a baby elephant eats a hot dog") == [("elephant", "elephant")]
    assert named(concepts, "a toilet with its seat up") == [("toilet", "toilet")]
    assert named(concepts, "a seat") == [("chair", "seat")]
    assert named(Concepts(["glass", "glasses"]), "glasses") == [("glasses", "glasses")]
    assert named(Concepts(["café"]), "İ CAFE\u0301") == [("café", "CAFE\u0301")]


@pytest.mark.parametrize(
    "content",
    [
        "dog, puppy\nhot dog\n",
        '\ufeff"Dog";"PUPPY"\r\n;\r\n\r\nhot  dog;\r\n',
        "# pets\ndog\tpuppy  # young\nhot dog",
        "dog\nhot dog\ndog,puppy,puppy",
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    (tmp_path / "words").write_bytes(content.encode())
    concepts = Concepts.load(tmp_path / "words")
    assert concepts.names == ("dog", "hot dog")
    assert concepts.named("Puppies") == "dog"


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\n", "empty"), (b"dog, pet\ncat, pet", "both"), (b'{"dog": []}', "JSON")],
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "words").write_bytes(content)
    with pytest.raises(InputError, match=message):
        Concepts.load(tmp_path / "words")


def test_spans_cover_sub_words_and_neighbours_stay_apart():
    tokenizer = captioners.tokenizer()
    ids = tokenizer("a giraffes cat hot dog .").input_ids
    assert span_ids(tokenizer, ids, Concepts.coco()) == [-1, -1, 0, 0, 0, 0, 1, 2, 2, -1, -1]


def test_tokens_that_split_a_character():
    core = Tokenizer(models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core)
    ids = tokenizer(" 猫 é a").input_ids  # a token for each byte
    assert decode(tokenizer, ids)[0] == "猫 é a"
    assert span_ids(tokenizer, ids, Concepts(["猫", "é"])) == [-1, 0, 0, 0, -1, 1, 1, -1, -1]
