"""English words that a tagger calls nouns, but that name nothing which a photo could bear out."""


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


COLOURS = _words("beige black blue brown gold gray green grey orange pink purple red silver tan white yellow")
# Where in the picture something is.
PLACES = _words("""
    back backdrop background backside base bottom center centre corner distance edge end exterior forefront
    foreground front horizon inside interior left middle midground midst outside rear right side surrounding
    surroundings top vicinity
""")
_THE_PICTURE = _words("""
    analysis angle answer close-up closeup context depth description detail focus frame glimpse image lighting
    observer overview perspective photo photograph photographer picture point question scene scenery shot sight
    snapshot subject summary view viewer viewpoint word
""")
_TOO_GENERAL = _words("""
    accessory area article aspect body component content element entity example facility factor feature figure form
    individual item kind location material matter object one other place region resource something space spot
    structure stuff substance surface thing type unit zone
""")
_AMOUNTS = _words("""
    amount array assortment batch bit bunch bundle cluster couple dozen expanse flock group half herd layer level
    line lot majority mix mixture number pair part patch piece pile plenty portion range remainder rest row sequence
    series set slice spread stack total trio variety
""")
_QUALITIES = _words("""
    accent aesthetic age air ambiance angle appeal atmosphere attire attitude aura beauty behavior behaviour blur
    build calm character charm clothing color colour comfort contrast curve damage decor demeanor design emphasis
    energy fashion feel feeling finish flavor flavour focus font gaze glow gradient habitat harmony health height
    hint hue landscape layout length light look manner model mood nature order outfit palette pattern pose posture
    power scale scheme sense setting setup shade shadow shape sheen size speed state status strength style symmetry
    tear terrain texture theme tint tone touch usage use value vibe warmth wear weather weight width
""")
_EVENTS_AND_IDEAS = _words("""
    access act advantage afternoon approach autumn break care challenge chance change choice climate control culture
    day daylight daytime ease effect effort era evening event fact fun future game goal history hour idea impact
    interest journey leisure life match meaning method mid-action mid-air midday minute morning need night nighttime
    past period practice price problem process progress purpose reason research result risk role routine safety season
    second service skill source sport story success summer support task taste technique tennis time topic traffic
    travel trick trip way week winter work world year
""")
_ABSTRACT = COLOURS - {"orange"} | PLACES | _THE_PICTURE | _TOO_GENERAL | _AMOUNTS | _QUALITIES | _EVENTS_AND_IDEAS

_ABSTRACT_ENDINGS = ("tion", "sion", "ness", "ity", "ment", "ance", "ence", "ency", "ancy", "ism", "ology")
_CONCRETE_DESPITE_THE_ENDING = _words("""
    advertisement ambulance apartment appliance audience basement cement city compartment condiment decoration
    document embankment entrance equipment fence garment harness illustration instrument intersection lotion mansion
    monument ornament parchment partition pavement playstation prism station television vanity vegetation
    workstation
""")
CONCRETE_PAIRS = frozenset({
    "parking lot", "picture frame", "remote control", "stop light", "street light",
    "tank top", "television set", "traffic light",
})  # fmt: skip

ADJECTIVE_ENDINGS = tuple(_words("al an ant ar ble ed en ent er esque est ful ic ing ish ive less like ous y"))
ADJECTIVE_OR_OBJECT = _words("orange remote")
# Words that make another kind of thing of the noun that follows: a hot dog is no dog.
PART_OF_A_NAME = _words("""
    baking cellular cutting dining french frying hot living mobile parking polar potted remote rocking serving
    shopping smart solar steering stuffed swimming teddy vending washing
""")
# Function words of other languages that turn up in English text.
BORROWED = _words(
    "al da das de del dem den der des di die du el en es est et il la las le les los na sur un und une van von y"
)
ENDING_IN_IE = _words("beanie brownie collie cookie hoodie necktie onesie selfie smoothie veggie")
DENIALS = _words("no not n't without neither nor devoid absence lack lacks")
# Where the tagger's lemma would not do after "a".
SINGULARS = {"people": "person", "mice": "mouse", "leaves": "leaf", "skis": "ski"} | {
    word: word
    for word in _words("clothes glasses goggles headphones jeans pants scissors series shorts sunglasses trousers")
}


def is_abstract(noun: str) -> bool:
    """For a noun in the singular and in lower case."""
    return noun in _ABSTRACT or (noun.endswith(_ABSTRACT_ENDINGS) and noun not in _CONCRETE_DESPITE_THE_ENDING)
