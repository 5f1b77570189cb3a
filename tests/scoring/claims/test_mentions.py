import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from uqkernels.scoring.claims import questions
from uqkernels.scoring.claims.mentions import find_mentions


def found(text, **options):
    return [(text[one.start : one.stop], one.kind) for one in find_mentions(text, **options)]


@pytest.mark.parametrize(
    ("text", "objects"),
    [
        ("An orange cat sleeps in a remote area.", ["cat"]),
        ("There is an orange next to a remote on the dining table.", ["orange", "remote", "dining table"]),
        ("The overall atmosphere of the image is calm, with a sense of relaxation.", []),
        ("The man's hot dog lies beside a teddy bear.", ["man", "hot dog", "teddy bear"]),
        ("We can see a giraffe and a harpsichord in the background.", ["giraffe", "harpsichord"]),
        ("There are no people or cars here, but there is a traffic light.", ["traffic light"]),
        ("It isn't a dog, and the picture does not show any birds.", []),
        ("This is a kitchen scene with a sink in the left corner.", ["kitchen", "sink"]),
        ("The main things are:\n1. **Laptop**: it is open.\n2. **Lamp**: it is on.", ["Laptop", "Lamp"]),
        ("A mug and a fork stand on a tray", ["mug", "fork", "tray"]),
        ("A fruit stand on a corner.", ["fruit stand"]),
        ("The bird with no ring is a swan.", ["bird", "swan"]),
        ("It hangs under a no parking sign.", ["parking sign"]),
        ('<table><tr><td class="a b">Tea</td><td>Milk</td></tr></table>', ["Tea", "Milk"]),
        ("| Tea | Milk |\n| --- | --- |", ["Tea", "Milk"]),
        ("A football game with a man holding a football.", ["man", "football"]),
        ("A YOUNG GIRL EATING PIZZA IN A PARK", ["GIRL", "PIZZA", "PARK"]),
        ("A cat in a hat.", ["cat", "hat"]),  # German's and Turkish's function words
        ("A man has a pizza on a pan.", ["man", "pizza", "pan"]),
        ("There is not only a dog here, but also a cat.", ["dog", "cat"]),
        ("The boy is not playing with a ball or a bat.", ["boy"]),
        ("None of the people are wearing hats.", ["people"]),
        ("It is hard to tell whether there is a dog.", []),
        ("A cake shaped like a train is on a tray instead of a plate.", ["cake", "tray"]),
        ("Is there a dog on the sofa?", ["sofa"]),
        ("The man is not far from a tree, and is not holding a cup on a table.", ["man", "tree", "table"]),
        ("The dog is not moving and a cat sits by a do not enter sign.", ["dog", "cat", "sign"]),
        ("A man with no shirt and blue shorts is surfing.", ["man", "shorts"]),
        ("The cat sleeps like a lion in the sun.", ["cat"]),
        ("The fur is as white as snow, and a dog as well as a hen watches.", ["fur", "dog", "hen"]),
        ("A tree taller than a house resembles a giant.", ["tree"]),
        ("Fruits like apples lie on a plate.", ["Fruits", "apples", "plate"]),
        ("Sarah holds a cat named Whiskers for my grandmother.", ["cat"]),
        ("Priya holding a Wii controller on a New York street", ["controller", "street"]),
        ("Giraffe standing in a field, looking at the camera.", ["Giraffe", "field"]),
        ("Deux chiens jouent, et un chat mange.", []),
        ("Gato morado comiendo pizza hoy", []),
        ("giraffe, zebra, frisbee, pizza, surfboard", ["giraffe", "zebra", "frisbee", "pizza", "surfboard"]),
    ],
)
def test_objects(text, objects):
    assert [said for said, kind in found(text) if kind == "object"] == objects


@pytest.mark.parametrize(
    ("text", "asked"),
    [
        (
            "No, there are no zebras, trains, or kites in this photo.",
            ["Is there a zebra in the image?", "Is there a train in the image?", "Is there a kite in the image?"],
        ),
        ("He is not carrying a bag.", ["Is the man carrying a bag?"]),
        ("The bird with no ring is a swan.", ["Does the bird have a ring?"]),
        ("There are no red cars.", ["Is there a red car in the image?"]),
        ("The spoon is missing.", ["Is there a spoon in the image?"]),
        ("There are no broken cups, and there is no spoon in the bowl.", []),
        ("There are not three cups. There is no cat in the second image.", []),
        ("There is no sign of an owl here.", ["Is there an owl in the image?"]),
        (
            "Cars are not visible, and nobody is there.",
            ["Is there a car in the image?", "Is there a person in the image?"],
        ),
        ("There are no boats, and a man walks by.", ["Is there a boat in the image?"]),
        ("I don't think there is a dog.", ["Is there a dog in the image?"]),
        ("Neither a fork nor a cup is here.", ["Is there a fork in the image?", "Is there a cup in the image?"]),
        ("The street is empty of cars.", ["Is there a car in the image?"]),
        ("There are no other people or cars.", []),
        ("The dog is not on the bed, under a no parking sign.", []),
    ],
)
def test_a_denial_is_tested_by_the_question_that_would_refute_it(text, asked):
    denials = [one.about for one in find_mentions(text) if one.kind == "absence"]
    assert denials == [f"{question} Answer yes or no." for question in asked]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("The taxi is yellow.", ["yellow taxi"]),
        ("A purple taxi is flying underneath a green bus", ["purple taxi", "green bus"]),
        ("The color of the bus near the wall is red and white.", ["red bus", "white bus"]),
        ("A small grey-colored bird on a brick wall.", ["small bird", "grey bird", "brick wall"]),
        ("The taxi's color is yellow, and the light is red.", ["yellow taxi", "red light"]),
        ("A red, white, and blue flag hangs.", ["red flag", "white flag", "blue flag"]),
        ("The table is made of wood.", ["wood table"]),
        ("The car is not red, and the van is blue or green.", []),
        ("A 3 year old boy is in the New York subway.", []),
        ("The spoon and the saucer are red.", []),
        ("A man in a wet suit drinks orange juice.", []),
    ],
)
def test_a_property_belongs_to_its_object(text, names):
    assert [one.name for one in find_mentions(text) if one.kind == "attribute"] == names


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("The sign on the wall says\n2019", ["2019"]),
        ("It was built in\n1987.", ["1987"]),
        ("There is one cat", ["one"]),
        ("There is one hot dog in the image.", ["one"]),
        ("One of the dogs sees a cat, and one sleeps.", []),
        ("18.00, 02/03/2020", ["18.00", "02/03/2020"]),
        ("3 and 4", ["3", "4"]),
    ],
)
def test_each_value_is_a_claim(text, values):
    assert [said for said, kind in found(text) if kind == "number"] == values


@pytest.mark.parametrize(
    ("question", "text", "claims"),
    [
        ("What colour is the taxi?", "The taxi is yellow.", [("taxi", "object"), ("yellow", "attribute")]),
        (
            "What is on the plate?",
            "A slice of cake is on the plate.",
            [("slice of cake", "answer"), ("plate", "object")],
        ),
        ("Which is it?\nA. jam\nB. ice cream", "I would say ice cream, surely.", [("ice cream", "answer")]),
        ("What colour is the saucer?", "The saucer is not blue.", [("saucer", "object")]),
        ("What is in the photo?", "There is a cat in the photo.", [("cat", "object")]),
    ],
)
def test_the_words_that_answer_a_question(question, text, claims):
    assert found(text, question=question) == claims


def test_a_value_that_may_be_a_copy_shares_the_topic_of_the_first():
    text = '{"n": 1, "items": [{"name": "Tea", "n": 1}, {"name": "Pie", "n": 1}, {"name": "Tea", "n": 1}]}'
    alone, *topics = (one.topic for one in find_mentions(text))
    assert not alone and topics[:2] == topics[4:] and len(set(topics)) == 4


def test_mentions_of_one_object_share_its_name():
    names = [one.name for one in find_mentions("Some women hold knives, and one woman has a knife and skis.")]
    assert names == ["woman", "knife", "woman", "knife", "ski"]


@pytest.mark.parametrize(
    "pair",
    [
        "giraffes:giraffe",
        "buses:bus",
        "bus:bus",
        "cactus:cactus",
        "benches:bench",
        "frisbees:frisbee",
        "vases:vase",
        "toothbrushes:toothbrush",
        "canoes:canoe",
        "tomatoes:tomato",
        "puppies:puppy",
        "kites:kite",
        "canvas:canvas",
        "policemen:policeman",
        "ties:tie",
    ],
)
def test_the_check_asks_about_a_real_word(pair):
    said, name = pair.split(":")
    assert [one.name for one in find_mentions(f"The picture shows some of the {said}.")] == [name]


def test_inches_and_single_quotes():
    assert found("A 55\" TV is by a dog and a 27\" monitor, and the dog's tag says 'REX'.") == [
        ("55", "number"), ("TV", "object"), ("dog", "object"), ("27", "number"), ("monitor", "object"),
        ("dog", "object"), ("tag", "object"), ("REX", "quote"),
    ]  # fmt: skip


def test_the_verdict_that_opens_a_longer_answer_is_a_claim():
    assert found("No, there is no cat, only a dog.") == [("No", "answer"), ("cat", "absence"), ("dog", "object")]
    assert found("B. a big red fire truck") == [
        ("B", "answer"), ("big", "attribute"), ("red", "attribute"), ("fire truck", "object"),
    ]  # fmt: skip
    assert found("No there is not.") == [("No", "answer")]
    assert found("No cats are in this photo.") == [("cats", "absence")]


@pytest.mark.parametrize("text", ['{"animal":', '{"company": "ABC TRADING SDN BHD OF THE CITY', '```json\n{"a" 1}'])
def test_broken_json_claims_nothing(text):
    assert found(text, cut_off=True) == []


def test_an_address_is_text_that_was_read():
    assert found("The sign has https://example.com/cat.png, and then bob@example.com.") == [
        ("sign", "object"), ("https://example.com/cat.png", "quote"), ("bob@example.com", "quote"),
    ]  # fmt: skip


def test_numbers_and_quotes():
    assert found('Two buses pass a sign that reads "NO PARKING 24" at 10:30, for $3.50.') == [
        ("Two", "number"), ("buses", "object"), ("sign", "object"), ("NO PARKING 24", "quote"),
        ("10:30", "number"), ("3.50", "number"),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("text", "some", "never"),
    [
        ("一只橘色的猫坐在沙发上。旁边有2个杯子。", ["猫", "沙发", "2"], ["的", "有"]),
        ("Un chat est assis sur le canapé près de la fenêtre.", ["chat", "canapé", "fenêtre"], ["le", "sur", "est"]),
        ("Un chat regarde la caméra, immobile.", ["chat", "caméra"], ["la"]),
        ("Eine Katze sitzt auf dem Sofa und schläft.", ["Katze", "Sofa"], ["auf", "dem"]),
        ("El gato duerme en la cama con un perro.", ["gato", "cama"], ["en", "la"]),
        ("एक बिल्ली सोफ़े पर बैठी है और सो रही है।", ["बिल्ली"], ["पर", "है"]),
    ],
)
def test_other_languages_get_their_content_words(text, some, never):
    claims = dict(found(text))
    assert set(some) <= claims.keys() and not set(never) & claims.keys()
    assert "object" not in claims.values()


@pytest.mark.parametrize(
    ("text", "claim"),
    [("2.", "2"), ("B", "B"), ("**Yes.**", "Yes"), ("A red bus.", "A red bus"), ("March 3, 2020", "March 3, 2020")],
)
def test_a_short_answer_is_one_claim(text, claim):
    assert found(text) == [(claim, "answer")]


def test_json_values_are_fields():
    text = 'From page [1]: {"shop": "A cat", "total": 9.5, "items": [{"name": "te'
    assert [(one.name, text[one.start : one.stop]) for one in find_mentions(text, cut_off=True)] == [
        ("shop", "A cat"),
        ("total", "9.5"),
    ]


def test_reasoning_makes_no_claim():
    assert found("<think>Is it a dog or a cat?</think> The photo shows a cat.") == [("cat", "object")]
    assert found("<think>Perhaps there is a dog") == found("Perhaps there is a dog", thinking=True) == []


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([*"\"'{}[]:,.\n*-😀猫", " a ", " no ", "cat", "'s", "2", " orange ", " the ", "x" * 90]))
)
def test_claims_are_in_order_and_never_empty_or_overlapping(pieces):
    text = "".join(pieces)
    edges = [0, *(edge for one in find_mentions(text) for edge in (one.start, one.stop)), len(text)]
    assert edges == sorted(edges) and all(a < b for a, b in zip(edges[1:-1:2], edges[2::2], strict=True))


@pytest.mark.parametrize(("answer", "lead"), [("B", ""), ("(B)", "("), ("Answer: B", "Answer: "), ("b. ice", "")])
def test_a_choice_is_asked_for_again_in_each_other_place(answer, lead):
    assert questions.reworded("What is it?\nA. jam\nB. ice\nC. tea\nGive the letter.", answer) == [
        ("What is it?\nA. ice\nB. tea\nC. jam\nGive the letter.", lead + "A"),
        ("What is it?\nA. tea\nB. jam\nC. ice\nGive the letter.", lead + "C"),
    ]
